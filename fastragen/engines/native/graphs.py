"""Decode under CUDA graphs. A step is a few milliseconds of a GPU's work, and far more of Python's launches."""

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastragen.engines.native.cache import PrefixCache
from fastragen.engines.native.decoding import PADDING, Decoding, KernelLayout, Rows
from fastragen.engines.native.lanes import Lanes
from fastragen.engines.native.sampling import Draws
from fastragen.errors import RunError, first_line
from fastragen.model.accuracy import relative_error
from fastragen.model.decoder import Decoder, Inputs
from fastragen_kernels.decoding.plan import Tiling, plan_reads

Result = TypeVar("Result")

_SMALLEST_BATCH = 16  # below this a step takes as long as reading the weights, whatever its size
_COMPUTE_BOUND = 128  # rows. From here on padding costs time, so the sizes are closer together.
_STEPS_OF_A_PLAN = 128  # it stays right for longer, but its splits no longer suit the grown tails
_ADVICE = "Set rollout.cuda_graphs=false, and please report this with your GPU and versions."


@dataclass
class _Graph:
    """The tensors that a graph reads, and how to replay it."""

    rows: Tensor
    draws: Tensor
    plan: Tensor
    tiling: Tiling
    replays: dict[bool, Callable[[], Tensor]] = field(default_factory=dict)  # by whether it draws tokens


