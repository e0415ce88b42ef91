"""GRPO. Every function of tokens takes flat tensors that hold sampled tokens only, so there is nothing to mask."""

import math

import torch
from torch import Tensor

# exp(20) is finite with room to spare, and far past any clip range.
_MAX_LOG_RATIO = 20.0


def grpo_advantages(returns: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """All [episodes], with each episode's group statistics. Exactly 0 where a group's returns are equal."""
    return ((returns - mean) / (variance.sqrt() + 1e-6)).where(variance > 0, 0)


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> tuple[Tensor, Tensor]:
    """The clipped surrogate of each token, and whether a clip took effect."""
    ratio = (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    bounded = torch.where(advantages < 0, ratio.clamp(1 - clip_low, dual_clip), ratio.clamp(max=1 + clip_high))
    return -advantages * bounded, (bounded != ratio) & (advantages != 0)


def importance_weights(trainer_logprobs: Tensor, engine_logprobs: Tensor, cap: float) -> Tensor:
    """Truncated weights that correct for the engine having sampled from a slightly different distribution."""
    return (trainer_logprobs - engine_logprobs).clamp(max=math.log(cap)).exp()


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    difference = difference.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return torch.expm1(-difference) + difference


def token_weights(lengths: Tensor, episodes: int) -> Tensor:
    """[tokens]: weights whose sum with per-token terms is the mean over `episodes` of each episode's mean.

    They are fixed for a whole mini-batch, so the gradient does not depend on how it is then cut.
    """
    return (1 / (lengths * episodes)).repeat_interleave(lengths)
