"""Argument checks, shared by the public functions."""

import math
from numbers import Real

import torch
from torch import Tensor


def check_tensors(**tensors: object) -> None:
    """Check that every argument is a tensor, and that all are on one device."""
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
    """Check that each of the `indices` lies in [0, size) wherever `wanted` is set. Return how many are wanted.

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
