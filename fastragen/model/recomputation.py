"""Activation checkpointing, decided for each pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fastragen.model.anatomy import decoder_layers
from fastragen.model.pieces import Load


class Recomputation:
    """Wraps a model's layers. transformers' own switch works in training mode only, which also turns dropout on."""

    def __init__(self, model: Any, is_needed: Callable[[Load], bool]) -> None:
        self._is_needed = is_needed
        self._is_on = False
        for layer in decoder_layers(model):
            layer.forward = partial(self._forward, layer.forward)

    def prepare(self, load: Load) -> None:
        """Decide for the next pass. Ranks may decide differently, as recomputing makes no collective."""
        self._is_on = self._is_needed(load)

    def _forward(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._is_on and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **keywords)
        return forward(*arguments, **keywords)
