"""Argument checks and the choice of back end, shared by the public functions."""

import math
from importlib.util import find_spec
from numbers import Real

import torch
from torch import Tensor

_HAS_TRITON = find_spec("triton") is not None


@torch.compiler.assume_constant_result
def has_matrix_units(device: torch.device) -> bool:
    """Before Ampere, Triton does not use them, and cuBLAS cannot multiply bf16 into fp32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def uses_triton(backend: str, device: torch.device, dtype: torch.dtype | None = None) -> bool:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if backend == "torch":
        return False
    if backend == "auto":
        return has_matrix_units(device) and _HAS_TRITON and dtype != torch.float64
    if dtype == torch.float64:
        raise TypeError("backend 'triton' takes fp32, bf16 or fp16; use backend 'torch' for float64")
    if not _HAS_TRITON:
        raise ValueError("backend 'triton' needs the triton package; install it, or use backend 'torch'")
    from fastragen_kernels._triton import INTERPRETED

    if device.type != "cuda" and not INTERPRETED:
        raise ValueError(
            f"backend 'triton' needs a GPU, not {device}; use backend 'auto', or set TRITON_INTERPRET=1 to debug"
        )
    return True


def check_tensors(**tensors: object) -> None:
    """Every argument is a tensor, and all are on one device."""
    devices = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if hasattr(tensor, "full_tensor"):
            raise TypeError(f"{name} is a DTensor. Pass {name}.full_tensor(), or call this where FSDP has gathered it")
        devices[name] = str(tensor.device)
    if len(set(devices.values())) > 1:
        raise ValueError(f"all tensors must be on one device, but they are on {devices}")


def check_integers(name: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")


def check_floats(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise TypeError(f"{name} must be fp32, bf16, fp16 or float64, not {tensor.dtype}")


def check_ranges(wanted: Tensor | None = None, **ranges: tuple[Tensor, int]) -> int | None:
    """Each `indices` lies in [0, size) wherever `wanted` is set. Returns how many are wanted.

    That takes one wait for the device in all. Compiled code asserts on the device instead, and gets None.
    """
    outside = {name: (indices < 0) | (indices.long() >= size) for name, (indices, size) in ranges.items()}
    if wanted is not None:
        outside = {name: mask & wanted for name, mask in outside.items()}
    if torch.compiler.is_compiling():
        for name, mask in outside.items():
            torch._assert_async(~mask.any(), f"{name} holds a value that is out of range")
        return None
    counts = torch.stack([mask.sum() for mask in (*outside.values(), *([] if wanted is None else [wanted]))]).tolist()
    for (name, (indices, size)), count in zip(ranges.items(), counts, strict=False):
        if count:
            raise ValueError(f"{name} holds {indices[outside[name]][0].item()}, which is outside [0, {size})")
    return None if wanted is None else counts[-1]


def check_positive(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
