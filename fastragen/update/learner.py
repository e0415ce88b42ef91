"""One update for every algorithm. They differ in their advantages, and in how tokens are averaged."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastragen.algo.advantages import assign_credit
from fastragen.algo.losses import kl_estimate, token_weights
from fastragen.config.schema import Config
from fastragen.episode import Episode
from fastragen.model.scoring import Frozen, HeadInputs, Scorer
from fastragen.update.agreement import Gap, check_agreement, episodes_to_check, gaps_of
from fastragen.update.batch import Batch, average, lengths_of, split_by_episode, targets_of
from fastragen.update.critic import Critic
from fastragen.update.objective import Objective
from fastragen.update.optimizer import Optimizer
from fastragen.update.own_functions import advantages_from, find_advantage, find_loss
from fastragen.update.policy_loss import PolicyLoss
from fastragen.update.selection import Selection, reward_variances

_NO_UPDATE: dict[str, float] = {"train/updates": 0, "train/loss": 0.0, "train/grad_norm": 0.0}


class PolicyPass(NamedTuple):
    report: dict[str, float]
    logprobs: Tensor  # of each sampled token, on the rank that computed it, and 0 on the others


class Learner:
    def __init__(
        self,
        policy: Scorer,
        reference: Frozen | None,
        critic: Scorer | None,
        config: Config,
        teacher: Frozen | None = None,
    ) -> None:
        self.policy = policy
        self.reference = reference
        self.teacher = teacher
        self.critic = None if critic is None else Critic(critic, config)
        self.optimizer = Optimizer(policy.decoder.model, config.train.lr, config.train, config.critic.warmup)
        self.config = config
        self.world = policy.world
        self.device = policy.decoder.device
        self._take_functions_of(config)
        self.optimizer.register_step_post_hook(lambda *_: self.weights_have_changed())

    def weights_have_changed(self) -> None:
        """Bring a trained vision encoder up to date. All ranks must call this."""
        if (encoder := self.policy.encoder) is not None and encoder.is_trained:
            encoder.follow(self.policy.decoder.model)

    def reconfigure(self, config: Config) -> None:
        """Go on with other coefficients, or another rate."""
        self.config = config
        self.optimizer.peak_lr = config.train.lr
        self._take_functions_of(config)

    def without_own_functions(self) -> "Learner":
        """Return a learner of the same models with the default advantage and loss, for episodes that are made up."""
        plain = copy(self)
        plain._take_functions_of(self.config.changed(algorithm={"advantage": None, "loss": None}))
        return plain

    def _take_functions_of(self, config: Config) -> None:
        self._advantage = find_advantage(config)
        self._loss = PolicyLoss(find_loss(config), config.algorithm, config.correction)

    def state(self) -> dict[str, Any]:
        """The live tensors that a checkpoint holds."""
        critic = {} if self.critic is None else {"critic": self.critic.optimizer.live_state()}
        return self.optimizer.live_state() | critic

    def updates_made(self) -> dict[str, int]:
        """Return how many optimizer steps this process has made, under the names of their metrics."""
        critic = {} if self.critic is None else {"critic/updates": self.critic.optimizer.updates}
        return {"train/updates": self.optimizer.updates} | critic

    def update(
        self, selection: Selection, step: int, played: list[Episode], max_gap: float, witnesses: Sequence[Episode] = ()
    ) -> dict[str, float]:
        """Make one optimizer step for each mini-batch, and return the metrics.

        The mini-batches hold the selected episodes, or with a teacher all that were `played`. Before any weight
        changes, each engine that has played these or the `witnesses` is checked against the trainer's log-probs.
        """
        whole = self.prepare(selection.episodes)
        whole.advantages *= torch.tensor(selection.weights, device=self.device).repeat_interleave(whole.lengths)
        most = self.config.train.mini_batch
        batches = kept = whole.split(most)
        if self.teacher is not None:
            batches = whole.split_among(played, most, self.config.algorithm.averaging)
        policy_step = step - self.config.critic.warmup
        trains = policy_step >= 1 and bool(batches)
        scored_anyway = selection.episodes + (batches[0].unkept if trains else [])
        gaps = self._gaps(episodes_to_check([*played, *witnesses], scored_anyway, step - 1), step)
        if not trains:
            metrics = _NO_UPDATE | self._accept(selection, gaps + self._gaps(selection.episodes, step), max_gap, step)
        else:
            report, selected_gaps = self._first_pass(batches, selection.loss_scale, step)
            metrics = self._accept(selection, gaps + selected_gaps, max_gap, step)
            metrics |= self._step_through(batches, report, policy_step, selection.loss_scale)
        return metrics if self.critic is None or not kept else self.critic.update(kept, step) | metrics

    def imitate(self, episodes: list[Episode], step: int) -> dict[str, float]:
        """Make one optimizer step towards the episodes' replies, and return the metrics."""
        if not episodes:
            return dict(_NO_UPDATE)
        batch = Batch.without_advantages(episodes, self.device)
        if self.config.is_pure_distillation:
            batch = replace(batch.take([]), unkept=episodes)
        return average([self.accumulate_gradients(batch).report | self.optimizer.apply_gradients(step)], "train")

    def _accept(self, selection: Selection, gaps: list[Gap], limit: float, step: int) -> dict[str, float]:
        """Record each episode's gap from its engine, and unless one is over the limit, mark the selection as kept."""
        for gap in gaps:
            gap.episode.logprob_gap = gap.mean
        may_be_few = bool(self.config.rollout.staleness)
        metrics = self.world.together(partial(check_agreement, gaps, limit, step, may_be_few))
        for episode in selection.episodes:
            episode.kept = True
        return metrics

    def _first_pass(self, batches: list[Batch], scale: float, step: int) -> tuple[dict[str, float], list[Gap]]:
        """Accumulate the first mini-batch's gradients. Return its report, and the scored episodes' gaps."""
        first, *later = batches
        for batch in later:  # the first is still on-policy, so its training pass yields these
            if batch.old_logprobs is None and batch.episodes:
                batch.old_logprobs = self.policy.logprobs(batch.targets)
        report, logprobs = self.accumulate_gradients(first, scale=scale)
        of_kept, of_unkept = self.world.sum(logprobs).tensor_split([len(first.advantages)])
        gaps = gaps_of(first.unkept, of_unkept, step - 1) if first.unkept else []
        for batch in filter(lambda batch: batch.episodes, batches):
            old_logprobs = of_kept if batch.old_logprobs is None else batch.old_logprobs
            gaps += gaps_of(batch.episodes, old_logprobs, step - 1)
        return report, gaps

    def _step_through(
        self, batches: list[Batch], report: dict[str, float], step: int, scale: float
    ) -> dict[str, float]:
        """Apply the gradients of the first mini-batch, whose `report` this is, and then train on the others."""
        reports = [report | self.optimizer.apply_gradients(step)]
        for batch in batches[1:]:
            reports.append(self.accumulate_gradients(batch, scale=scale).report | self.optimizer.apply_gradients(step))
        return average(reports, "train", [len(own.episodes) / len(own.episodes + own.unkept) for own in batches])

    def prepare(self, episodes: list[Episode], with_kl_penalty: bool = True) -> Batch:
        """Run the reference and the critic, and work out the advantages."""
        if not episodes:
            return Batch.without_advantages([], self.device)
        algorithm = self.config.algorithm
        targets = targets_of(episodes)
        reference_logprobs = old_logprobs = penalties = None
        # For the exact KL the reference runs later, in the policy's own sweep.
        if self.reference is not None and (algorithm.kl_estimator != "exact" or self._loss.takes_the_reference):
            reference_logprobs = self.reference.logprobs(targets)
            if algorithm.kl_in == "reward" and with_kl_penalty:
                old_logprobs = self.policy.logprobs(targets)
                penalties = algorithm.kl_coef * kl_estimate(old_logprobs, reference_logprobs, algorithm.kl_estimator)
        old_values = None if self.critic is None else self.critic.values(targets)
        advantages, returns = assign_credit(episodes, algorithm, penalties, old_values)
        if self._advantage is not None:
            advantages = self.world.together(partial(advantages_from, self._advantage, episodes, algorithm))
        return Batch(
            episodes,
            engine_logprobs=torch.tensor([value for e in episodes for value in e.logprobs], device=self.device),
            advantages=advantages.to(self.device, torch.float32),
            returns=returns.to(self.device, torch.float32),
            old_logprobs=old_logprobs,
            reference_logprobs=reference_logprobs,
            old_values=old_values,
        )

    def accumulate_gradients(self, batch: Batch, term: str = "loss", scale: float = 1.0) -> PolicyPass:
        """Run the forward and backward passes of a `term`, in micro-batches of `train.token_budget` tokens.

        `scale` multiplies the policy's terms, and not a teacher's.
        """
        teacher = self.teacher if term == "loss" else None
        is_exact = self.config.algorithm.kl_estimator == "exact" and bool(batch.episodes)
        beside = [model for model in (teacher, self.reference if is_exact else None) if model is not None]
        objective = Objective(batch, self.config, self._loss, self.policy, scale, has_teacher=teacher is not None)
        # FSDP averages gradients over the ranks, and their sum is wanted.
        token_loss = partial(objective.weighted, term, self.world.size)
        logprobs = torch.zeros_like(objective.weights)
        targets = batch.targets + targets_of(batch.unkept)
        for slots, (loss, *values) in self.policy.sweep(targets, lambda head: head.loss(token_loss), beside):
            loss.backward()
            logprobs[slots] = values[0]
            objective.record(values, slots)
        return PolicyPass(objective.report(self.world), logprobs)

    def teacher_divergence(self, episodes: list[Episode]) -> float:
        """Return the mean over the episodes' sampled tokens, weighted as in the loss."""

        def divergence(head: HeadInputs) -> Tensor:
            return head.loss(lambda logprobs, *_: logprobs)[3]

        assert self.teacher is not None
        weights = token_weights(lengths_of(episodes, self.device), self.config.algorithm.averaging)
        values = self.policy.collect(targets_of(episodes), divergence, beside=[self.teacher])
        return (values @ weights / weights.sum()).item()

    def _gaps(self, episodes: list[Episode], step: int) -> list[Gap]:
        """Score episodes without training on them, and compare with their engines' log-probs."""
        return gaps_of(episodes, self.policy.logprobs(targets_of(episodes)), step - 1) if episodes else []

    def mean_entropies(self, episodes: list[Episode]) -> list[float]:
        entropy = self.policy.entropy(targets_of(episodes))
        return [part.mean().item() for part in split_by_episode(entropy.cpu(), episodes)]


