"""The fused head's PyTorch back end: one tile of logits at a time."""

import torch
from torch import Tensor

from fastragen_kernels._head import FLOOR, LOG_UNDERFLOW, Head, merge_slices, spans, wide_dtype

# A CPU tile stays in cache between its element-wise passes; a GPU tile is large enough to hide the launches.
_CPU_TILE = (1024, 1024)
_GPU_TILE = (4096, 4096)


def backward_tile(hidden: Tensor) -> tuple[int, int]:
    return _GPU_TILE if hidden.is_cuda else _CPU_TILE


def summarize(hidden: Tensor, labels: Tensor, head: Head, with_entropy: bool) -> Tensor:
    tile_rows, tile_columns = backward_tile(hidden)
    slices = spans(len(head.weight), tile_columns)
    summaries = []
    for rows in spans(len(hidden), tile_rows):
        block = hidden[rows]
        partials = block.new_zeros(4, len(slices), len(block), dtype=wide_dtype(block.dtype))
        for index, columns in enumerate(slices):
            logits = _logits(block, head.columns(columns))
            position, present = _locate(labels[rows] - columns.start, logits.shape[1])
            partials[3, index] = logits.gather(1, position).where(present, 0)[:, 0]
            peak = logits.amax(1).clamp_(min=FLOOR)
            shifted = logits.sub_(peak[:, None])
            weights = shifted.exp() if with_entropy else shifted.exp_()
            partials[0, index] = peak
            partials[1, index] = weights.sum(1)
            if with_entropy:
                partials[2, index] = weights.mul_(shifted.clamp_(min=LOG_UNDERFLOW)).sum(1)
        summaries.append(merge_slices(partials))
    return torch.cat(summaries, 1)


def logit_grads(hidden: Tensor, labels: Tensor, head: Head, terms: Tensor) -> Tensor:
    logsumexp, a, b, c = terms[:, :, None]
    logits = _logits(hidden, head)
    slope = None if head.softcap is None else 1 - (logits * (head.temperature / head.softcap)).square_()
    logprobs = logits.sub_(logsumexp).clamp_(min=LOG_UNDERFLOW)
    probs = logprobs.exp()
    grads = logprobs.mul_(-c).sub_(b).mul_(probs)
    position, present = _locate(labels, grads.shape[1])
    grads.scatter_add_(1, position, a.where(present, 0))
    if slope is not None:
        grads *= slope
    return grads.to(hidden.dtype) if hidden.is_cuda else grads


def _logits(hidden: Tensor, head: Head) -> Tensor:
    wide = wide_dtype(hidden.dtype)
    if hidden.is_cuda and hidden.dtype != wide:
        logits = torch.mm(hidden, head.weight.T, out_dtype=wide)
    else:
        logits = hidden.to(wide) @ head.weight.to(wide).T
    if head.bias is not None:
        logits += head.bias
    if head.softcap is not None:
        return logits.div_(head.softcap).tanh_().mul_(head.softcap / head.temperature)
    return logits if head.temperature == 1 else logits.div_(head.temperature)


def _locate(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """For each row, a column that is safe to index, and whether the label really is in this tile."""
    position = labels.clamp(0, width - 1)
    return position[:, None], (position == labels)[:, None]
