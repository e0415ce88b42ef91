"""A request while it runs, and how its tokens are drawn from logits."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fastragen.engines.protocol import Request, Sampling
from fastragen.model.forest import NOTHING, Indices

_BLOCK = 128


@dataclass(eq=False)
class Running:
    request: Request
    rng: random.Random
    tokens: list[int]
    lags: Indices  # how far images hold back each token's rotary position. The last holds for all later tokens.
    logprobs: list[float] = field(default_factory=list)
    path: Indices = field(default_factory=lambda: NOTHING)  # the slots of the tokens that are cached


class Advanced(NamedTuple):
    """The sequences that took part in a step, and what their next tokens are drawn from."""

    sequences: list[Running]
    hidden: Tensor  # the distinct last hidden states
    rows: list[int]  # each sequence's among those
    tokens_computed: int


def sample(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Sample a token from each row of logits, given a draw from [0, 1) for each. Return them and their log-probs.

    Inverting the CDF takes one random number for each token, so every request can have a generator of its own.
    On a GPU nothing here waits for the device, so broken logits are not an error: their log-prob is NaN.
    """
    if sampling.temperature == 0:
        peaks, tokens = logits.max(1)
        return tokens, peaks - peaks  # 0, or NaN
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if sampling.top_k is not None and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        nucleus = _nucleus if logits.is_cpu else _nucleus_by_sorting
        logits = logits.masked_fill(~nucleus(logits.softmax(1), sampling.top_p), -torch.inf)
    probs = logits.softmax(1)
    if spare := -probs.shape[1] % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, spare))
    # A block first, and then a token in it: a running sum over the whole vocabulary would cost more than the softmax.
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block, within = _invert(blocks.sum(2), uniforms[:, None])
    tokens = block * _BLOCK + _invert(blocks.take_along_dim(block[..., None], 1)[:, 0], within)[0]
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()


def _invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column that each draw falls in, and how far into it, which is again uniform."""
    cdf = masses.cumsum(1, dtype=torch.float64)
    point = uniforms * cdf[:, -1:]
    column = torch.searchsorted(cdf, point, right=True).clamp(max=cdf.shape[1] - 1)  # NaN sorts past the end
    return column, (1 - (cdf.gather(1, column) - point) / masses.gather(1, column)).clamp(0, 1 - 2**-53)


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
