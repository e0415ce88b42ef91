"""Count what code would ask of a GPU, by running it on a CPU with the arithmetic left out.

Large tensors are allocated but never touched, so a model of any size fits. The code takes its GPU branches, and its
Triton launches are counted in place of being run. Nothing here is a time, and nothing here has seen a GPU.
"""

import gc
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from tests.support.memory import tracking_peak

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "summarize_kernel", "logit_grads_kernel"}
_ATTENTION = {"attention_kernel", "query_gradients_kernel", "key_gradients_kernel", "merge_kernel"}
_ATTENTION |= {"decode_attention_kernel", "merge_parts_kernel"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "scalar_tensor"}
_READ_SOME_OF_FIRST = {"embedding", "index_select", "index", "gather"}
_WRITE_SOME_OF_FIRST = {"index_copy_", "index_put_", "index_add_"}
_DO_NOT_READ_FIRST = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones"}
_DOWNLOADS = {"tolist", "cpu", "numpy"}
_LARGE = 2**16  # elements


@dataclass
class Tally:
    launches: int = 0
    bytes: int = 0  # read and written outside matmuls and attention
    syncs: int = 0  # times that the host waits for the device
    peak: int = 0  # the most bytes allocated at once


class Counter:
    """Inside this context large arithmetic is skipped. Inside `counting`, it is also counted."""

    def __init__(self):
        self.tally = Tally()

    def __enter__(self):
        self._stack = stack = ExitStack()
        stack.enter_context(patch.object(InterpretedFunction, "run", self._triton_launch()))
        for name, module in list(sys.modules.items()):
            if name.startswith("fastragen") and hasattr(module, "has_matrix_units"):
                stack.enter_context(patch.object(module, "has_matrix_units", lambda _: True))
        stack.enter_context(patch.object(torch.Tensor, "is_cpu", property(lambda _: False)))
        stack.enter_context(_Operators(self))
        stack.enter_context(_Waits(self))
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    @contextmanager
    def counting(self):
        allocated = _allocated()
        self.tally = tally = Tally()
        with tracking_peak() as extra:
            yield tally
            self.tally = Tally()
        tally.peak = allocated + extra.bytes

    def launch(self, name, tensors):
        self.tally.launches += 1
        if name not in _MATMULS | _ATTENTION:
            self.tally.bytes += sum(map(_footprint, tensors))

    def _triton_launch(self):
        def run(kernel, *arguments, **keywords):
            self.launch(kernel.fn.__name__, _tensors((arguments, list(keywords.values()))))

        return run


class _Operators(TorchDispatchMode):
    """Counts each PyTorch operator as one launch, and skips the large ones."""

    def __init__(self, counter):
        super().__init__()
        self.counter, self._shapes = counter, {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, operator.overloadpacket.__name__
        if DTensor in types:
            return NotImplemented  # it comes back as an operator on the local tensors
        if operator.namespace == "fastragen":  # count what is inside
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments, **keywords)
        inputs = _tensors((arguments, list(keywords.values())))
        is_real = all(type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta for tensor in inputs)
        if operator.is_view or name in _FREE or operator.namespace in ("profiler", "c10d") or not is_real:
            return operator(*arguments, **keywords)
        if any(map(self._is_skipped, inputs)):
            result = self._without_arithmetic(operator, arguments, keywords)
        else:
            result = operator(*arguments, **keywords)
        if name != "_local_scalar_dense":
            self.counter.launch(name, _touched(name, arguments, keywords, result))
        is_masked = name in ("index", "index_put_") and any(t.dtype == torch.bool for t in _tensors(arguments[1]))
        sizes_unknown = name in ("nonzero", "masked_select") or (name == "repeat_interleave" and not keywords)
        self.counter.tally.syncs += is_masked or sizes_unknown or name == "_local_scalar_dense"
        return result

    def _is_skipped(self, tensor):
        is_large_fp32 = tensor.dtype == torch.float32 and tensor.numel() > _LARGE
        return tensor.element_size() == 2 or is_large_fp32

    def _without_arithmetic(self, operator, arguments, keywords):
        if operator._schema.is_mutable:
            return keywords.get("out", arguments[0]) if operator._schema.returns else None
        key = operator, _map_tensors(lambda x: (x.shape, x.stride(), x.dtype), (arguments, tuple(keywords.items())))
        if key not in self._shapes:
            blanks = _map_tensors(lambda tensor: _like(tensor, "meta"), arguments)
            self._shapes[key] = operator(*blanks, **keywords | ({"device": "meta"} if "device" in keywords else {}))
        return _map_tensors(self._allocate, self._shapes[key])

    def _allocate(self, blank):
        tensor = _like(blank, "cpu")
        return tensor if self._is_skipped(tensor) else tensor.zero_()


class _Waits(TorchFunctionMode):
    """Counts downloads, and uploads that block. Without `non_blocking`, an upload waits for all earlier kernels."""

    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        source = {"to": arguments[:1], "copy_": arguments[1:2]}.get(name, ())
        uploads = any(map(_is_from_numpy, source)) and not keywords.get("non_blocking")
        is_built = name == "new_tensor" or (name == "tensor" and "device" in keywords)
        is_indexed_by_list = name == "__getitem__" and isinstance(arguments[1], list)
        self.counter.tally.syncs += name in _DOWNLOADS or uploads or is_built or is_indexed_by_list
        if name == "to" and _is_from_numpy(arguments[0]):
            with _disable_current_modes():
                return function(*arguments, **keywords).clone()
        return function(*arguments, **keywords)


@contextmanager
def outside_modes():
    """Inside, a counter sees Triton's launches only."""
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        if torch._C._len_torch_function_stack():  # in a backward pass it is empty
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def _allocated():
    """The bytes of all tensors that are alive."""
    gc.collect()
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter)]
    storages = [
        tensor.untyped_storage() for tensor in tensors if tensor.device.type == "cpu" and torch._C._has_storage(tensor)
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _is_from_numpy(tensor):
    return type(tensor) is torch.Tensor and not tensor.untyped_storage().resizable()


# PyTorch's own tree functions make reference cycles, which would keep tensors allocated for too long.
def _map_tensors(function, tree):
    if isinstance(tree, list | tuple):
        return tuple(_map_tensors(function, branch) for branch in tree)
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def _tensors(tree):
    found = []
    _map_tensors(found.append, tree)
    return found


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _footprint(tensor):
    """A broadcast dimension is read once."""
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else min(length, 1)
    return size


def _touched(name, arguments, keywords, result):
    """The tensors that an operator reads, and those that it writes."""
    read = _tensors((arguments, [value for key, value in keywords.items() if key != "out"]))
    written = _tensors(keywords.get("out", result))
    if name in _READ_SOME_OF_FIRST:
        return [*written, *read[1:], *written]
    if name in _WRITE_SOME_OF_FIRST:
        return [*read[1:], read[-1]]
    return [*read[name in _DO_NOT_READ_FIRST :], *written]
