"""A simulated CUDA device, on which the product, FSDP2 and transformers take their CUDA branches unchanged.

    with simulated_device() as activity:           # in this process; tests have it as the fixture `gpu`
    python -m tests.support.simulated fastragen train CONFIG   # as `python -m`; `jobs.py` here does it for tests

It raises where CUDA would fail, or go wrong silently:

- tensors of both devices in one operator, `.numpy()`, a generator of the other device, or another rank's device;
- a host tensor given to Triton, or an operator that only a CPU has;
- a wait or a pageable copy in a capture, or a replay over freed memory;
- a tensor used before another stream has written it, a download read early, or pinned memory changed in an upload.

Memory from `empty` holds NaN. Launches and the host's waits are counted.

It is blind to time, memory use and the allocator's reuse of blocks, races within a kernel, CUDA's own rounding, NCCL
(gloo stands in), Inductor (`torch.compile` returns the plain function) and vLLM.
"""

import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from triton.runtime.interpreter import InterpretedFunction

from fastragen_kernels.head.triton_backend.tiles import chip_of
from tests.support.simulated import graphs, streams
from tests.support.simulated.activity import activity, set_sync_debug_mode
from tests.support.simulated.functions import watching_functions
from tests.support.simulated.operators import triton_launcher, watching_operators
from tests.support.simulated.places import EITHER, GPU, HOST, is_pinned, now, place_of, setting

H100 = (9, 0)
_MEMORY = 79 * 2**30
# These look for a driver as they are imported, or would remember having seen a GPU.
_IMPORTED_FIRST = "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"


@contextmanager
def simulated_device(gpus=1, capability=H100):
    """Yield the `Activity` of a machine that seems to have these GPUs. Threads started inside see them too."""
    for name in _IMPORTED_FIRST:
        import_module(name)
    activity.clear()
    with ExitStack() as stack:
        stack.callback(chip_of.cache_clear)  # the next may be another chip
        stack.enter_context(patch.multiple(torch.cuda, **_queries(gpus, capability), **_controls()))
        stack.enter_context(patch.multiple(torch.Tensor, **_tensor_attributes()))
        for owner, name, replace in _WRAPPED:
            stack.enter_context(patch.object(owner, name, replace(getattr(owner, name))))
        stack.enter_context(streams.idle_afterwards())
        stack.enter_context(_watching())
        yield activity


@contextmanager
def _watching():
    with watching_operators(), watching_functions():
        yield


def _queries(gpus, capability):
    major, minor = capability
    properties = SimpleNamespace(
        name=f"simulated sm{major}{minor}", major=major, minor=minor, total_memory=_MEMORY, multi_processor_count=132
    )
    properties.memory_clock_rate, properties.memory_bus_width = 2_619_000, 5120  # in kHz and bits
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "device_count": gpus,
        "get_device_capability": capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY, _MEMORY),
        "get_per_process_memory_fraction": 1.0,
        "memory_stats": defaultdict(int),
        "get_rng_state_all": [],  # random numbers come from the CPU's generator
        "graph_pool_handle": (0, 0),
    }
    answers |= dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], 0)
    ignored = ["empty_cache", "reset_peak_memory_stats", "set_per_process_memory_fraction"]
    answers |= dict.fromkeys([*ignored, "set_rng_state_all", "manual_seed", "manual_seed_all"])
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}


def _controls():
    current = SimpleNamespace(index=0)

    def set_device(device):
        current.index = device if isinstance(device, int) else torch.device(device).index or 0

    return {
        "set_device": set_device,
        "current_device": lambda: current.index,
        "device": nullcontext,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.on_stream,
        "set_stream": streams.set_stream,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "synchronize": streams.synchronize,
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.capturing,
        "is_current_stream_capturing": lambda: now.graph is not None,
    }


def _tensor_attributes():
    def reading(real, on_gpu):
        def read(tensor):
            with torch._C.DisableTorchFunction():
                return on_gpu() if not now.is_bare and place_of(tensor) in (GPU, EITHER) else real(tensor)

        return read

    def pinned(tensor, device=None):
        with torch._C.DisableTorchFunction():
            return is_pinned(tensor)

    base = torch._C.TensorBase
    return {
        "device": property(reading(base.device.__get__, lambda: torch.device(GPU, torch.cuda.current_device()))),
        "is_cuda": property(reading(base.is_cuda.__get__, lambda: True)),
        "is_cpu": property(reading(base.is_cpu.__get__, lambda: False)),
        "get_device": reading(base.get_device, lambda: torch.cuda.current_device()),
        "is_pinned": pinned,
        "record_stream": lambda tensor, stream: None,
    }


def _generator_on_either(original):
    class Generator(original):
        def __new__(cls, device=HOST):
            return super().__new__(cls)

        def __init__(self, device=HOST):
            self._device = torch.device(device)

        @property
        def device(self):
            return self._device

    return Generator


def _without_compiling(_):
    return lambda function=None, **options: function or (lambda decorated: decorated)


def _autocast_on_the_cpu(original):
    def initialize(self, device_type, *arguments, **keywords):
        original(self, device_type.replace(GPU, HOST), *arguments, **keywords)

    return initialize


def _watching_backward(original):
    """PyTorch would run hooks and the backward passes of `autograd.Function`s without the mode that handed it over."""

    def run_backward(*arguments, **keywords):
        with setting(ambient=EITHER, target=None), watching_functions():
            return original(*arguments, **keywords)

    return run_backward


def _grouping_by_place(original):
    """Optimizers and clipping move tensors to the device that this names."""

    def group(lists, with_indices):
        groups = original(lists, with_indices)
        return {(members[0][0].device, dtype): (members, indices) for (_, dtype), (members, indices) in groups.items()}

    return group


def _with_gloo_for_nccl(original):
    def connect(backend=None, *arguments, **keywords):
        return original("cpu:gloo" if backend and "nccl" in backend else backend, *arguments, **keywords)

    return connect


_WRAPPED = [
    (torch, "Generator", _generator_on_either),
    (torch, "compile", _without_compiling),
    (torch.autocast, "__init__", _autocast_on_the_cpu),
    (torch.autograd, "_engine_run_backward", _watching_backward),
    (torch.accelerator, "current_stream", lambda _: streams.current_stream),
    (torch._C, "_group_tensors_by_device_and_dtype", _grouping_by_place),
    (dist, "init_process_group", _with_gloo_for_nccl),
    (InterpretedFunction, "run", triton_launcher),
    (threading.Thread, "_bootstrap_inner", lambda original: _watching()(original)),
]
