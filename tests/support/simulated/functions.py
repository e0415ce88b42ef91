"""Take `cuda` out of calls before PyTorch sees it, and tell the operators where their results belong."""

from contextlib import contextmanager

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode

from tests.support.simulated import streams
from tests.support.simulated.places import (
    EITHER,
    GPU,
    HOST,
    bare,
    is_pinned,
    joint_place,
    now,
    place_of,
    setting,
    storage_of,
    tensors_in,
)

_WITHOUT_VALUES = {"__get__", "__set__", "_parse_to", "device", "size", "dim", "__len__", "numel", "stride", "__hash__"}
_READ_ON_THE_HOST = {"tolist", "__repr__", "__format__", "__reduce_ex__"}
_BUILDERS = {"tensor", "as_tensor", "asarray", "new_tensor"}


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        keywords = keywords or {}
        name = getattr(function, "__name__", "")
        if name in _WITHOUT_VALUES:
            return function(*arguments, **keywords)
        with torch._C.DisableTorchFunction():
            places = [place_of(tensor) for tensor in tensors_in((arguments, keywords))]
        first = places[0] if places else None
        if name in ("numpy", "__array__") and first == GPU:
            if not keywords.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
            return _to(arguments[0].detach(), "cpu").numpy()
        if name in _READ_ON_THE_HOST and first is not None:
            return _read(function, name, first, arguments, keywords)
        if name == "__deepcopy__" and first == GPU:
            return _deep_copy(function, arguments)
        if name == "pin_memory":
            return _pinned(arguments[0] if is_pinned(arguments[0]) else arguments[0].clone())
        if name in _MOVES and first is not None:
            return _MOVES[name](*arguments, **keywords)
        pins = keywords.pop("pin_memory", False)
        result = _call(function, name, places, arguments, keywords)
        return _pinned(result) if pins else result


@contextmanager
def watching_functions():
    with _Functions():
        yield


def _call(function, name, places, arguments, keywords):
    device = keywords.get("device")
    if device is None and function in torch.utils._device._device_constructors():
        device = torch.utils._device.CURRENT_DEVICE
    target = None if device is None else _place_named(device)
    if target == GPU:
        keywords = keywords | {"device": HOST}
    ambient = target or joint_place(places)
    if name in _BUILDERS and (ambient == GPU or GPU in places):
        return _built(function, name, ambient, arguments, keywords)
    generator = keywords.get("generator")
    if generator is not None and None not in places and ambient not in (generator.device.type, EITHER):
        raise RuntimeError(f"Expected a '{ambient}' device type for generator but found '{generator.device.type}'")
    before = now.ambient, now.target, now.function
    now.ambient, now.target, now.function = ambient, target, name  # not `setting`, as this is the busiest path
    try:
        return function(*arguments, **keywords)
    finally:
        now.ambient, now.target, now.function = before


def _place_named(device):
    """Return HOST or GPU, or None for the meta device."""
    device = torch.device(GPU, device) if isinstance(device, int) else torch.device(device)
    if device.type == GPU and device.index not in (None, torch.cuda.current_device()):
        raise RuntimeError(f"{device} is used, but this process's device is cuda:{torch.cuda.current_device()}")
    return device.type if device.type in (HOST, GPU) else None


def _built(function, name, place, arguments, keywords):
    """A tensor is built where its data is, and then moved."""
    data = arguments[name == "new_tensor"]
    wants_gradient = keywords.pop("requires_grad", False)
    with setting(ambient=HOST, target=place_of(data) if isinstance(data, torch.Tensor) else HOST):
        built = function(*arguments, **keywords)
    moved = _to(built, place)
    return moved.requires_grad_() if wants_gradient else moved


def _read(function, name, place, arguments, keywords):
    with bare():
        if place == GPU:
            streams.launch(name, [storage_of(arguments[0])], [])
            streams.wait(name)
        else:
            streams.check_host_reads(arguments[:1])
        return function(*arguments, **keywords)


def _deep_copy(function, arguments):
    """This copies the storage itself, and not its mark."""
    with bare():
        result = function(*arguments)
        storage_of(result).place = GPU
    return result


def _pinned(tensor):
    if place_of(tensor) == GPU:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    storage_of(tensor).pinned = True
    return tensor


def _to(tensor, *arguments, copy=False, memory_format=torch.preserve_format, **keywords):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
    if arguments and isinstance(arguments[0], torch.Tensor):
        device = arguments[0].device
    source = place_of(tensor)
    target = source if device is None else _place_named(device)
    if target is None:
        return tensor.to(device, dtype)
    if source in (target, EITHER):
        with setting(target=target):
            copy |= source == EITHER and target == HOST
            return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)
    return _Move.apply(tensor, target, dtype or tensor.dtype, non_blocking, memory_format)


def _cpu(tensor, **options):
    return _to(tensor, HOST, **options)


def _cuda(tensor, device=None, non_blocking=False, **options):
    return _to(tensor, GPU if device is None else device, non_blocking=non_blocking, **options)


_MOVES = {"to": _to, "type_as": _to, "cpu": _cpu, "cuda": _cuda}


class _Move(torch.autograd.Function):
    """A copy to the other place, whose gradient comes back."""

    @staticmethod
    def forward(context, tensor, target, dtype, non_blocking, memory_format):
        with torch._C.DisableTorchFunction(), setting(target=target):
            context.source = place_of(tensor), tensor.dtype
            return tensor.to(dtype, non_blocking, copy=True, memory_format=memory_format)

    @staticmethod
    def backward(context, gradient):
        return _Move.apply(gradient, *context.source, False, torch.preserve_format), None, None, None, None
