"""The policy's and the critic's losses, on flat tensors that hold sampled tokens only.

A loss takes one episode's sampled tokens, and asks for what it needs by the names of its parameters.
"""

import math

import torch
from torch import Tensor

from fastragen.config.schema import AlgorithmConfig, Correction

# exp(20) is finite with room to spare, and far past any clip range.
_MAX_LOG_RATIO = 20.0
_DEFAULT_CAP = 2.0
_TRUSTED_WEIGHTS = 0.5, 5.0
_TRUSTED_MOVE = 0.2  # in a token's probability

Losses = tuple[Tensor, dict[str, Tensor]]  # one for each token, and figures to log


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> tuple[Tensor, Tensor]:
    """The clipped surrogate of each token, and whether a clip took effect."""
    ratio = ratio_of(logprobs - old_logprobs)
    bounded = torch.where(advantages < 0, ratio.clamp(1 - clip_low, dual_clip), ratio.clamp(max=1 + clip_high))
    return -advantages * bounded, (bounded != ratio) & (advantages != 0)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def importance_weights(trainer_logprobs: Tensor, engine_logprobs: Tensor, cap: float | None) -> Tensor:
    """Truncated weights that correct for the tokens having been sampled from another distribution."""
    return (trainer_logprobs - engine_logprobs).clamp(max=math.log(cap or _DEFAULT_CAP)).exp()


def correction_weights(
    correction: Correction,
    logprobs: Tensor,
    old_logprobs: Tensor,
    engine_logprobs: Tensor,
    advantages: Tensor,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """Return each token's weight in the loss, and whether that was cut or zeroed. Neither carries a gradient.

    `masked` is known as IcePop, and `dppo` the binary total-variation mask of DPPO (Qi et al. 2026).
    """
    log_ratio = old_logprobs - engine_logprobs
    log_cap = math.log(cap or _DEFAULT_CAP) if cap or correction == "truncated" else _MAX_LOG_RATIO
    weights, is_cut = log_ratio.clamp(max=log_cap).exp(), log_ratio > log_cap
    if correction == "truncated":
        return weights, is_cut
    if correction == "masked":
        is_dropped = log_ratio.clamp(*map(math.log, _TRUSTED_WEIGHTS)) != log_ratio
    else:
        is_dropped = (logprobs.detach().exp() - engine_logprobs.exp()) * advantages.sign() > _TRUSTED_MOVE
    return weights.masked_fill(is_dropped, 0), is_dropped | is_cut


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    difference = difference.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return torch.expm1(-difference) + difference


def token_weights(lengths: Tensor, aggregation: str) -> Tensor:
    """Return each token's weight in the loss, from each episode's count of tokens.

    They are fixed for a whole mini-batch, so the gradient does not depend on how it is then cut.
    """
    divisors = {
        "token-mean": lengths.sum().expand_as(lengths),
        "seq-mean-token-mean": lengths * len(lengths),
        "seq-mean-token-sum": torch.full_like(lengths, len(lengths)),
    }
    return (1 / divisors[aggregation]).repeat_interleave(lengths)


def clipped_surrogate(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Losses:
    """PPO's loss, with the dual clip."""
    clips = config.clip_low, config.clip_high, config.dual_clip
    losses, is_clipped = policy_loss(logprobs, old_logprobs, advantages, *clips)
    return losses, {"clip_fraction": is_clipped}


def gspo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Losses:
    """Group Sequence Policy Optimization (Zheng et al. 2025), which clips the geometric mean of an episode's ratios.

    This is the paper's GSPO-token form, which allows an advantage for each turn, and is GSPO when they are all equal.
    """
    of_episode = (logprobs - old_logprobs).mean().detach()
    ratio = ratio_of(of_episode + (logprobs - logprobs.detach()))
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    is_clipped = clipped > plain
    return clipped.where(is_clipped, plain), {"clip_fraction": is_clipped}


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Losses:
    """Clipped importance sampling (MiniMax 2025), which clips a token's weight and so never drops its gradient."""
    ratio = ratio_of(logprobs - old_logprobs).detach()
    weights = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -weights * advantages * logprobs, {"clip_fraction": weights != ratio}


def likelihood(logprobs: Tensor) -> Tensor:
    """The loss of supervised training."""
    return -logprobs
