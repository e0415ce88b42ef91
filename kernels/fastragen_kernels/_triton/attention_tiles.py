"""The attention kernels' launch configurations. They are fixed, and chosen from the compiler's reports."""

from typing import NamedTuple

import triton
from torch import Tensor

from fastragen_kernels._triton import tiles


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class AttentionTiles(NamedTuple):
    forward: Tile
    query_gradients: Tile
    key_gradients: Tile


# By the widest head that they serve. Hopper and its successors in data centres have 227 KiB of shared memory.
_ROOMY = {
    128: AttentionTiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 128, 8, 3)),
    256: AttentionTiles(Tile(128, 32, 8, 2), Tile(64, 32, 8, 2), Tile(32, 32, 8, 2)),
    512: AttentionTiles(Tile(32, 32, 8, 2), Tile(32, 32, 8, 2), Tile(32, 16, 8, 2)),
}
# These fit in 64 KiB.
_TIGHT = {
    128: AttentionTiles(Tile(64, 32, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2)),
    256: AttentionTiles(Tile(32, 32, 4, 1), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
}
_FP32 = {64: AttentionTiles(Tile(32, 16, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1))}
_SMALLEST = AttentionTiles(*[Tile(16, 16, 8, 1)] * 3)


def attention_tiles(query: Tensor) -> AttentionTiles:
    if query.element_size() == 4:
        table = _FP32
    else:
        table = _ROOMY if tiles.chip_of(query.device) in ("sm90", "sm100") else _TIGHT
    return next((found for widest, found in table.items() if query.shape[2] <= widest), _SMALLEST)


def padded_size(query: Tensor) -> int:
    return max(16, triton.next_power_of_2(query.shape[2]))


def fp32_precision(query: Tensor) -> str:
    return tiles.TILES[tiles.chip_of(query.device)].fp32.precision
