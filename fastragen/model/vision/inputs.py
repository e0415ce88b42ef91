"""What a forward pass is given: ids, rotary positions, and the features of any patches among its tokens."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastragen.data.patches import Shown
from fastragen.model.decoder import Inputs
from fastragen.model.forest import Indices
from fastragen.model.transfer import upload
from fastragen.model.vision.positions import patches_in, rotary_positions

Features = Callable[[Shown], Tensor]


def inputs_of(tokens: Indices, starts: Indices, features: Features | None, device: torch.device) -> Inputs:
    """`starts` has each token's depth less its lag."""
    positions = upload(rotary_positions(tokens, starts), device)
    if not (found := list(patches_in(tokens))):
        return Inputs(upload(tokens, device), positions)
    assert features is not None, "only a model that has an encoder is given images"
    rows = np.concatenate([own for _, own, _ in found])
    order = rows.argsort()
    parts = [features(image).to(device).index_select(0, upload(numbers, device)) for image, _, numbers in found]
    ids = np.where(tokens < 0, found[0][0].placeholder, tokens)
    return Inputs(upload(ids, device), positions, upload(rows[order], device), torch.cat(parts)[upload(order, device)])
