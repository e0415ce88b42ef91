"""Token log-probs straight from hidden states, and their sums in the cells of a matrix."""

from torch import Tensor

from fastragen_kernels.arguments import check_integers, check_tensors
from fastragen_kernels.devices import uses_triton
from fastragen_kernels.head import operators
from fastragen_kernels.head.linear import Head, Scored, checked_inputs


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    backend: str = "auto",
    allowed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-prob of each label and the entropy of each distribution, without holding the logits.

    `hidden` is [..., H], `weight` [V, H], `labels` [...] and `bias` [V]. The logits are `hidden @ weight.T + bias`,
    soft-capped to `softcap * tanh(logits / softcap)` if asked, then divided by `temperature`. Labels are not shifted.
    Both results have the labels' shape, are fp32 and differentiable, and are 0 where the label is `ignore_index`.

    `allowed` is int32 [..., ceil(V / 32)]. With it, each softmax is over the tokens whose bit is set: token t has bit
    t % 32 of word t // 32. The label must be one of them.
    """
    rows, flat_labels, head = checked_inputs(hidden, labels, Head(weight, bias, temperature, softcap, allowed))
    triton = uses_triton(backend, rows.device, rows.dtype)
    scored = Scored(flat_labels, weight.shape[0], ignore_index)
    summary = _summary(scored.take(rows), scored.take(flat_labels), scored.take_masks(head), True, triton)
    return scored.put(summary[0], labels.shape), scored.put(summary[1], labels.shape)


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
    if len(shape) != 2 or shape[0] < 0 or shape[1] < 0:
        raise ValueError(f"shape must be (rows, columns), not {shape}")
    rows, labels, head = checked_inputs(hidden, labels, Head(weight, bias, temperature, softcap))
    triton = uses_triton(backend, rows.device, rows.dtype)
    cells = cells.reshape(-1).long()
    size = shape[0] * shape[1]
    scored = Scored(labels, weight.shape[0], ignore_index, cells=(cells, size))
    logprobs = _summary(scored.take(rows), scored.take(labels), head, False, triton)[0].float()
    if scored.masking:
        logprobs = scored.take(logprobs)
    return operators.cell_sums(logprobs, scored.take(cells), size, triton).view(shape)


def _summary(hidden: Tensor, labels: Tensor, head: Head, with_entropy: bool, triton: bool) -> Tensor:
    weight, bias, temperature, softcap, allowed = head
    return operators.head(hidden, weight, bias, labels, allowed, temperature, softcap, with_entropy, triton)
