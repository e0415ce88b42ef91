"""A per-token loss and its gradients in one sweep: three matmuls, where a forward and a backward pass take four.

When each token's loss depends on that token alone, its gradient is known as soon as its softmax is. So the logits of a
block of rows are kept just long enough to be turned into gradients, and are never computed again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastragen_kernels.arguments import check_floats, check_tensors
from fastragen_kernels.devices import uses_triton, wide_dtype
from fastragen_kernels.head.divergence import MOST_TEACHERS, Comparisons, Teacher, checked_teacher
from fastragen_kernels.head.linear import (
    Gradients,
    Head,
    KeptLogits,
    Scored,
    checked_inputs,
    lift_for_fp16,
    load_backend,
)
from fastragen_kernels.head.softmax import row_terms, spans

LossFunction = Callable[..., Tensor]


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    loss_fn: LossFunction,
    inputs: Sequence[Tensor] = (),
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    backend: str = "auto",
    teachers: Sequence[Teacher] = (),
    allowed: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The sum over tokens of `loss_fn(logprobs, entropy, *inputs)`, then the log-probs and entropies, detached.

    `loss_fn` is called on flat blocks of the tokens that are not ignored, and returns one loss for each, which may
    depend on that token alone. Each of `inputs` has the labels' shape, and is cut into the same blocks; for a mean,
    pass weights. Gradients reach `hidden`, `weight` and `bias` only. The other arguments are `linear_logprobs`'s.

    Each of up to two `teachers` adds two tensors behind the entropy, among `loss_fn`'s arguments and in the result:
    the divergence from that teacher, and its log-probs of the labels. `allowed` restricts the teachers too.
    """
    if torch.compiler.is_compiling():  # it runs autograd inside, which cannot be traced
        arguments = hidden, weight, labels, loss_fn, inputs, bias, temperature, softcap, ignore_index, backend, teachers
        return torch.compiler.disable(linear_loss)(*arguments, allowed)
    rows, flat_labels, head = checked_inputs(hidden, labels, Head(weight, bias, temperature, softcap, allowed))
    if isinstance(inputs, Tensor) or not callable(loss_fn):
        raise TypeError("loss_fn must be a function, and inputs a tuple of tensors")
    if isinstance(teachers, Teacher) or len(teachers) > MOST_TEACHERS:
        raise ValueError(f"teachers must be a list of up to {MOST_TEACHERS}")
    inputs = tuple(inputs)
    check_tensors(labels=labels, **{f"inputs[{index}]": tensor for index, tensor in enumerate(inputs)})
    for index, tensor in enumerate(inputs):
        if tensor.shape != labels.shape:
            raise ValueError(f"inputs[{index}] has shape {tuple(tensor.shape)}, but labels has {tuple(labels.shape)}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"inputs[{index}] requires grad, and would get none. Detach it, or use linear_logprobs.")
    teachers = [checked_teacher(teacher, labels, len(weight)) for teacher in teachers]
    triton = uses_triton(backend, rows.device, rows.dtype)
    scored = Scored(flat_labels, len(weight), ignore_index)
    inputs = [scored.take(tensor.reshape(-1)) for tensor in inputs]
    teachers = [teacher._replace(hidden=scored.take(teacher.hidden)) for teacher in teachers]
    rows, flat_labels, head = scored.take(rows), scored.take(flat_labels), scored.take_masks(head)
    if teachers:
        blocks: Comparisons | _Softmaxes = Comparisons(rows, flat_labels, head, teachers, triton)
    else:
        blocks = _Softmaxes(rows, flat_labels, head, triton)
    loss, summary = _Sweep.apply(rows, *head[:3], blocks, loss_fn, inputs, torch.is_grad_enabled())
    return loss, *(scored.put(values, labels.shape) for values in _shown(summary))


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    token_weights: Tensor,
    kind: str = "reverse",
    *,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    temperature: float = 1.0,
    teacher_temperature: float | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return `sum(token_weights × divergence)` and each token's divergence, detached, over the whole vocabulary.

    With p the student's distribution and q the teacher's, `kind` is "reverse" for KL(p‖q), "forward" for KL(q‖p) or
    "jsd" for Jensen-Shannon. Each head is as in `linear_logprobs`, and their widths may differ. `token_weights` has the
    shape of `hidden` without its last dimension. The teacher's temperature is the student's unless it is given.
    Gradients reach `hidden`, `weight` and `bias` only.
    """
    if torch.compiler.is_compiling():
        options = {"bias": bias, "temperature": temperature, "softcap": softcap, "backend": backend}
        options |= {"teacher_bias": teacher_bias, "teacher_temperature": teacher_temperature}
        arguments = hidden, weight, teacher_hidden, teacher_weight, token_weights, kind
        return torch.compiler.disable(linear_divergence)(*arguments, teacher_softcap=teacher_softcap, **options)
    check_tensors(hidden=hidden, token_weights=token_weights)
    if token_weights.shape != hidden.shape[:-1]:
        raise ValueError(f"token_weights has shape {tuple(token_weights.shape)}, but hidden has {tuple(hidden.shape)}")
    if token_weights.requires_grad and torch.is_grad_enabled():
        raise ValueError("token_weights requires grad, and would get none. Detach it.")
    token_weights = token_weights if token_weights.is_floating_point() else token_weights.float()
    check_floats(token_weights=token_weights)
    unlabelled = torch.zeros_like(token_weights, dtype=torch.long)
    rows, _, head = checked_inputs(hidden, unlabelled, Head(weight, bias, temperature, softcap))
    if isinstance(teacher_weight, Tensor) and teacher_weight.shape[:1] != weight.shape[:1]:
        raise ValueError(
            f"weight is {tuple(weight.shape)} and teacher_weight {tuple(teacher_weight.shape)}, so the vocabularies "
            "differ. If one is only padded, cut it to the other's rows"
        )
    teacher_temperature = temperature if teacher_temperature is None else teacher_temperature
    teacher = Teacher(teacher_hidden, teacher_weight, kind, teacher_bias, teacher_temperature, teacher_softcap)
    teachers = [checked_teacher(teacher, unlabelled, len(weight))]
    blocks = Comparisons(rows, None, head, teachers, uses_triton(backend, rows.device, rows.dtype))
    inputs = [token_weights.reshape(-1)]
    loss, summary = _Sweep.apply(rows, *head[:3], blocks, _weighted_divergence, inputs, torch.is_grad_enabled())
    return loss, summary[4].reshape(token_weights.shape).to(torch.float32, copy=True)


def _weighted_divergence(_: Tensor, __: Tensor, divergence: Tensor, ___: Tensor, weights: Tensor) -> Tensor:
    return weights * divergence.where(weights != 0, 0)  # it may be infinite


class _Softmaxes:
    """Summarizes blocks of rows, when there is no teacher."""

    def __init__(self, hidden: Tensor, labels: Tensor, head: Head, triton: bool) -> None:
        self._backend = load_backend(triton)
        self._hidden, self._labels, self._head = hidden, labels, head
        self.most_rows = self._backend.rows_to_keep(hidden, len(head.weight))
        self.values = 4

    def summarize(self, rows: slice) -> Tensor:
        return self._backend.summarize(self._hidden[rows], self._labels[rows], self._head.rows(rows), with_entropy=True)

    def summarize_and_keep(self, rows: slice) -> tuple[Tensor, KeptLogits]:
        return self._backend.summarize_and_keep(self._hidden[rows], self._labels[rows], self._head.rows(rows))


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        temperature: float,
        blocks: _Softmaxes | Comparisons,
        loss_fn: LossFunction,
        inputs: list[Tensor],
        grad_enabled: bool,
    ) -> tuple[Tensor, Tensor]:
        wide = wide_dtype(hidden.dtype)
        wanted = [grad_enabled and needed for needed in ctx.needs_input_grad[:3]]
        totals = Gradients(
            hidden.new_zeros(hidden.shape, dtype=wide) if wanted[0] else None,
            (weight.new_empty if len(hidden) else weight.new_zeros)(weight.shape, dtype=wide) if wanted[1] else None,
            weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None,
        )
        summary = hidden.new_empty(blocks.values, len(hidden), dtype=wide)
        losses = hidden.new_empty(len(hidden), dtype=wide)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in _even_blocks(len(hidden), blocks.most_rows):
                block_inputs = [tensor[rows] for tensor in inputs]
                if not any(wanted):
                    summary[:, rows] = blocks.summarize(rows)
                    if grad_enabled:  # only to refuse a loss that something else would learn from
                        losses[rows] = _differentiate(loss_fn, summary[:, rows], block_inputs)[0]
                    else:
                        losses[rows] = _token_losses(loss_fn, summary[:, rows].clone(), block_inputs)
                    continue
                summary[:, rows], kept = blocks.summarize_and_keep(rows)
                losses[rows], d_summary = _differentiate(loss_fn, summary[:, rows], block_inputs)
                terms = row_terms(summary[:, rows], d_summary, temperature)
                scale = lift_for_fp16(terms, hidden.dtype, len(weight), divergences=summary[4::2, rows])
                for columns, d_logits in kept(terms):
                    totals.part(rows, columns).add(d_logits, hidden[rows], weight[columns], scale, rows.start == 0)
                del kept, d_logits  # before the next block's are allocated
        ctx.save_for_backward(*totals)
        ctx.dtypes = hidden.dtype, weight.dtype, None if bias is None else bias.dtype
        ctx.mark_non_differentiable(summary)
        return losses.sum(dtype=torch.float64).float(), summary

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # The totals can be given away if no later pass needs them. On a GPU, asking would cost more than it saves.
        as_they_are = d_loss.is_cpu and not torch._C._autograd._get_current_graph_task_keep_graph() and d_loss == 1

        def scaled(total: Tensor | None, dtype: torch.dtype) -> Tensor | None:
            if total is None or as_they_are:
                return total
            return torch.mul(total, d_loss, out=torch.empty_like(total, dtype=dtype))

        return *map(scaled, ctx.saved_tensors, ctx.dtypes), *[None] * 5


def _even_blocks(tokens: int, most: int) -> list[slice]:
    """Cut the rows into as few even blocks as fit. Each block costs a pass over the weight's gradient."""
    size = math.ceil(tokens / math.ceil(tokens / most)) if tokens else 1
    return spans(tokens, min(most, math.ceil(size / 16) * 16))


def _shown(summary: Tensor) -> list[Tensor]:
    """Return a summary's values without the two parts of the logsumexp."""
    return [summary[row] for row in range(len(summary)) if row not in (2, 3)]


def _token_losses(loss_fn: LossFunction, summary: Tensor, inputs: list[Tensor]) -> Tensor:
    losses = loss_fn(*(values.float() for values in _shown(summary)), *inputs)
    if not isinstance(losses, Tensor) or losses.shape != summary.shape[1:]:
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(f"loss_fn must return one loss for each of the {summary.shape[1]} tokens, not {found}")
    return losses


def _differentiate(loss_fn: LossFunction, summary: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    # What autograd saves here is used at once, so an enclosing activation checkpoint must not take it over.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        leaf = summary.clone().requires_grad_()
        losses = _token_losses(loss_fn, leaf.clone(), inputs)
    if not losses.requires_grad:
        return losses, torch.zeros_like(summary)
    if any(source is not leaf for source in _leaves(losses.grad_fn)):
        raise ValueError(
            "loss_fn uses a tensor that requires grad, but linear_loss differentiates through the log-probs and "
            "entropy only. Detach it, or use linear_logprobs."
        )
    return losses.detach(), torch.autograd.grad(losses, leaf, torch.ones_like(losses))[0]


def _leaves(root: Any) -> list[Tensor | None]:
    """The tensors from which a graph starts. A root of None is a leaf that has no graph."""
    seen = {root}
    stack = [root]
    while stack:
        parents = {parent for parent, _ in getattr(stack.pop(), "next_functions", ()) if parent is not None} - seen
        seen |= parents
        stack += parents
    return [getattr(node, "variable", None) for node in seen if node is None or hasattr(node, "variable")]
