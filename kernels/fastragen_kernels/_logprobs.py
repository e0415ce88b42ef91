"""Token log-probs straight from hidden states, and their sums in the cells of a matrix."""

import operator
from typing import Any

import torch
from torch import Tensor

from fastragen_kernels import _torch_head
from fastragen_kernels._arguments import check_integers, check_positive, check_range, check_tensors, uses_triton
from fastragen_kernels._groups import sort_into_segments
from fastragen_kernels._head import Backend, FusedHead, Head


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The log-prob of each label and the entropy of each distribution, without holding the logits.

    `hidden` is [..., H], `weight` [V, H], `labels` [...] and `bias` [V]. The logits are `hidden @ weight.T + bias`,
    soft-capped to `softcap * tanh(logits / softcap)` if asked, then divided by `temperature`. Labels are not shifted.
    Both results have the labels' shape, are fp32 and differentiable, and are 0 where the label is `ignore_index`.
    """
    head = Head(weight, bias, temperature, softcap)
    scored, logprobs, entropy = _score(hidden, labels, head, ignore_index, backend, with_entropy=True)
    if len(scored) < labels.numel():
        logprobs, entropy = (x.new_zeros(labels.numel()).index_copy(0, scored, x) for x in (logprobs, entropy))
    if labels.ndim == 1:  # FSDP warns about an output that is a view
        return logprobs, entropy
    return logprobs.view(labels.shape), entropy.view(labels.shape)


def cross_scores(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    cells: Tensor,
    shape: tuple[int, int],
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    backend: str = "auto",
) -> Tensor:
    """An fp32 matrix of `shape`, in which token t has added its log-prob to the flat cell `cells[t]`.

    `cells` has the labels' shape, in any order. The other arguments are those of `linear_logprobs`.
    """
    check_tensors(labels=labels, cells=cells)
    check_integers("cells", cells)
    if cells.shape != labels.shape:
        raise ValueError(f"cells has shape {tuple(cells.shape)}, but labels has {tuple(labels.shape)}")
    if len(shape) != 2 or min(map(operator.index, shape)) < 0:
        raise ValueError(f"shape must be (rows, columns), not {shape}")
    head = Head(weight, bias, temperature, softcap)
    scored, logprobs, _ = _score(hidden, labels, head, ignore_index, backend, with_entropy=False)
    cells = cells.flatten()[scored].long()
    size = shape[0] * shape[1]
    check_range("cells", cells, size)
    return _CellSums.apply(logprobs, cells, size, uses_triton(backend, hidden.device)).view(shape)


class _CellSums(torch.autograd.Function):
    """Sorts instead of using atomics, so that every run gives the same bits."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, cells: Tensor, size: int, triton: bool) -> Tensor:
        ctx.save_for_backward(cells)
        if not len(values):
            return values.new_zeros(size)
        values, offsets = sort_into_segments(values, cells, size)
        if triton:
            from fastragen_kernels._triton.segments import cell_sums

            return cell_sums(values, offsets)
        return torch.segment_reduce(values.double(), "sum", offsets=offsets, unsafe=True).float()

    @staticmethod
    def backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        return d_sums[ctx.saved_tensors[0]], None, None, None


def _score(
    hidden: Tensor, labels: Tensor, head: Head, ignore_index: int, backend: str, with_entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The flat indices of the tokens that are not ignored, with their log-probs and entropies."""
    _check(hidden, labels, head)
    weight, bias = head.weight, head.bias
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.flatten().long()
    scored = (labels != ignore_index).nonzero()[:, 0]
    if len(scored) < len(labels):
        hidden, labels = hidden[scored], labels[scored]
    check_range("labels", labels, len(weight))

    if torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    if hidden.dtype != weight.dtype:
        raise TypeError(f"hidden is {hidden.dtype} and weight is {weight.dtype}; cast one of them, or use autocast")

    implementation: Backend = _torch_head
    if uses_triton(backend, hidden.device):
        if hidden.dtype == torch.float64:
            raise TypeError("the Triton back end takes fp32, bf16 or fp16; use backend 'torch' for float64")
        from fastragen_kernels._triton import head as triton_head

        implementation = triton_head
    logprobs, entropy = FusedHead.apply(
        hidden.contiguous(),
        weight.contiguous(),
        None if bias is None else bias.contiguous(),
        labels.contiguous(),
        float(head.temperature),
        None if head.softcap is None else float(head.softcap),
        with_entropy,
        implementation,
    )
    return scored, logprobs, entropy


def _check(hidden: Tensor, labels: Tensor, head: Head) -> None:
    weight, bias = head.weight, head.bias
    floats = {"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})
    check_tensors(labels=labels, **floats)
    check_integers("labels", labels)
    for name, tensor in floats.items():
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise TypeError(f"{name} must be fp32, bf16, fp16 or float64, not {tensor.dtype}")
    if weight.ndim != 2 or not weight.numel():
        raise ValueError(f"weight must be [vocabulary, hidden size], not {tuple(weight.shape)}")
    if hidden.shape != (*labels.shape, weight.shape[1]):
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)}, but labels {tuple(labels.shape)} and weight "
            f"{tuple(weight.shape)} need {(*labels.shape, weight.shape[1])}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but weight has {len(weight)} rows")
    check_positive("temperature", head.temperature)
    if head.softcap is not None:
        check_positive("softcap", head.softcap)
