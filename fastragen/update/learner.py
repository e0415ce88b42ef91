"""One update for every algorithm. They differ in their advantages, and in how tokens are averaged."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastragen.algo.credit import assign_credit
from fastragen.algo.objective import importance_weights, kl_estimate, policy_loss, token_weights
from fastragen.algo.selection import Selection
from fastragen.config import Config
from fastragen.episode import Episode
from fastragen.model.forest import Target
from fastragen.model.scoring import Scorer
from fastragen.update.batch import Batch, average
from fastragen.update.critic import Critic
from fastragen.update.optimizer import Optimizer
from fastragen_kernels import linear_loss

Reference = Callable[[Sequence[Target]], Tensor]  # log-probs under the starting weights
_NO_UPDATE = {"train/updates": 0, "train/loss": 0.0, "train/grad_norm": 0.0}


class Learner:
    def __init__(self, policy: Scorer, reference: Reference | None, critic: Scorer | None, config: Config) -> None:
        self.policy, self.reference, self.config = policy, reference, config
        self.algorithm, self.world, self.device = config.algorithm, policy.world, policy.decoder.device
        self.optimizer = Optimizer(policy.decoder.model, config.train.lr, config.train)
        self.critic = None if critic is None else Critic(critic, config)

    def state(self) -> dict[str, Any]:
        """The live tensors that a checkpoint holds."""
        critic = {} if self.critic is None else {"critic": self.critic.optimizer.live_state()}
        return self.optimizer.live_state() | critic

    def update(self, selection: Selection, step: int) -> dict[str, float]:
        """One optimizer step for each mini-batch."""
        if not selection.episodes:
            return dict(_NO_UPDATE)
        whole = self.prepare(selection.episodes)
        whole.columns["advantages"] *= torch.tensor(selection.weights, device=self.device).repeat_interleave(
            whole.lengths
        )
        batches = whole.split(self.config.train.mini_batch)
        metrics = {} if self.critic is None else self.critic.update(batches, step)
        if (policy_step := step - self.config.critic.warmup) < 1:
            self.measure_gaps(selection.episodes)
            return metrics | _NO_UPDATE
        for batch in batches[1:]:  # the first is still on-policy, so its training pass yields these
            if "old_logprobs" not in batch.columns:
                batch.columns["old_logprobs"] = self.policy.logprobs(batch.targets)
        reports = []
        for batch in batches:
            report = self.accumulate_gradients(batch, scale=selection.loss_scale)
            reports.append(report | self.optimizer.apply_gradients(policy_step))
            _record_gaps(batch, batch.columns["old_logprobs"])
        return metrics | average(reports, "train")

    def prepare(self, episodes: list[Episode], with_kl_penalty: bool = True) -> Batch:
        """Run the reference and the critic, and work out the advantages."""
        batch, algorithm, penalties = Batch(episodes, self.device), self.algorithm, None
        columns = batch.columns
        columns["engine_logprobs"] = torch.tensor([value for e in episodes for value in e.logprobs], device=self.device)
        if self.reference is not None:
            columns["reference_logprobs"] = reference = self.reference(batch.targets)
            if algorithm.kl_in == "reward" and with_kl_penalty:
                columns["old_logprobs"] = old = self.policy.logprobs(batch.targets)
                penalties = algorithm.kl_coef * kl_estimate(old, reference, algorithm.kl_estimator)
        if self.critic is not None:
            columns["old_values"] = self.critic.values(batch)
        advantages, returns = assign_credit(episodes, algorithm, penalties, columns.get("old_values"))
        columns["advantages"], columns["returns"] = (x.to(self.device, torch.float32) for x in (advantages, returns))
        return batch

    def accumulate_gradients(self, batch: Batch, term: str = "loss", scale: float = 1.0) -> dict[str, float]:
        """Forward and backward on `scale` × `term`, in micro-batches of `train.token_budget` tokens."""
        weights = token_weights(batch.lengths, self.algorithm.averaging)

        def weighted_loss(logprobs: Tensor, entropy: Tensor, slots: Tensor) -> Tensor:
            # FSDP averages gradients over the ranks, and their sum is wanted.
            return self._token_terms(batch, logprobs, entropy, slots)[term] * weights[slots] * (scale * self.world.size)

        def head(slots: Tensor, **arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
            return linear_loss(loss_fn=weighted_loss, inputs=[slots], **arguments)

        # What is logged beside the loss is always a mean, so that it reads the same under every algorithm.
        totals: dict[str, Tensor] = defaultdict(lambda: weights.new_zeros(()))
        seen, shares = torch.zeros_like(weights), weights / weights.sum()
        for slots, (loss, logprobs, entropy) in self.policy.sweep(batch.targets, head):
            loss.backward()
            seen[slots] = logprobs
            for name, values in self._token_terms(batch, logprobs, entropy, slots).items():
                totals[name] += values @ (weights[slots] * scale if name.endswith("loss") else shares[slots])
        if "old_logprobs" not in batch.columns:
            batch.columns["old_logprobs"] = self.world.sum(seen)
        return dict(zip(totals, self.world.sum(torch.stack(list(totals.values()))).tolist(), strict=True))

    def measure_gaps(self, episodes: list[Episode]) -> None:
        """For episodes that no update will score."""
        if episodes:
            batch = Batch(episodes, self.device)
            _record_gaps(batch, self.policy.logprobs(batch.targets))

    def mean_entropies(self, episodes: list[Episode]) -> list[float]:
        batch = Batch(episodes, self.device)
        entropy = self.policy.entropy(batch.targets)
        return [part.mean().item() for part in batch.by_episode(entropy.cpu())]

    def _token_terms(self, batch: Batch, logprobs: Tensor, entropy: Tensor, slots: Tensor) -> dict[str, Tensor]:
        """Each token's loss, and its figures that are logged."""
        algorithm, own = self.algorithm, {name: column[slots] for name, column in batch.columns.items()}
        old = own.get("old_logprobs", logprobs.detach())
        surrogate, clipped = policy_loss(
            logprobs, old, own["advantages"], algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip
        )
        if algorithm.importance_cap is not None:
            surrogate = surrogate * importance_weights(old, own["engine_logprobs"], algorithm.importance_cap)
        terms = {"policy_loss": surrogate, "entropy": entropy, "clip_fraction": clipped.float()}
        terms["loss"] = surrogate - algorithm.entropy_coef * entropy
        if "reference_logprobs" in own:
            terms["kl"] = kl_estimate(logprobs, own["reference_logprobs"], algorithm.kl_estimator)
            if algorithm.kl_in == "loss":
                terms["loss"] = terms["loss"] + algorithm.kl_coef * terms["kl"]
        return terms


def _record_gaps(batch: Batch, logprobs: Tensor) -> None:
    for episode, own in zip(batch.episodes, batch.by_episode(logprobs.cpu()), strict=True):
        episode.logprob_gap = (own - torch.tensor(episode.logprobs)).abs().mean().item()
