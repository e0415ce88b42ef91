"""Log-probs and entropy from logits that the caller already holds, read where they lie."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastragen_kernels.arguments import check_floats, check_integers, check_positive, check_ranges, check_tensors
from fastragen_kernels.devices import uses_triton, wide_dtype
from fastragen_kernels.head.softmax import (
    merge_slices,
    row_terms,
    spans,
    tile_gradients,
    tile_logprobs,
    tile_statistics,
)

_CPU_TILE_ELEMENTS = 1 << 20
_GPU_TILE_ELEMENTS = 1 << 24


def logits_logprobs(
    logits: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The log-prob of each label and the entropy of each distribution, from `logits` [..., V] and `labels` [...].

    Both results are fp32, differentiable, and 0 where the label is `ignore_index`. Logits of up to three dimensions are
    never copied, even a slice such as `logits[:, :-1]`. With `inplace_backward`, their gradient may overwrite them.
    """
    check_tensors(labels=labels)
    summary = summarize_logits(logits, labels, labels.long() != ignore_index, temperature, inplace_backward, backend)
    return summary[0].to(torch.float32, copy=True), summary[1].to(torch.float32, copy=True)


def summarize_logits(
    logits: Tensor,
    labels: Tensor | None = None,
    wanted: Tensor | None = None,
    temperature: float = 1.0,
    inplace_backward: bool = False,
    backend: str = "auto",
) -> Tensor:
    """[4, ...]: the summary of `merge_slices`, in at least fp32, and 0 in the rows that are not `wanted`."""
    check_tensors(logits=logits, **({} if labels is None else {"labels": labels}))
    check_floats(logits=logits)
    check_positive("temperature", temperature)
    if logits.ndim < 1 or not logits.shape[-1]:
        raise ValueError(f"logits must be [..., vocabulary], not {tuple(logits.shape)}")
    shape = logits.shape[:-1]
    vocab = logits.shape[-1]
    if labels is None:
        labels = torch.zeros(shape, dtype=torch.long, device=logits.device)
    else:
        check_integers("labels", labels)
        if labels.shape != shape:
            raise ValueError(f"labels has shape {tuple(labels.shape)}, but logits {tuple(logits.shape)} need {shape}")
        check_ranges(wanted, labels=(labels, vocab))
    labels = (labels.long() if wanted is None else labels.long().where(wanted, -1)).reshape(-1)
    # Two leading dimensions can describe a slice in time, which one cannot.
    batches = logits.reshape(shape[:-1].numel(), shape[-1] if shape else 1, vocab)
    triton = uses_triton(backend, logits.device, logits.dtype)
    # Hooks on saved tensors, as in an activation checkpoint, would hide the overwriting from whatever else saved them.
    overwrite = inplace_backward and not torch.compiler.is_compiling()
    overwrite = overwrite and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    return _summary(batches, labels, float(temperature), triton, overwrite).view(4, *shape)


@torch.library.custom_op("fastragen::logits_summary", mutates_args=())
def _summary(logits: Tensor, labels: Tensor, temperature: float, triton: bool, overwrite: bool) -> Tensor:
    """logits [B, T, V] and labels [B × T], negative where ignored -> [4, B × T]."""
    partials = logits.new_empty(4, 1, len(labels), dtype=wide_dtype(logits.dtype))
    if triton and len(labels):
        from fastragen_kernels.head.triton_backend import logits as triton_logits

        triton_logits.statistics(logits, labels.contiguous(), temperature, partials)
    else:
        for rows, (tile,) in _tiles(logits):
            tile_statistics(tile.to(partials.dtype, copy=True), labels[rows], temperature, partials[:, 0, rows], True)
    return merge_slices(partials, temperature).where(labels >= 0, 0)


def _write_gradients(
    logits: Tensor, labels: Tensor, terms: Tensor, temperature: float, triton: bool, out: Tensor
) -> Tensor:
    if triton and len(labels):
        from fastragen_kernels.head.triton_backend import logits as triton_logits

        triton_logits.gradients(logits, labels.contiguous(), terms.contiguous(), temperature, out)
        return out
    for rows, (tile, target) in _tiles(logits, out):
        logprobs = tile_logprobs(tile.to(terms.dtype, copy=True), terms[:, rows], temperature)
        target.copy_(tile_gradients(logprobs, labels[rows], terms[:, rows]).masked_fill_(labels[rows, None] < 0, 0))
    return out


@torch.library.custom_op("fastragen::logits_backward", mutates_args=())
def _gradients(logits: Tensor, labels: Tensor, terms: Tensor, temperature: float, triton: bool) -> Tensor:
    return _write_gradients(logits, labels, terms, temperature, triton, logits.new_empty(logits.shape))


def _tiles(*tensors: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """Blocks of whole rows of [B, T, V] tensors, with their flat row numbers."""
    batches, length, vocab = tensors[0].shape
    if length == 1 or all(tensor.stride(0) == length * tensor.stride(1) for tensor in tensors):
        tensors = tuple(tensor.flatten(0, 1)[None] for tensor in tensors)
        length *= batches
        batches = 1
    step = max(1, (_GPU_TILE_ELEMENTS if tensors[0].is_cuda else _CPU_TILE_ELEMENTS) // vocab)
    for batch in range(batches):
        for rows in spans(length, step):
            flat = slice(batch * length + rows.start, batch * length + rows.stop)
            yield flat, [tensor[batch, rows] for tensor in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], output)
    ctx.temperature, ctx.triton, ctx.overwrite = inputs[2:]


def _differentiate(ctx: Any, d_summary: Tensor) -> tuple[Tensor | None, ...]:
    logits, labels, summary = ctx.saved_tensors
    arguments = labels, row_terms(summary, d_summary, ctx.temperature), ctx.temperature, ctx.triton
    shares_memory = any(stride == 0 and size > 1 for stride, size in zip(logits.stride(), logits.shape, strict=True))
    if not ctx.overwrite or shares_memory or torch.is_grad_enabled():
        return _gradients(logits, *arguments), None, None, None, None
    # So that anything else that saved the logits fails loudly, and does not use the gradient in their place.
    torch.autograd.graph.increment_version(logits)
    return _write_gradients(logits.detach(), *arguments, logits.detach()), None, None, None, None


_summary.register_fake(lambda logits, labels, *_: logits.new_empty(4, labels.shape[0], dtype=wide_dtype(logits.dtype)))
_summary.register_autograd(_differentiate, setup_context=_save)
_gradients.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
