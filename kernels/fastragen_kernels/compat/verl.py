"""Replacements for functions of verl 0.9.1."""

from typing import Any

from torch import Tensor

from fastragen_kernels import linear_logprobs
from fastragen_kernels.arguments import check_tensors
from fastragen_kernels.compat.dtypes import as_the_original
from fastragen_kernels.head.logits import summarize_logits

__all__ = ["entropy_from_logits", "linear_cross_entropy", "logprobs_from_logits"]

_NO_LABEL = -(2**63)  # verl's kernel ignores none, so −100 is an error like any other label out of range


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """As in `verl.utils.kernel.linear_cross_entropy`: flat log-probs (not their negatives) and flat entropy.

    `reduction` applies to the log-probs alone.
    """
    if dist_process_group is not None and dist_process_group.size() > 1:
        raise ValueError(
            "a dist_process_group of several ranks is not supported: the weight must hold the whole vocabulary"
        )
    if not isinstance(reduction, str) or reduction.lower() not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    logprobs, entropy = linear_logprobs(
        hidden.flatten(0, -2), weight, labels.flatten(), temperature=temperature, ignore_index=_NO_LABEL
    )
    return logprobs if reduction.lower() == "none" else getattr(logprobs, reduction.lower())(), entropy


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """As in `verl.utils.torch_functional`.

    A label of −100 gives 0, as in the original's flash-attn path. `inplace_backward` is a permission that is not taken
    up: callers rely on the cases in which the original happens to leave the logits alone.
    """
    check_tensors(labels=labels)
    return as_the_original(summarize_logits(logits, labels, labels.long() != -100)[0], logits)


def entropy_from_logits(logits: Tensor) -> Tensor:
    """As in `verl.utils.torch_functional`."""
    return as_the_original(summarize_logits(logits)[1], logits)
