"""Replacements for functions of `trl.trainer.utils`, as of TRL 1.20."""

from torch import Tensor

from fastragen_kernels.arguments import check_integers, check_ranges, check_tensors
from fastragen_kernels.compat.dtypes import as_the_original
from fastragen_kernels.head.logits import summarize_logits

__all__ = ["entropy_from_logits", "selective_log_softmax"]


def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """Log-probs at `index`, which is [...], or [..., K] for several in each row. Rows that `row_mask` hides get 0."""
    check_tensors(logits=logits, index=index, **({} if row_mask is None else {"row_mask": row_mask}))
    wanted = None if row_mask is None else (row_mask != 0).expand(index.shape)
    if index.ndim < logits.ndim:
        return as_the_original(summarize_logits(logits, index, wanted, temperature)[0], logits)

    check_integers("index", index)
    if index.shape[:-1] != logits.shape[:-1]:
        raise ValueError(f"index has shape {tuple(index.shape)}, which does not go with logits {tuple(logits.shape)}")
    check_ranges(wanted, index=(index, logits.shape[-1]))
    log_total, peak = summarize_logits(logits, temperature=temperature)[2:, ..., None]
    picked = logits.gather(-1, (index if wanted is None else index.where(wanted, 0)).long())
    logprobs = (picked - peak.detach()) / temperature - log_total
    return (logprobs if wanted is None else logprobs.where(wanted, 0)).to(logits.dtype)


def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    """`chunk_size` only bounds the original's memory; this has a bound of its own."""
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be 1 or more, not {chunk_size}")
    return as_the_original(summarize_logits(logits)[1], logits)
