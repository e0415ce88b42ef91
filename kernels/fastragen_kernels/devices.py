"""Which code path a device takes, the dtype in which it sums, and how small arrays reach it."""

from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

_HAS_TRITON = find_spec("triton") is not None


@torch.compiler.assume_constant_result
def has_matrix_units(device: torch.device) -> bool:
    """Whether this is a GPU from Ampere on. Earlier, Triton uses no tensor cores, and cuBLAS has no bf16 into fp32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def uses_triton(backend: str, device: torch.device, dtype: torch.dtype | None = None) -> bool:
    """Whether `backend` means Triton on this device. Raises if Triton is demanded and cannot run."""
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
    from fastragen_kernels.triton_runtime import INTERPRETED

    if device.type != "cuda" and not INTERPRETED:
        raise ValueError(
            f"backend 'triton' needs a GPU, not {device}; use backend 'auto', or set TRITON_INTERPRET=1 to debug"
        )
    return True


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of this one are summed."""
    return torch.promote_types(dtype, torch.float32)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without waiting.

    A blocking copy would wait for all earlier kernels. CUDA stages pageable memory at once, so this is safe.
    """
    return torch.from_numpy(array).to(device, non_blocking=True)
