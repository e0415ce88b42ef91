"""The sets that tokens were drawn from, between their small form on the host and bit masks on the device.

A set holds the words of its mask that are not 0, each with its number. So a nucleus of a few tokens takes a few bytes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastragen.episode import TokenSet
from fastragen_kernels.devices import upload

_ENTRY = np.dtype([("number", "<u2"), ("word", "<i4")])


def set_of(mask: NDArray[np.int32]) -> TokenSet:
    (numbers,) = mask.nonzero()
    entries = np.empty(len(numbers), _ENTRY)
    entries["number"], entries["word"] = numbers, mask[numbers]
    return entries.tobytes()


def masks_for(sets: Sequence[TokenSet | None], vocab: int, device: torch.device) -> Tensor | None:
    """Return a mask for each set, in which None allows every token. If they all do, there are no masks."""
    rows = {own: row for row, own in enumerate(dict.fromkeys(filter(None, sets)), 1)}
    if not rows:
        return None
    words = -(-vocab // 32)
    entries = np.frombuffer(b"".join(rows), _ENTRY)
    starts = np.repeat(np.arange(1, len(rows) + 1) * words, [len(own) // _ENTRY.itemsize for own in rows])
    is_inside = entries["number"] < words  # a tokenizer may have tokens that the model lacks
    table = torch.zeros(len(rows) + 1, words, dtype=torch.int32, device=device)
    table[0] = -1
    places = upload((starts + entries["number"])[is_inside], device)
    table.view(-1).index_copy_(0, places, upload(entries["word"][is_inside], device))
    return table.index_select(0, upload(np.array([rows[own] if own else 0 for own in sets]), device))
