"""The dtype that other trainers' functions return."""

import torch
from torch import Tensor


def as_the_original(result: Tensor, logits: Tensor) -> Tensor:
    """Cast a result to the dtype that the original function gives.

    On a GPU the originals' fused paths give fp32; elsewhere they give the logits' dtype.
    """
    return result.to(torch.promote_types(logits.dtype, torch.float32) if logits.is_cuda else logits.dtype, copy=True)
