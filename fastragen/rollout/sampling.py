"""Draw tokens from logits."""

import torch
from torch import Tensor

from fastragen.errors import RunError
from fastragen.rollout.engine import Sampling


def sample(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """[B, V] logits and [B] draws from [0, 1) -> tokens and their log-probs.

    Inverting the CDF takes one random number for each token, so every request can have a generator of its own.
    """
    if not logits.amax(1).isfinite().all():
        raise RunError("The model's logits are not finite. If training has diverged, lower train.lr.")
    if sampling.temperature == 0:
        return logits.argmax(1), logits.new_zeros(len(logits))
    logits = logits / sampling.temperature
    if sampling.top_k is not None and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probs, order = logits.softmax(1).sort(descending=True, stable=True)
        beyond = probs.cumsum(1) - probs >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    logprobs = logits.log_softmax(1)
    cdf = logprobs.exp().cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
