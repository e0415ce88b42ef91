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


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self.reset()

    def reset(self):
        self._launches = []
        self._allocated = {}

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if streams.current_stream() is streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        activity.graphs["captures"] += 1
        now.graph = self

    def capture_end(self):
        now.graph = None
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
