"""A mini-batch's whole loss, a token at a time, and the figures that are logged beside it.

A token's *values* are what the fused head gives: its log-prob and entropy, and then a divergence and a log-prob for
the teacher, and likewise for the reference if the KL term is exact.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastragen.algo.losses import importance_weights, kl_estimate, token_weights
from fastragen.config.schema import Config
from fastragen.distributed.world import World
from fastragen.model.scoring import Scorer
from fastragen.update.batch import Batch, lengths_of
from fastragen.update.dominance import dominance, with_squared_norms
from fastragen.update.policy_loss import PolicyLoss, Terms


class Objective:
    """Slots number the kept episodes' tokens, and then the unkept ones'. All ranks must build it."""

    def __init__(
        self, batch: Batch, config: Config, loss: PolicyLoss, policy: Scorer, scale: float, has_teacher: bool
    ) -> None:
        self._batch = batch
        self._config = config
        self._has_teacher = has_teacher
        self._kept = kept = len(batch.advantages)
        lengths = lengths_of(batch.episodes + batch.unkept, batch.advantages.device)
        self.weights = weights = token_weights(lengths, config.algorithm.averaging)
        self._scale = scale * batch.policy_scale
        self._policy_weights = torch.cat([weights[:kept], torch.zeros_like(weights[kept:])])
        # What is logged beside the loss is always a mean, so that it reads the same under every algorithm.
        self._mean_weights, self._policy_mean_weights = (own / own.sum() for own in (weights, self._policy_weights))
        self._token_loss = loss.for_batch(batch, weights[:kept], policy) if kept else None
        self._totals: dict[str, Tensor] = defaultdict(lambda: weights.new_zeros(()))
        self._squared_norms = weights.new_zeros(2)

    def weighted(self, term: str, factor: float, *arguments: Tensor) -> Tensor:
        """Return `factor` × each token's part of a term, given the tokens' values and then their slots."""
        *values, slots = arguments
        parts = []
        if self._kept:
            own = self._policy_terms(values, slots, *values[:2])[term]
            parts.append(own * self._policy_weights[slots] * (self._scale * factor))
        if self._has_teacher:
            parts.append(values[2] * self.weights[slots] * (self._config.teacher.coef * factor))
        return sum(parts[1:], parts[0])

    def record(self, values: Sequence[Tensor], slots: Tensor) -> None:
        """Add some tokens to the figures."""
        totals = self._totals
        if self._kept:
            weights = self._policy_weights[slots]
            terms, norms = with_squared_norms(partial(self._policy_terms, values, slots), values[0], values[1], weights)
            algorithm = self._config.algorithm
            if algorithm.kl_estimator == "exact":  # its gradient goes past the log-prob and the entropy
                logprobs, entropy, *_, kl, theirs = values
                slopes = algorithm.entropy_coef * (logprobs + entropy) + algorithm.kl_coef * (logprobs - theirs - kl)
                norms[1] = logprobs.exp() @ (weights * slopes).square()
            self._squared_norms += norms
            for name, own in terms.items():
                is_a_loss = name in ("loss", "policy_loss")
                totals[name] += own @ (weights * self._scale if is_a_loss else self._policy_mean_weights[slots])
        if self._has_teacher:
            totals["loss"] += values[2] @ self.weights[slots] * self._config.teacher.coef
            totals["teacher_divergence"] += values[2] @ self._mean_weights[slots]

    def report(self, world: World) -> dict[str, float]:
        """Return the figures of all ranks' tokens."""
        *sums, task, regularizers = world.sum(torch.stack([*self._totals.values(), *self._squared_norms])).tolist()
        has_dominance = self._kept and not self._config.is_supervised
        figures = {"dominance": dominance(task, regularizers)} if has_dominance else {}
        return {"policy_loss": 0.0} | dict(zip(self._totals, sums, strict=True)) | figures

    def _policy_terms(self, values: Sequence[Tensor], slots: Tensor, logprobs: Tensor, entropy: Tensor) -> Terms:
        """Return each token's loss apart from the teacher's term, and the terms that are logged beside it."""
        batch, algorithm = self._batch, self._config.algorithm
        if batch.unkept:  # their tokens have no weight here, so any kept token's columns will do
            slots = slots.clamp(max=self._kept - 1)
        assert self._token_loss is not None
        terms = self._token_loss(logprobs, entropy, slots) | {"entropy": entropy}
        terms["loss"] = terms["policy_loss"] - algorithm.entropy_coef * entropy
        if algorithm.kl_estimator == "exact":
            terms["kl"] = values[-2]
        elif batch.reference_logprobs is not None:
            terms["kl"] = kl_estimate(logprobs, batch.reference_logprobs[slots], algorithm.kl_estimator)
            if self._config.rollout.staleness and self._config.correction != "none":  # it is a mean under the policy
                old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs[slots]
                weights = importance_weights(old_logprobs, batch.engine_logprobs[slots], algorithm.importance_cap)
                terms["kl"] = terms["kl"] * weights
        if "kl" in terms and algorithm.kl_in == "loss":
            terms["loss"] = terms["loss"] + algorithm.kl_coef * terms["kl"]
        return terms
