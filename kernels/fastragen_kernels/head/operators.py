"""The head that recomputes its logits for the backward pass, and the cell sums, as PyTorch operators.

`torch.compile` calls an operator without tracing into it.
"""

from typing import Any

import torch
from torch import Tensor

from fastragen_kernels.devices import wide_dtype
from fastragen_kernels.head.linear import Gradients, Head, lift_for_fp16, load_backend
from fastragen_kernels.head.softmax import row_terms, spans
from fastragen_kernels.head.statistics import sort_into_segments


@torch.library.custom_op("fastragen::head", mutates_args=())
def head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    allowed: Tensor | None,
    temperature: float,
    softcap: float | None,
    with_entropy: bool,
    triton: bool,
) -> Tensor:
    """hidden [N, H] and valid labels [N] -> their summary, [4, N]."""
    if not len(hidden):
        return _summary_like(hidden)
    whole = Head(weight, bias, temperature, softcap, allowed)
    with torch.autocast(hidden.device.type, enabled=False):
        return load_backend(triton).summarize(hidden, labels, whole, with_entropy)


@torch.library.custom_op("fastragen::head_backward", mutates_args=())
def head_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    allowed: Tensor | None,
    terms: Tensor,
    temperature: float,
    softcap: float | None,
    triton: bool,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Recompute the logits a tile at a time. Each slice of the weight's gradient is summed in fp32 and written once."""
    d_hidden, d_weight, d_bias = _gradients_like(hidden, weight, wanted)
    if not len(hidden):
        return d_hidden, d_weight.zero_(), d_bias.zero_()
    backend = load_backend(triton)
    whole = Head(weight, bias, temperature, softcap, allowed)
    tile_rows, tile_columns = backend.backward_tile(hidden)
    scale = lift_for_fp16(terms := terms.clone(), hidden.dtype, len(weight))
    is_narrow = d_weight.dtype != d_hidden.dtype
    totals = Gradients(
        *(t if w else None for t, w in zip((d_hidden.zero_(), d_weight, d_bias.zero_()), wanted, strict=True))
    )
    with torch.autocast(hidden.device.type, enabled=False):
        for columns in spans(len(weight), tile_columns):
            part = whole.columns(columns)
            column_totals = totals.part(slice(None), columns)
            if wanted[1] and is_narrow:
                column_totals = column_totals._replace(weight=d_hidden.new_empty(part.weight.shape))
            for rows in spans(len(hidden), tile_rows):
                own_labels = labels[rows] - columns.start
                d_logits = backend.logit_grads(hidden[rows], own_labels, part.rows(rows), terms[:, rows])
                column_totals.part(rows, slice(None)).add(d_logits, hidden[rows], part.weight, scale, rows.start == 0)
                del d_logits  # before the next is allocated
            if column_totals.weight is not None and is_narrow:
                d_weight[columns] = column_totals.weight
    return d_hidden, d_weight, d_bias


def _summary_like(hidden: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty(4, hidden.shape[0], dtype=wide_dtype(hidden.dtype))


def _gradients_like(hidden: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the gradients. An operator cannot return None, so what is not wanted is empty."""
    wide = wide_dtype(hidden.dtype)
    return (
        hidden.new_empty(hidden.shape if wanted[0] else 0, dtype=wide),
        weight.new_empty(weight.shape if wanted[1] else 0),
        weight.new_empty(weight.shape[0] if wanted[2] else 0, dtype=wide),
    )


def _save_head(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5], output)
    ctx.temperature, ctx.softcap, _, ctx.triton = inputs[5:]


def _differentiate_head(ctx: Any, d_summary: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, summary = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:3])
    terms = row_terms(summary, d_summary, ctx.temperature)
    gradients = head_backward(*inputs, terms, ctx.temperature, ctx.softcap, ctx.triton, wanted)
    return *(g.to(x.dtype) if w else None for g, x, w in zip(gradients, inputs, wanted, strict=False)), *[None] * 6


head.register_fake(_summary_like)
head.register_autograd(_differentiate_head, setup_context=_save_head)
head_backward.register_fake(lambda hidden, weight, *rest: _gradients_like(hidden, weight, rest[-1]))


@torch.library.custom_op("fastragen::cell_sums", mutates_args=())
def cell_sums(values: Tensor, cells: Tensor, size: int, triton: bool) -> Tensor:
    """Add each value to its cell. Sorts instead of using atomics, so that every run gives the same bits."""
    if not len(values):
        return values.new_zeros(size)
    values, offsets = sort_into_segments(values, cells, size)
    if triton:
        from fastragen_kernels.head.triton_backend import statistics

        return statistics.cell_sums(values, offsets)
    return torch.segment_reduce(values.double(), "sum", offsets=offsets, unsafe=True).to(values.dtype)


cell_sums.register_fake(lambda values, cells, size, triton: values.new_empty(size))
cell_sums.register_autograd(
    lambda ctx, d_sums: (d_sums.index_select(0, ctx.saved_tensors[0]), None, None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)
