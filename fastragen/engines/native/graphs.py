"""Decode under CUDA graphs. A step is a few milliseconds of a GPU's work, and far more of Python's launches."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastragen.engines.native.cache import PrefixCache
from fastragen.engines.native.passes import DecodeLayout
from fastragen.errors import RunError, first_line
from fastragen.model.decoder import Decoder, Inputs
from fastragen.model.devices import relative_error
from fastragen.model.forest import Indices

_SMALLEST_BATCH = 16  # below this a step takes as long as reading the weights, whatever its size
_ADVICE = "Set rollout.cuda_graphs=false, and please report this with your GPU and versions."


class DecodeGraphs:
    """A graph for each power of two of the batch. They hold the addresses of the weights, so last for one rollout."""

    def __init__(self, decoder: Decoder, prefixes: PrefixCache) -> None:
        self.decoder = decoder
        self.cache = prefixes
        self._slots = torch.empty(0, dtype=torch.int32, device=decoder.device)
        self._forget()

    def forward(self, slots: np.ndarray, rows: Indices) -> Tensor:
        """Return the hidden state of each token, given `decoding_inputs`. The next call overwrites it."""
        count = rows.shape[1]
        if len(slots) > len(self._slots):
            self._slots = self._slots.new_zeros(4 * len(slots))
            self._forget()
        if self._pool_sizes != (self.cache.allocated, self.cache.states.allocated):  # a pool is about to move
            self._forget()
        size = max(_SMALLEST_BATCH, 1 << (count - 1).bit_length())
        # Spare rows repeat the last sequence, and so write what it writes.
        rows = np.pad(rows, ((0, 0), (0, size - count)), "edge")
        self._slots[: len(slots)].copy_(torch.from_numpy(slots), non_blocking=True)
        if size not in self._graphs:
            inputs = torch.from_numpy(rows).to(self.decoder.device)
            self._graphs[size] = inputs, *self._checked_capture(partial(self._step, inputs))
        inputs, replay, hidden = self._graphs[size]
        inputs.copy_(torch.from_numpy(rows), non_blocking=True)
        replay()
        return hidden[:count]

    def _step(self, inputs: Tensor) -> Tensor:
        return self.decoder.hidden_states(Inputs(*inputs[:2]), DecodeLayout(self.cache, self._slots, *inputs[2:]))

    def _checked_capture(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        try:
            expected = step()  # which also compiles the kernel and grows the cache
            replay, hidden = capture(step, self._memory)
            hidden.zero_()
            replay()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RunError(f"Decoding under a CUDA graph failed: {first_line(error)}\n{_ADVICE}") from error
        if expected.isfinite().all() and not relative_error(hidden, expected) < 1e-2:
            raise RunError(f"A CUDA graph gave other hidden states than the model itself.\n{_ADVICE}")
        return replay, hidden

    def _forget(self) -> None:
        self._graphs: dict[int, tuple[Tensor, Callable[[], None], Tensor]] = {}
        self._memory: list[Any] = []
        self._pool_sizes = self.cache.allocated, self.cache.states.allocated


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(step: Callable[[], Tensor], memory: list[Any]) -> tuple[Callable[[], None], Tensor]:
    """Capture `step`. Return a function that replays it, and the tensor that it fills. All graphs share `memory`."""
    graph = torch.cuda.CUDAGraph()
    stream = _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # cuBLAS sets up a workspace for each stream, which it cannot do during a capture
    # NCCL's watchdog calls CUDA from another thread.
    with torch.cuda.graph(graph, memory[0] if memory else None, stream, capture_error_mode="thread_local"):
        hidden = step()
    memory.append(graph.pool())
    return graph.replay, hidden
