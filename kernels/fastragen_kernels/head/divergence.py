"""The divergence of a student's distribution from a teacher's, for a block of rows whose logits are held.

With p the student's probabilities, q the teacher's and gap = log p − log q, the gradient at the student's logits is

    reverse  KL(p‖q)                          p × (gap − KL(p‖q))
    forward  KL(q‖p)                          p − q
    jsd      (KL(p‖m) + KL(q‖m)) / 2          p × (log p − log m − KL(p‖m)) / 2, where m = (p + q) / 2

So each head's logits are computed once, and the student's two gradients take two more matmuls.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastragen_kernels.devices import has_matrix_units, wide_dtype
from fastragen_kernels.head.linear import Head, KeptLogits, checked_inputs
from fastragen_kernels.head.softmax import FLOOR, spans, tile_gradients
from fastragen_kernels.masks import ban_others

KINDS = "reverse", "forward", "jsd"
MOST_TEACHERS = 2

HELD_LOGITS = {"cpu": 448 << 20, "gpu": 1280 << 20}  # the most bytes, of all models together
# The logits that one element-wise step takes. On a CPU they then stay in cache until the next.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**18, 2**24
_CAST_COLUMNS = 4096  # of a 16-bit weight, where it has to be copied to fp32


class Teacher(NamedTuple):
    """A frozen model's hidden states and head, as `linear_logprobs` takes them.

    If `weight` has fewer rows than the student's, both distributions are taken over that many tokens.
    """

    hidden: Tensor
    weight: Tensor
    kind: str = "reverse"
    bias: Tensor | None = None
    temperature: float = 1.0
    softcap: float | None = None

    @property
    def head(self) -> Head:
        return Head(self.weight, self.bias, self.temperature, self.softcap)


class Held(NamedTuple):
    """One model's logits for a block of rows, before its temperature. Comparing overwrites them."""

    logits: Tensor
    head: Head
    kind: str = ""  # of a teacher's divergence


# Given the rows' terms, writes the gradient at the student's logits into a matrix, which may be those logits.
WriteGradients = Callable[[Tensor, Tensor], None]


def checked_teacher(teacher: Teacher, labels: Tensor, vocab: int) -> Teacher:
    """Return a teacher whose hidden states are [N, H], and whose tensors are detached."""
    if not isinstance(teacher, Teacher):
        raise TypeError(f"each teacher must be a fastragen_kernels.Teacher, not {type(teacher).__name__}")
    if teacher.kind not in KINDS:
        raise ValueError(f"kind must be 'reverse', 'forward' or 'jsd', not {teacher.kind!r}")
    try:
        hidden, _, (weight, bias, temperature, softcap, _) = checked_inputs(teacher.hidden, labels, teacher.head)
    except (TypeError, ValueError) as error:
        raise type(error)(f"of the teacher, {error}") from None
    if len(weight) > vocab:
        raise ValueError(
            f"the teacher's weight has {len(weight)} rows, but the student's only {vocab}. Cut it to those"
        )
    return Teacher(
        hidden.detach(), weight.detach(), teacher.kind, None if bias is None else bias.detach(), temperature, softcap
    )


