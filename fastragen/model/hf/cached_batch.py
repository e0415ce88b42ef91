"""Decode a batch through transformers' own cache, for a model that cannot share prefixes."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastragen.model.decoder import Decoder
from fastragen_kernels.devices import upload

_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"  # the first is that of newer transformers


def takes_cache(model_class: Any) -> bool:
    return any(name in inspect.signature(model_class.forward).parameters for name in _CACHE_NAMES)


class CachedBatch:
    """Sequences that start together, padded on the left. `hidden` has the last hidden state of each."""

    def __init__(self, decoder: Decoder, prompts: Sequence[Sequence[int]]) -> None:
        self._decoder = decoder
        self._takes_positions = "position_ids" in inspect.signature(decoder.model.forward).parameters
        self._attends = set(getattr(decoder.model.config, "layer_types", None) or ()) != {"linear_attention"}
        self._cache: dict[str, Any] = {}
        longest = max(map(len, prompts))
        self._padding = np.array([longest - len(prompt) for prompt in prompts])
        self._length = 0
        self.hidden = self._run(np.array([[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts]))

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        """Go on with these rows only, which may repeat, each by one token."""
        if rows != list(range(len(self._padding))):
            self._padding = self._padding[rows]
            index = upload(np.array(rows), self._decoder.device)
            self._cache = {name: _rows_of(cache, index) for name, cache in self._cache.items()}
        self.hidden = self._run(np.array(tokens)[:, None])

    def _run(self, tokens: np.ndarray) -> Tensor:
        self._length += tokens.shape[1]
        positions = np.arange(self._length) - self._padding[:, None]
        arrays = {"input_ids": tokens}
        if self._padding.any() and (self._attends or not self._cache):  # a pure recurrence masks only its prompts
            arrays["attention_mask"] = (positions >= 0).astype(np.int64)
        if self._takes_positions:
            arrays["position_ids"] = positions[:, -tokens.shape[1] :].clip(0)
        inputs = {name: upload(array, self._decoder.device) for name, array in arrays.items()}
        hidden, output = self._decoder.forward(**inputs, **self._cache, use_cache=True)
        self._cache = {name: output[name] for name in [name for name in _CACHE_NAMES if name in output][:1]}
        if not self._cache:
            raise NotImplementedError("it returns no cache")
        return hidden[:, -1].clone()


def _rows_of(cache: Any, index: Tensor) -> Any:
    if hasattr(cache, "reorder_cache"):
        cache.reorder_cache(index)
        return cache
    return tree_map_only(torch.Tensor, lambda states: states.index_select(0, index), cache)
