"""The update: from kept episodes and their advantages to optimizer steps."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fastragen.algo.objective import importance_weights, kl_estimate, policy_loss, token_weights
from fastragen.config import AlgorithmConfig, TrainConfig
from fastragen.episode import Episode
from fastragen.model.forest import Target
from fastragen.model.scoring import Scorer
from fastragen_kernels import linear_loss

logger = logging.getLogger(__name__)


@dataclass
class MiniBatch:
    """Each tensor has one entry for each sampled token."""

    targets: list[Target]
    advantages: Tensor
    weights: Tensor
    engine_logprobs: Tensor
    old_logprobs: Tensor | None  # None if no update comes first, so that the training pass yields them
    reference_logprobs: Tensor | None


class Learner:
    def __init__(
        self, policy: Scorer, reference: Scorer | None, algorithm: AlgorithmConfig, train: TrainConfig
    ) -> None:
        self.policy, self.reference, self.algorithm, self.train = policy, reference, algorithm, train
        self.world = policy.world
        self.parameters = dict(policy.decoder.model.named_parameters())
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), lr=train.lr, betas=train.betas, weight_decay=train.weight_decay, fused=True
        )
        # Made now, not at the first update, so that a checkpoint can be saved from it or loaded into it at any time.
        for parameter in self.parameters.values():
            moments = {name: torch.zeros_like(parameter.detach()) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def state(self) -> dict[str, Any]:
        """The live tensors that a checkpoint holds."""
        return {
            "model": {name: parameter.detach() for name, parameter in self.parameters.items()},
            "optimizer": {name: dict(self.optimizer.state[parameter]) for name, parameter in self.parameters.items()},
        }

    def measure_gaps(self, episodes: list[Episode]) -> None:
        """For episodes that no update will score."""
        if episodes:
            _record_gaps(episodes, self.policy.logprobs([Target(e.tokens, e.sampled) for e in episodes]))

    def update(self, episodes: list[Episode], advantages: list[float]) -> dict[str, float]:
        """One optimizer step for each mini-batch. Episodes keep their order, so that groups still share prefixes."""
        if not episodes:
            return {"train/updates": 0, "train/loss": 0.0, "train/grad_norm": 0.0}
        count = math.ceil(len(episodes) / self.train.mini_batch)
        parts = [slice(len(episodes) * i // count, len(episodes) * (i + 1) // count) for i in range(count)]
        batches = [self.prepare(episodes[part], advantages[part], is_first=part.start == 0) for part in parts]
        reports = [self.accumulate_gradients(batch) | self._step() for batch in batches]

        metrics = {f"train/{name}": fmean(report[name] for report in reports) for name in reports[0]}
        _record_gaps(episodes, torch.cat([batch.old_logprobs for batch in batches if batch.old_logprobs is not None]))
        metrics["train/updates"] = sum(math.isfinite(report["grad_norm"]) for report in reports)
        return metrics

    def prepare(self, episodes: list[Episode], advantages: list[float], is_first: bool) -> MiniBatch:
        device = self.policy.decoder.device
        targets = [Target(episode.tokens, episode.sampled) for episode in episodes]
        lengths = torch.tensor([len(episode.sampled) for episode in episodes], device=device)
        return MiniBatch(
            targets,
            advantages=torch.tensor(advantages, device=device).repeat_interleave(lengths),
            weights=token_weights(lengths, len(episodes)),
            engine_logprobs=torch.tensor([value for e in episodes for value in e.logprobs], device=device),
            old_logprobs=None if is_first else self.policy.logprobs(targets),
            reference_logprobs=None if self.reference is None else self.reference.logprobs(targets),
        )

    def accumulate_gradients(self, batch: MiniBatch) -> dict[str, float]:
        """Forward and backward, in micro-batches of `train.token_budget` tokens."""

        def weighted_loss(logprobs: Tensor, entropy: Tensor, slots: Tensor) -> Tensor:
            # FSDP averages gradients over the ranks, and their sum is wanted.
            return self._token_terms(batch, logprobs, entropy, slots)["loss"] * self.world.size

        def head(slots: Tensor, **arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
            return linear_loss(loss_fn=weighted_loss, inputs=[slots], **arguments)

        totals: dict[str, Tensor] = defaultdict(lambda: batch.weights.new_zeros(()))
        seen = torch.zeros_like(batch.engine_logprobs)
        for slots, (loss, logprobs, entropy) in self.policy.sweep(batch.targets, head):
            loss.backward()
            seen[slots] = logprobs
            for name, term in self._token_terms(batch, logprobs, entropy, slots).items():
                totals[name] += term.sum()
        if batch.old_logprobs is None:
            batch.old_logprobs = self.world.sum(seen)
        return dict(zip(totals, self.world.sum(torch.stack(list(totals.values()))).tolist(), strict=True))

    def _token_terms(self, batch: MiniBatch, logprobs: Tensor, entropy: Tensor, slots: Tensor) -> dict[str, Tensor]:
        """Each token's share of the loss, and of the figures that are logged."""
        algorithm, engine = self.algorithm, batch.engine_logprobs[slots]
        old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs[slots]
        surrogate, clipped = policy_loss(
            logprobs, old, batch.advantages[slots], algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip
        )
        if algorithm.importance_cap is not None:
            surrogate = surrogate * importance_weights(old, engine, algorithm.importance_cap)
        terms = {"policy_loss": surrogate, "entropy": entropy, "clip_fraction": clipped}
        terms["loss"] = surrogate - algorithm.entropy_coef * entropy
        if batch.reference_logprobs is not None:
            terms["kl"] = kl_estimate(logprobs, batch.reference_logprobs[slots], algorithm.kl_estimator)
            terms["loss"] = terms["loss"] + algorithm.kl_coef * terms["kl"]
        weights = batch.weights[slots]
        return {name: weights * term for name, term in terms.items()}

    def _step(self) -> dict[str, float]:
        total = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.train.max_grad_norm)
        norm = (total.full_tensor() if isinstance(total, DTensor) else total).item()
        if math.isfinite(norm):
            self.optimizer.step()
        else:
            logger.warning("A gradient was not finite, so that mini-batch made no update.")
        self.optimizer.zero_grad()
        return {"grad_norm": norm}


def _record_gaps(episodes: list[Episode], logprobs: Tensor) -> None:
    for episode, own in zip(episodes, logprobs.cpu().split([len(e.sampled) for e in episodes]), strict=True):
        episode.logprob_gap = (own - torch.tensor(episode.logprobs)).abs().mean().item()