class Comparisons:
    """Summarizes blocks of rows. Behind `softmax.py`'s four values come each teacher's divergence and log-prob.

    Without `labels`, only the divergence is computed, from one teacher that has all the student's tokens. Where the
    student's tokens are restricted, so are the teachers'.
    """

    def __init__(
        self, hidden: Tensor, labels: Tensor | None, head: Head, teachers: Sequence[Teacher], triton: bool
    ) -> None:
        self._models = [(hidden, head, ""), *((own.hidden, own.head, own.kind) for own in teachers)]
        self._models = [(x, own._replace(allowed=head.allowed), kind) for x, own, kind in self._models]
        self._labels = labels
        self._triton = triton
        self._wide = wide_dtype(hidden.dtype)
        # cuBLAS wants the gradient in the inputs' dtype, and so apart from the logits.
        self._narrows = (triton or has_matrix_units(hidden.device)) and hidden.dtype != self._wide
        self._memory: list[Tensor] = []
        self.values = 4 + 2 * len(teachers)
        row_bytes = sum(len(own.weight) for _, own, _ in self._models) * self._wide.itemsize
        row_bytes += self._narrows * len(head.weight) * hidden.element_size()
        self.most_rows = max(1, HELD_LOGITS["gpu" if hidden.is_cuda else "cpu"] // row_bytes)

    def summarize(self, rows: slice) -> Tensor:
        return self.summarize_and_keep(rows)[0]

    def summarize_and_keep(self, rows: slice) -> tuple[Tensor, KeptLogits]:
        count = rows.stop - rows.start
        if not self._memory:  # the first block is the largest
            self._memory = [x.new_empty(count, len(head.weight), dtype=self._wide) for x, head, _ in self._models]
        student, *teachers = (
            Held(_logits(hidden[rows], head.rows(rows), memory[:count]), head, kind)
            for (hidden, head, kind), memory in zip(self._models, self._memory, strict=True)
        )
        compare: Any = compare_in_torch
        if self._triton:
            from fastragen_kernels.head.triton_backend.divergence import compare
        summary, write_gradients = compare(student, teachers, None if self._labels is None else self._labels[rows])

        def gradients(terms: Tensor) -> Iterator[tuple[slice, Tensor]]:
            logits, dtype = student.logits, student.head.weight.dtype
            write_gradients(terms, out := torch.empty_like(logits, dtype=dtype) if self._narrows else logits)
            for columns in spans(out.shape[1], out.shape[1] if out.dtype == dtype else _CAST_COLUMNS):
                yield columns, out[:, columns]

        return summary, gradients


def _logits(hidden: Tensor, head: Head, out: Tensor) -> Tensor:
    if hidden.dtype == out.dtype:
        torch.mm(hidden, head.weight.T, out=out)
    elif has_matrix_units(hidden.device) and out.dtype == torch.float32:
        torch.addmm(out, hidden, head.weight.T, out_dtype=out.dtype, beta=0, out=out)
    else:
        for columns in spans(len(head.weight), _CAST_COLUMNS):
            out[:, columns] = hidden.to(out.dtype) @ head.weight[columns].to(out.dtype).T
    if head.bias is not None:
        out += head.bias
    if head.softcap is not None:
        out.div_(head.softcap).tanh_().mul_(head.softcap)
    if head.allowed is not None:
        for rows in spans(len(out), max(1, (_GPU_ELEMENTS if out.is_cuda else _CPU_ELEMENTS) // out.shape[1])):
            ban_others(out[rows], head.allowed[rows])
    return out


def compare_in_torch(student: Held, teachers: list[Held], labels: Tensor | None) -> tuple[Tensor, WriteGradients]:
    """Each teacher's logits are replaced by the gradient of its divergence."""
    count, vocab = student.logits.shape
    elements = _GPU_ELEMENTS if student.logits.is_cuda else _CPU_ELEMENTS
    chunks = spans(count, max(torch.get_num_threads(), elements // vocab))  # a softmax gives each thread whole rows
    summary = student.logits.new_zeros(4 + 2 * len(teachers), count)
    can_ban = student.head.allowed is not None or any(own.head.bias is not None for own in (student, *teachers))
    for rows in chunks:
        logprobs = _logprobs(student, rows)
        if labels is not None:
            summary[0, rows] = logprobs.gather(1, labels[rows, None])[:, 0]
            summary[1, rows] = -torch.linalg.vecdot(logprobs.exp(), logprobs.clamp(min=FLOOR) if can_ban else logprobs)
        for teacher, results in zip(teachers, summary[4:].split(2), strict=True):
            theirs = _logprobs(teacher, rows)
            width = theirs.shape[1]
            if labels is not None:
                found = theirs.gather(1, labels[rows, None].clamp(max=width - 1))[:, 0]
                results[1, rows] = found.where(labels[rows] < width, -math.inf)
            ours = logprobs if width == vocab else logprobs[:, :width].log_softmax(1)
            results[0, rows] = _diverge(teacher.kind, ours, theirs, can_ban, slopes=teacher.logits[rows])

    def write_gradients(terms: Tensor, out: Tensor) -> None:
        for rows in chunks:
            logits, cap = student.logits[rows], student.head.softcap
            through_cap = None if cap is None else (1 - (logits / cap).square_()).clamp_(min=0)
            pulls = (
                (teacher.logits[rows].where(upstream != 0, 0) if can_ban else teacher.logits[rows], upstream)
                for teacher, upstream in zip(teachers, terms[5:, rows, None], strict=True)
            )
            if labels is None:
                total = torch.mul(*next(pulls), out=logits)
            else:
                total = tile_gradients(_logprobs(student, rows), labels[rows], terms[:5, rows])
            for slopes, upstream in pulls:
                total[:, : slopes.shape[1]].addcmul_(slopes, upstream)
            out[rows] = total if through_cap is None else total.mul_(through_cap)

    return summary, write_gradients


def _logprobs(model: Held, rows: slice) -> Tensor:
    logits, temperature = model.logits[rows], model.head.temperature
    if temperature != 1:  # the largest is taken off first, or dividing would round away the differences from it
        logits = (logits - logits.amax(1, keepdim=True)).div_(temperature)
    return logits.log_softmax(1)


def _diverge(kind: str, ours: Tensor, theirs: Tensor, can_ban: bool, slopes: Tensor) -> Tensor:
    """Return each row's divergence, and write its gradient into `slopes`. This overwrites `theirs`."""

    def weighted(probabilities: Tensor, values: Tensor) -> Tensor:
        """Multiply in place, with 0 × ∞ as 0."""
        return (values.masked_fill_(probabilities == 0, 0) if can_ban else values).mul_(probabilities)

    p = ours.exp()
    q = p if kind == "reverse" else theirs.exp()
    gap = torch.sub(ours, theirs, out=theirs)
    if kind == "forward":
        torch.sub(p, q, out=slopes)
        return -weighted(q, gap).sum(1)
    if kind == "reverse":
        parts = weighted(p, gap)
        divergence = mean = parts.sum(1)
    else:
        parts = weighted(p, _half_log_over_mixture(gap))
        mean = parts.sum(1)
        divergence = mean + weighted(q, _half_log_over_mixture(gap.neg_())).sum(1)
    torch.addcmul(parts, p, mean[:, None], value=-1, out=slopes)
    return divergence


def _half_log_over_mixture(gap: Tensor) -> Tensor:
    """(log p − log m) / 2, given log p − log q."""
    return torch.nn.functional.logsigmoid(gap).add_(math.log(2)).mul_(0.5)
