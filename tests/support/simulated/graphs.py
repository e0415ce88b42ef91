"""CUDA graphs. As on a GPU, a capture leaves no results, and a replay runs none of the program's Python."""

import gc
import weakref
from contextlib import contextmanager

import torch

from tests.support.simulated import streams
from tests.support.simulated.activity import activity
from tests.support.simulated.places import HOST, bare, is_pinned, now, place_of, replaced, setting, storage_of


class _Address:
    """Where a tensor lay, which is all that a graph knows of it. That does not keep it alive."""

    def __init__(self, tensor):
        storage = storage_of(tensor)
        self._storage = weakref.ref(storage)
        self._pointer = storage.data_ptr()
        self._dtype = tensor.dtype
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = self._storage()
        if storage is None or storage.data_ptr() != self._pointer:
            raise RuntimeError(
                f"A CUDA graph was replayed over freed memory, which held a {list(self._view[1])} tensor"
            )
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


def _recorded(tensor):
    """The value of a scalar on the host becomes part of the launch."""
    return tensor.clone() if place_of(tensor) == HOST and not is_pinned(tensor) else _Address(tensor)


class _Workspace:
    """cuBLAS's memory for one stream. PyTorch frees it along with any graph that was captured on that stream."""


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._stream = None
        self.reset()

    def __del__(self):
        self.reset()

    def reset(self):
        if self._stream is not None:
            self._stream.workspace = None
            if now.graph is not None:
                now.graph.is_invalidated = True
        self._stream = None
        self._workspace = _Workspace
        self.is_invalidated = False
        self._launches = []
        self._allocated = {}

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if streams.current_stream() is streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        activity.graphs["captures"] += 1
        self._stream = streams.current_stream()
        self._stream.workspace = self._stream.workspace or _Workspace()
        self._workspace = weakref.ref(self._stream.workspace)
        now.graph = self

    def capture_end(self):
        now.graph = None
        if self.is_invalidated:
            raise RuntimeError("The capture was invalidated: another CUDA graph was destroyed during it")
        with bare():
            for tensor in self._allocated.values():
                streams.poison(tensor)

    def record(self, name, function, *arguments):
        """Have each replay call `function`, with the tensors that then lie where those in `arguments` do."""
        self._launches.append((name, function, replaced(arguments, torch.Tensor, _recorded)))

    def own(self, tensor):
        """Keep memory that was allocated in the capture. From the capture's end to a replay, it holds no values."""
        self._allocated[id(storage_of(tensor))] = tensor.data

    def owns(self, tensor):
        return id(storage_of(tensor)) in self._allocated

    def replay(self):
        gc.collect(1)  # Triton's interpreter leaves cycles, which would keep freed tensors alive
        if self._workspace() is None:
            raise RuntimeError("A CUDA graph was replayed after another's end had freed its stream's cuBLAS workspace")
        activity.graphs["replays"] += 1
        with bare(), torch.no_grad():
            for name, function, arguments in self._launches:
                activity.replayed[name] += 1
                function(*replaced(arguments, _Address, _Address.tensor))

    def pool(self):
        return 0, id(self)


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    """`torch.cuda.graph`."""
    streams.synchronize()
    with setting(stream=stream or streams.Stream()):
        graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            graph.capture_end()
