"""What a pass with images is given: ids, rotary positions in three dimensions (M-RoPE), and its patches' features.

A text token moves the position on by 1. An image's patches take their rows and columns from where it starts, and it
then moves the position on by its longer side. So each token is behind its depth by a *lag*, summed over its ancestors.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fastragen.data.images.patches import NUMBER_BITS, Shown, image_with
from fastragen.model.decoder import Inputs
from fastragen_kernels.devices import upload
from fastragen_kernels.tree import Indices, Piece

Features = Callable[[Shown], Tensor]


def inputs_of(tokens: Indices, starts: Indices, features: Features, device: torch.device) -> Inputs:
    """Return a pass's inputs. `starts` has each token's depth less its lag."""
    positions = upload(rotary_positions(tokens, starts), device)
    if not (found := list(patches_in(tokens))):
        return Inputs(upload(tokens, device), positions)
    rows = np.concatenate([own for _, own, _ in found])
    order = rows.argsort()
    parts = [features(image).to(device).index_select(0, upload(numbers, device)) for image, _, numbers in found]
    ids = np.where(tokens < 0, found[0][0].placeholder, tokens)
    return Inputs(upload(ids, device), positions, upload(rows[order], device), torch.cat(parts)[upload(order, device)])


def lags_of(piece: Piece) -> Indices:
    """Return the lag of each of a piece's tokens."""
    from_trunk = lags_along(piece.before)[np.minimum.accumulate(piece.depths)]
    # A token's descendants are the rows after it, up to its end.
    added = added_lags(piece.tokens)
    changes = np.concatenate([[0], added])
    np.subtract.at(changes, piece.ends.clip(max=len(piece)), added)
    return from_trunk + changes.cumsum()[:-1]


def lags_along(sequence: Indices) -> Indices:
    """Return the lag of each token of a sequence, and then that of a token which would follow it."""
    return np.concatenate([[0], added_lags(sequence).cumsum()])


def patches_in(tokens: Indices) -> Iterator[tuple[Shown, Indices, Indices]]:
    """Yield each image, the rows that hold its patches, and their numbers."""
    rows = np.flatnonzero(tokens < 0)
    keys, numbers = np.divmod(~tokens[rows], 1 << NUMBER_BITS)
    for key in np.unique(keys).tolist():
        yield image_with(key), rows[keys == key], numbers[keys == key]


def added_lags(tokens: Indices) -> Indices:
    """How much each token adds to the lag of those after it."""
    added = np.zeros(len(tokens), np.int64)
    for image, rows, numbers in patches_in(tokens):
        if image.grid is not None:
            added[rows] = np.where(numbers == image.count - 1, 1 - max(image.grid), 1)
    return added


def rotary_positions(tokens: Indices, starts: Indices) -> Indices:
    """[3, tokens] for time, row and column, given each token's depth less its lag. With no grid, they are all alike."""
    grids = [(image.grid, rows, numbers) for image, rows, numbers in patches_in(tokens) if image.grid is not None]
    if not grids:
        return starts
    positions = np.tile(starts, (3, 1))
    for (_, columns), rows, numbers in grids:
        positions[1:, rows] += np.divmod(numbers, columns)
    return positions
