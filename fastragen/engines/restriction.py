"""Restrict a step's draws to fewer tokens, and keep the sets that the trainer has to score them under.

The logits outside a set become −inf before anything is drawn, so the set that is kept is the one that was drawn from.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastragen.engines.protocol import Sampling
from fastragen.episode import TokenSet
from fastragen.model.token_sets import masks_for, set_of
from fastragen_kernels.devices import upload
from fastragen_kernels.masks import ban_others, masks_of


class Restriction:
    def __init__(
        self, logits: Tensor, allowed: Sequence[TokenSet | None], samplings: Sequence[Sampling], has_kernel: bool
    ) -> None:
        """Change `logits`, which is fp32 and has a row for each draw. On a GPU nothing here waits for the device.

        A grammar's `allowed` tokens apply first. Top-k and top-p are applied only where their sets must be kept.
        """
        self._allowed = allowed
        self.is_truncated = np.array([sampling.keeps_sets for sampling in samplings])
        ban_others(logits, masks_for(allowed, logits.shape[1], logits.device))
        if self.is_truncated.any():
            uncut = [sampling if sampling.keeps_sets else Sampling() for sampling in samplings]
            self._masks = _truncate(logits, uncut, has_kernel).to("cpu", non_blocking=True)

    def set_for(self, draw: int) -> TokenSet | None:
        """Return the set of one draw. On a GPU, wait for the step first."""
        return set_of(self._masks.numpy()[draw]) if self.is_truncated[draw] else self._allowed[draw]


def _truncate(logits: Tensor, samplings: list[Sampling], has_kernel: bool) -> Tensor:
    if has_kernel:
        from fastragen_kernels.decoding.sampling import truncate

        settings = np.array([(own.temperature, own.top_p, own.top_k or 0) for own in samplings], np.float64)
        return truncate(logits, upload(settings.T.copy(), logits.device))
    for sampling in filter(lambda own: own.keeps_sets, dict.fromkeys(samplings)):
        rows = upload(np.flatnonzero([own == sampling for own in samplings]), logits.device)
        own = logits[rows]
        logits[rows] = own.masked_fill_(truncated(own / sampling.temperature, sampling).isneginf(), -torch.inf)
    return masks_of(~logits.isneginf())


def truncated(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return logits in which those that top-k and top-p cut off are −inf. The temperature is already applied."""
    if sampling.top_k is not None and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        nucleus = _nucleus if logits.is_cpu else _nucleus_by_sorting
        logits = logits.masked_fill(~nucleus(logits.softmax(1), sampling.top_p), -torch.inf)
    return logits


def _nucleus(probs: Tensor, top_p: float) -> Tensor:
    """The fewest likeliest tokens that hold `top_p`. Most rows find them among a few, and are never sorted whole."""
    keep = torch.zeros_like(probs, dtype=torch.bool)
    rows = torch.arange(len(probs), device=probs.device)
    count = 64
    while len(rows):
        best, tokens = probs[rows].topk(min(count, probs.shape[1]))
        mass = best.cumsum(1)
        keep[rows[:, None], tokens] = mass - best < top_p
        rows = rows[(mass[:, -1] < top_p) & (count < probs.shape[1])]
        count = count * 32
    return keep


def _nucleus_by_sorting(probs: Tensor, top_p: float) -> Tensor:
    """Keep the same tokens as `_nucleus`, without asking the device which rows are done."""
    ranked, tokens = probs.sort(descending=True)
    return torch.zeros_like(probs, dtype=torch.bool).scatter_(1, tokens, ranked.cumsum(1) - ranked < top_p)
