"""The mathematics of a softmax taken in slices, and of its gradient, common to all kernels and both back ends."""

import math

import torch
from torch import Tensor

# The least that a logit can lie below the maximum, so that 0 × −inf makes no NaN.
FLOOR = -1e20


def merge_slices(partials: Tensor, temperature: float) -> Tensor:
    """Merge [4, slices, N] statistics into a summary, [4, N]: log-prob, entropy, log Σ exp(s) and m.

    With z the logits before temperature, m their maximum in a slice and s = (z − m) / temperature, the statistics are
    m, Σ exp(s), Σ exp(s) × s, and the label's z if it lies in that slice. The summary keeps the two parts of the
    logsumexp apart, as a large m would swamp the other. It treats m as a constant, which has no gradient.
    """
    peaks, sums, moments, label_logits = partials
    peak = peaks.amax(0)
    label_logit = label_logits.sum(0)
    shifts = ((peaks - peak) / temperature).clamp_(min=FLOOR)
    rescale = shifts.exp()
    total = (rescale * sums).sum(0)
    moment = (rescale * (moments + shifts * sums)).sum(0)
    log_total = total.log()
    logprob = (label_logit - peak) / temperature - log_total
    return torch.stack([logprob, log_total - moment / total, log_total, peak])


def row_terms(summary: Tensor, d_summary: Tensor, temperature: float) -> Tensor:
    """[5, N]: m, log Σ exp(s), a, b and c, such that the gradient at z is a × onehot − p × (b + c × log p).

    For each teacher in the summary there is one more: the factor of its divergence's gradient.
    """
    _, entropy, log_total, peak = summary[:4]
    d_logprob, d_entropy, d_log_total = d_summary[:3] / temperature
    b = d_logprob + d_entropy * entropy - d_log_total
    return torch.stack([peak, log_total, d_logprob, b, d_entropy, *(d_summary[4::2] / temperature)])


def tile_logprobs(logits: Tensor, terms: Tensor, temperature: float) -> Tensor:
    """In place, from logits before temperature."""
    logits -= terms[0, :, None]
    return (logits if temperature == 1 else logits.div_(temperature)).sub_(terms[1, :, None])


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def tile_statistics(
    logits: Tensor, labels: Tensor, temperature: float, out: Tensor, with_entropy: bool, is_masked: bool = False
) -> None:
    """Fill `out` [4, rows] for one slice. `logits` is left holding s; see `merge_slices`."""
    position, present = _locate(labels, logits.shape[1])
    out[3] = logits.gather(1, position).where(present, 0)[:, 0]
    out[0] = peak = logits.amax(1).clamp_(min=torch.finfo(logits.dtype).min)
    shifted = logits.sub_(peak[:, None])
    if temperature != 1:
        shifted /= temperature
    weights = _exp(shifted, is_masked)
    out[1] = weights.sum(1)
    # 0 × −inf is the only NaN that is dropped here, since any other also shows in the plain sum.
    out[2] = weights.mul_(shifted).nansum(1) if with_entropy else 0


def tile_gradients(logprobs: Tensor, labels: Tensor, terms: Tensor, is_masked: bool = False) -> Tensor:
    """Turn a tile of log-probs, in place, into the gradient at its logits."""
    a, b, c = terms[2:, :, None]
    probs = _exp(logprobs.clamp_(min=FLOOR), is_masked)
    gradients = torch.addcmul(-b, logprobs, -c, out=logprobs).mul_(probs)
    position, present = _locate(labels, gradients.shape[1])
    return gradients.scatter_add_(1, position, a.where(present, 0))


def _exp(values: Tensor, is_masked: bool) -> Tensor:
    """On x86, `exp` is ten times as slow where it underflows, as it does for every banned token. `exp2` is not."""
    return (values * math.log2(math.e)).exp2_() if is_masked else values.exp()


def _locate(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """For each row, a column that is safe to index, and whether the label really is in this tile."""
    position = labels.clamp(0, width - 1)
    return position[:, None], (position == labels)[:, None]
