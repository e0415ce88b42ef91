"""From sequences to their tokens' parents, and from parents in any order to the depth-first order of attention."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastragen_kernels.arguments import check_integers
from fastragen_kernels.devices import upload
from fastragen_kernels.tree.forest import NOTHING, ForestBuilder, Indices, sorted_overlaps
from fastragen_kernels.tree.sources import Visibility


class Merged(NamedTuple):
    """One entry for each distinct token, on the CPU."""

    tokens: Tensor
    positions: Tensor
    parents: Tensor
    rows: list[Tensor]  # for each sequence, the entries of its tokens


def merge_prefixes(sequences: Sequence[Sequence[int] | Tensor]) -> Merged:
    """Merge sequences of token ids, which have no padding, so that a prefix that several have is there once."""
    arrays = {index: _integers(f"sequences[{index}]", sequence) for index, sequence in enumerate(sequences)}
    builder = ForestBuilder(max(map(len, arrays.values()), default=0))
    rows = {}
    for index, shared in sorted_overlaps(arrays):
        builder.add(shared, arrays[index][shared:])
        rows[index] = torch.from_numpy(builder.rows_at(np.arange(len(arrays[index]))))
    forest = builder.build()
    tokens, positions, parents = map(torch.from_numpy, (forest.tokens, forest.depths, forest.parents))
    return Merged(tokens, positions, parents, [rows[index] for index in arrays])


class Arrangement(NamedTuple):
    """A forest's tokens in depth-first order, on one device."""

    visibility: Visibility
    order: Tensor | None  # the token at each place, or None if they came in this order
    places: Tensor | None  # of each token

    def arranged(self, tensor: Tensor) -> Tensor:
        return (tensor if self.order is None else tensor.index_select(0, self.order)).contiguous()

    def restored(self, tensor: Tensor) -> Tensor:
        return (tensor if self.places is None else tensor.index_select(0, self.places)).contiguous()


# An operator takes only tensors, so it finds a plan's work by the storage of the plan's parents. A graph that has
# saved those keeps the entry alive for its backward pass.
_arrangements = WeakIdKeyDictionary()


class TreePlan:
    """A forest, checked and copied to the host. Calls of `tree_attention` that are given it share their planning."""

    def __init__(self, parents: Sequence[int] | Tensor) -> None:
        with torch.inference_mode(False):  # or no later pass with gradients could save it
            self._parents = torch.from_numpy(_checked(parents).copy())
        _arrangements[self._parents.untyped_storage()] = {}


def arrangement_of(parents: Tensor, device: torch.device) -> Arrangement:
    """Arrange a forest for a device. That is done once if `parents` is a plan's."""
    by_device = _arrangements.get(parents.untyped_storage(), {})
    if device not in by_device:
        by_device[device] = _arrange(_checked(parents), device)
    return by_device[device]


def _integers(name: str, values: Sequence[int] | Tensor) -> Indices:
    try:
        tensor = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a list of integers, not {values!r:.60}") from error
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not the shape {tuple(tensor.shape)}")
    if not len(tensor):
        return NOTHING
    check_integers(name, tensor)
    return tensor.long().numpy()


def _checked(parents: Sequence[int] | Tensor) -> Indices:
    array = _integers("parents", parents)
    if len(wrong := np.flatnonzero((array < -1) | (array >= np.arange(len(array))))):
        raise ValueError(
            f"parents[{wrong[0]}] is {array[wrong[0]]}, but must be the index of an earlier token, or -1 for a root"
        )
    return array


def _arrange(parents: Indices, device: torch.device) -> Arrangement:
    """Sums along paths double their reach in each round, so a path of n tokens takes log n array operations."""
    count = len(parents)
    rows = np.arange(count)
    ancestors = [np.append(parents, -1)]  # 1, 2, 4, ... tokens up. Index -1 is a spare entry above all roots.
    while (ancestors[-1] >= 0).any():
        ancestors.append(ancestors[-1][ancestors[-1]])

    def summed_from_the_root(values: Indices) -> Indices:
        sums = np.append(values, 0)
        for above in ancestors:
            sums = sums + sums[above]
        return sums[:-1]

    sizes = np.ones(count, np.int64)  # of each token's subtree
    for above in ancestors:
        sizes += np.bincount(above[:-1] + 1, sizes, count + 1)[1:].astype(np.int64)
    by_parent = parents.argsort(kind="stable")
    before = sizes[by_parent].cumsum() - sizes[by_parent]
    under_elder_siblings = np.empty_like(rows)
    under_elder_siblings[by_parent] = before - before[parents[by_parent].searchsorted(parents[by_parent])]
    places = summed_from_the_root(under_elder_siblings + 1) - 1
    order = places.argsort()
    depths = summed_from_the_root(np.ones_like(rows))[order] - 1
    visibility = Visibility(rows, rows + sizes[order], depths, depths, device)
    if np.array_equal(order, rows):
        return Arrangement(visibility, None, None)
    return Arrangement(visibility, upload(order, device), upload(places, device))
