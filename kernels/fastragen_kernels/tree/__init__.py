"""Token sequences as a forest, its pieces, and attention and recurrence over them.

`tree_attention` takes a whole forest at once. The names here are for a trainer that goes through one piece by piece.
"""

from fastragen_kernels.tree.flash import Flash, flashes_on, suits_flash
from fastragen_kernels.tree.forest import (
    NOTHING,
    Forest,
    ForestBuilder,
    Indices,
    Target,
    common_prefix,
    crossed_forest,
    forest_of,
    sorted_overlaps,
)
from fastragen_kernels.tree.pieces import (
    Load,
    Piece,
    Round,
    backward_rounds,
    between,
    cut,
    fill_counts,
    forward_rounds,
    idle_piece,
    in_step,
    longest_trunk,
    outside_fitting_subtrees,
    padded_batches,
)
from fastragen_kernels.tree.recurrence.protocol import Recurrence, Steps
from fastragen_kernels.tree.recurrence.scans import (
    LONGEST_CHUNK,
    Scan,
    fla_runs_on_any_gpu,
    obstacle_to_fla,
    scan_in_torch,
    scan_with_fla,
    suits_fla,
)
from fastragen_kernels.tree.recurrence.tree import TreeRecurrence
from fastragen_kernels.tree.routes import Layout, choose_route
from fastragen_kernels.tree.sources import Options, Source, Visibility
from fastragen_kernels.tree.torch_route import TILE_SIDE
from fastragen_kernels.tree.trunk import PieceLayout, Trunk

__all__ = [
    "LONGEST_CHUNK",
    "NOTHING",
    "TILE_SIDE",
    "Flash",
    "Forest",
    "ForestBuilder",
    "Indices",
    "Layout",
    "Load",
    "Options",
    "Piece",
    "PieceLayout",
    "Recurrence",
    "Round",
    "Scan",
    "Source",
    "Steps",
    "Target",
    "TreeRecurrence",
    "Trunk",
    "Visibility",
    "backward_rounds",
    "between",
    "choose_route",
    "common_prefix",
    "crossed_forest",
    "cut",
    "fill_counts",
    "fla_runs_on_any_gpu",
    "flashes_on",
    "forest_of",
    "forward_rounds",
    "idle_piece",
    "in_step",
    "longest_trunk",
    "obstacle_to_fla",
    "outside_fitting_subtrees",
    "padded_batches",
    "scan_in_torch",
    "scan_with_fla",
    "sorted_overlaps",
    "suits_fla",
    "suits_flash",
]