def gradient_norms(learner: Learner, episodes: list[Episode]) -> dict[str, float]:
    """Return each loss term's gradient norm, for buckets of groups from low reward variance to high.

    Neither the weights nor the optimizer change. Under k2 or k3, the KL's gradient is 0 until the policy has moved.
    """
    whole = learner.prepare(episodes, with_kl_penalty=False)
    variances = reward_variances(episodes, learner.device, learner.config.train.kernels)
    ranked = sorted(variances, key=lambda group: variances[group])
    terms = {"task": "policy_loss", "entropy": "entropy"}
    if learner.reference is not None:
        terms["kl"] = "kl"
    metrics = {}
    for number, groups in enumerate(_buckets(ranked, learner.config.gradients.buckets), 1):
        batch = whole.take([index for index, episode in enumerate(episodes) if episode.group in groups])
        metrics[f"gradients/{number}/reward_variance"] = fmean(variances[group] for group in groups)
        for name, term in terms.items():
            learner.accumulate_gradients(batch, term)
            metrics[f"gradients/{number}/{name}"] = learner.optimizer.discard_gradients()
    return metrics


def _buckets(ranked: list[int], count: int) -> list[list[int]]:
    """Cut into buckets of one size, as a mean over more groups has a smaller norm. Spare groups fall between them."""
    size = len(ranked) // count
    if size == 0:  # failed episodes have left too few groups
        return []
    starts = [bucket * (len(ranked) - size) // max(count - 1, 1) for bucket in range(count)]
    return [ranked[start : start + size] for start in starts]
