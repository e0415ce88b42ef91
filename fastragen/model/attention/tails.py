"""Batch the keys that only one query sees, for the PyTorch route.

In a decoding step, each sequence has a tail of its own behind what it shares. A block for each would cost more in calls
than in arithmetic, so tails of like length are padded and stacked.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastragen.model.attention.blocks import additive_mask
from fastragen.model.attention.sources import Visibility
from fastragen.model.transfer import upload

_STACK_KEYS = 2048  # a stack is gathered, and should still be in the processor's cache when it is read


class Stack(NamedTuple):
    queries: Tensor
    rows: Tensor  # [queries, keys], of the source
    mask: Tensor  # likewise, to add to the scores


class Tails(NamedTuple):
    stacks: list[Stack]
    rest: Visibility  # of the keys that are in no stack


def plan_tails(visibility: Visibility, window: int | None, dtype: torch.dtype) -> Tails | None:
    """None if nothing is worth stacking. Only a cache's keys are, so stacks need no backward pass."""
    if visibility.key_rows is None:
        return None
    first = visibility.first
    is_lone = visibility.stop - first == 1
    lengths = np.bincount(first[is_lone], minlength=len(visibility.query_depths))
    # A single key is the end of a prompt's triangle, and a long tail is worth a call.
    is_stacked = (lengths > 1) & (lengths <= _STACK_KEYS // 2)
    if is_stacked.sum() < 2:
        return None

    in_tail = is_lone & is_stacked[first]
    tail_keys = np.flatnonzero(in_tail)  # in a forest's order, these are sorted by their query
    waiting = np.flatnonzero(is_stacked)
    waiting = waiting[np.argsort(-lengths[waiting], kind="stable")]
    stacks = []
    while len(waiting):
        width = lengths[waiting[0]]
        queries, waiting = np.split(waiting, [_STACK_KEYS // width])
        columns = np.arange(width)
        # Padding repeats the last key, since other rows of a cache may hold NaN, which no mask would hide.
        places = first[tail_keys].searchsorted(queries)[:, None] + np.minimum(columns, lengths[queries, None] - 1)
        keys = tail_keys[places]
        seen = columns < lengths[queries, None]
        if window is not None:
            seen &= visibility.query_depths[queries, None] - window < visibility.key_depths[keys]
        own_queries, rows, is_seen = (upload(a, visibility.device) for a in (queries, visibility.key_rows[keys], seen))
        stacks.append(Stack(own_queries, rows, additive_mask(is_seen, dtype)))
    return Tails(stacks, visibility.of_keys(~in_tail))
