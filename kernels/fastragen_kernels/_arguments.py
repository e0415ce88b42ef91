"""Argument checks and the choice of back end, shared by the public functions."""

import math
from importlib.util import find_spec
from numbers import Real

import torch
from torch import Tensor


def uses_triton(backend: str, device: torch.device) -> bool:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if backend == "torch":
        return False
    if backend == "auto":
        return device.type == "cuda" and find_spec("triton") is not None
    if find_spec("triton") is None:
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
        devices[name] = str(tensor.device)
    if len(set(devices.values())) > 1:
        raise ValueError(f"all tensors must be on one device, but they are on {devices}")


def check_integers(name: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")


def check_range(name: str, indices: Tensor, size: int) -> None:
    outside = (indices < 0) | (indices >= size)
    if outside.any():
        raise ValueError(f"{name} holds {indices[outside][0].item()}, which is outside [0, {size})")


def check_positive(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (value > 0 and math.isfinite(value)):
        raise ValueError(f"{name} must be positive and finite, not {value}")