class DecodeGraphs:
    """A graph for each size of batch, from tokens to the tokens that they are followed by.

    Graphs hold addresses, and so last for as long as the weights, the cache's pools and the table stay where they are.
    """

    def __init__(self, decoder: Decoder, prefixes: PrefixCache, lanes: Lanes, heads: tuple[int, int]) -> None:
        """`heads` has the query heads for each key head, and the number of key heads."""
        self.decoder = decoder
        self.cache = prefixes
        self._lanes = lanes
        self._heads = heads
        self._weights: list[tuple[weakref.ref, int]] = []
        self._checked_sizes: set[tuple[int, bool]] = set()
        self._memory: list[Any] = []
        self.forget()

    def forget(self) -> None:
        if self._memory:
            # A step may still be running. With expandable segments, PyTorch would unmap its memory without waiting.
            torch.cuda.current_stream().synchronize()
        self._graphs: dict[int, _Graph] = {}
        self._memory = []
        self._sizes = self._pool_sizes()
        self._planned: tuple[int, bytes] | None = None  # what the last step's plan was for
        self._plan_age = 0

    def check_weights(self) -> None:
        """Forget the graphs if a sync has moved the weights."""
        storages = [parameter.untyped_storage() for parameter in self.decoder.model.parameters()]
        places = [(storage, storage.data_ptr()) for storage in storages]
        if places != [(storage(), pointer) for storage, pointer in self._weights]:
            self._weights = [(weakref.ref(storage), pointer) for storage, pointer in places]
            self.forget()

    def run(self, decoding: Decoding, draws: Draws | None, earlier: Tensor | None) -> Tensor:
        """Return a token and a log-prob for each row, or without `draws` its hidden state. The next call reuses them.

        Given the `earlier` step's results, the rows' tokens are indices into those, which the host need not have read.
        """
        count = decoding.rows.shape[1]
        if self._sizes != self._pool_sizes():  # something is about to move
            self.forget()
        graph = self._graph_for(count)
        size = graph.tiling.queries
        rows = np.empty((len(PADDING), size), np.int64)
        rows[:, :count] = decoding.rows
        rows[:, count:] = PADDING[:, None]
        _send(rows, graph.rows)
        if draws is not None:
            _send(np.hstack([draws, np.full((len(draws), size - count), -1.0)]), graph.draws)
        if earlier is not None:
            tokens = graph.rows[0]
            tokens.copy_(earlier[:, 0].index_select(0, tokens))
        self._plan_age += 1
        planned = self._lanes.changes, decoding.batch.queries.tobytes()
        if planned != self._planned or self._plan_age == _STEPS_OF_A_PLAN:
            plan = plan_reads(decoding.batch, graph.tiling)
            _send(plan, graph.plan[: len(plan)])
            self._planned = planned
            self._plan_age = 0
        if (is_drawing := draws is not None) not in graph.replays:
            graph.replays[is_drawing] = self._checked_capture(graph, count, is_drawing)
        return graph.replays[is_drawing]()[:count]

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        """A stream that only these graphs' captures use, so that its cuBLAS workspace lies in their own memory.

        PyTorch frees that workspace when any graph that was captured on the stream is destroyed.
        """
        return torch.cuda.Stream()

    def _pool_sizes(self) -> tuple[int, ...]:
        return self.cache.allocated, self.cache.states.allocated, len(self._lanes.table)

    def _graph_for(self, count: int) -> _Graph:
        size = max(_SMALLEST_BATCH, 1 << (count - 1).bit_length())
        if size > _COMPUTE_BOUND and count <= size * 3 // 4:
            size = size * 3 // 4
        if size not in self._graphs:
            tiling = Tiling(size, *self._heads)
            device = self.decoder.device
            rows = torch.empty(len(PADDING), size, dtype=torch.int64, device=device)
            draws = torch.empty(5, size, dtype=torch.float64, device=device)
            plan = torch.empty(tiling.longest_plan, dtype=torch.int32, device=device)
            self._graphs[size] = _Graph(rows, draws, plan, tiling)
        return self._graphs[size]

    def _step(self, graph: _Graph, paths: Tensor, is_drawing: bool) -> tuple[Tensor, Tensor]:
        """Return the hidden states, and the graph's result. Running it again changes nothing."""
        from fastragen_kernels.decoding.sampling import sample_tokens

        rows = Rows(*graph.rows)
        layout = KernelLayout(self.cache, rows, paths, graph.plan, graph.tiling)
        hidden = self.decoder.hidden_states(Inputs(rows.tokens, rows.positions), layout)
        return hidden, sample_tokens(self.decoder.logits(hidden), graph.draws) if is_drawing else hidden

    def _checked_capture(self, graph: _Graph, count: int, is_drawing: bool) -> Callable[[], Tensor]:
        paths = self._lanes.on_device()
        step = partial(self._step, graph, paths, is_drawing)
        # Graphs may be captured again after every sync, and an uncaptured step costs as much as the capture.
        is_new = (graph.tiling.queries, is_drawing) not in self._checked_sizes
        try:
            self.cache.grow_pools()
            expected = step()[0][:count] if is_new else None  # which also compiles kernels and starts cuBLAS
            replay, (hidden, result) = capture(step, self._memory, self._capture_stream)
            if expected is not None:
                hidden.zero_()
                replay()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RunError(f"Decoding under a CUDA graph failed: {first_line(error)}\n{_ADVICE}") from error
        if expected is not None and expected.isfinite().all() and not relative_error(hidden[:count], expected) < 1e-2:
            raise RunError(f"A CUDA graph gave other hidden states than the model itself.\n{_ADVICE}")
        self._checked_sizes.add((graph.tiling.queries, is_drawing))

        def replayed() -> Tensor:
            replay()
            return result

        return replayed


def _send(array: np.ndarray, target: Tensor) -> None:
    """Copy through pinned memory. From any other, CUDA may first wait for the step that is still running."""
    source = torch.from_numpy(array)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def capture(
    step: Callable[[], Result], memory: list[Any], stream: torch.cuda.Stream
) -> tuple[Callable[[], None], Result]:
    """Capture `step`, which has run before on another stream. All graphs share `memory`.

    Return a function that replays it, and the tensors that it fills.
    """
    graph = torch.cuda.CUDAGraph()
    was_collecting = gc.isenabled()
    gc.disable()  # garbage may hold an earlier engine's graphs, and destroying one would invalidate the capture
    try:
        # NCCL's watchdog calls CUDA from another thread.
        with torch.cuda.graph(graph, memory[0] if memory else None, stream, capture_error_mode="thread_local"):
            result = step()
    finally:
        if was_collecting:
            gc.enable()
    memory.append(graph.pool())
    return graph.replay, result
