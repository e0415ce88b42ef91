"""A step of RL.

tasks → rollout → episodes → filter → advantages → pack → score → loss → step → sync weights
                     └→ pack → score → MI matrix → collapse metrics
"""

import logging
from functools import partial
from statistics import fmean

from fastragen.collapse.diagnosis import STUCK, Finding, Watch, as_overrides
from fastragen.collapse.health import ENTROPY, TEMPERATURE_CHANGES
from fastragen.collapse.meter import Meter, Sample
from fastragen.config.schema import Config
from fastragen.episode import Episode, by_group
from fastragen.rollout.idleness import explain_idleness
from fastragen.rollout.lookahead import LookaheadSource
from fastragen.rollout.replies import replies_to_draft_from
from fastragen.rollout.screening.source import ScreenedSource
from fastragen.rollout.source import PlainSource, Played, ResamplingSource
from fastragen.rollout.summary import checked_batch, explain_no_actions, summarize
from fastragen.run.progress import Metrics, Progress
from fastragen.run.stopping import EarlyStopping, Ending
from fastragen.steps.step import Resources, Step
from fastragen.update.agreement import EnginesDisagree
from fastragen.update.learner import gradient_norms
from fastragen.update.selection import FilterHint, check_that_the_reward_is_given, select
from fastragen.update.variance_shares import explain_idle_success, variance_shares

logger = logging.getLogger(__name__)


class Reinforce(Step):
    def begin(self, resources: Resources, progress: Progress) -> None:
        super().begin(resources, progress)
        self.config = config = resources.config
        plan = self.plan
        rows = progress.history if progress.unlogged is None else [*progress.history, progress.unlogged]
        self.source = _source_for(config)(resources.collector, config)
        self.source.continue_from(progress.screening)
        cross_score = resources.parts.policy.cross_score
        self.meter = Meter(cross_score, config.collapse.samples, config.convention, plan.context, plan.kernels)
        self.meter.load_state_dict(progress.averages)
        self.watch = Watch(config.collapse.window, progress.history)
        self.alarm = self.watch.alarm
        if progress.unlogged is not None:
            self.alarm.add(progress.unlogged)
        progress.is_sound = self.watch.health.is_sound
        progress.steps_in_doubt = 1 + config.rollout.staleness
        self._warned_of: set[str] = set()
        remedied_after, rescaled_after, _ = resources.record.revisions
        # The policy is not trained in the critic's warm-up, and variances under other weights are no baseline.
        after_step = max([config.critic.warmup, *rescaled_after])
        self.early_stopping = EarlyStopping(config.convention, rows, after_step, remedied_after)
        self.filter_hint = FilterHint(config.filter, progress.history)
        self._had_actions = True  # whether any reply of the last step gave an action

    def take(self, number: int, row: Metrics) -> list[Episode]:
        resources = self.resources
        with resources.phase("rollout", row), resources.loaded_engine:
            played = self._play(number, row)
            samples = self._draw_for_collapse(played, number)
        self._measure(played, samples, number, row)
        try:
            with resources.phase("update", row):
                self._update(played, number, row)
        except EnginesDisagree:
            resources.record.save_rollouts(number, "train", played.episodes)  # with each one's gap
            raise
        finally:
            row |= summarize(played.episodes, "train", played.fair_sample)
        return played.episodes

    def finish(self, row: Metrics, episodes: list[Episode]) -> None:
        self.source.learn_from(episodes)
        if self.config.rollout.drafts:
            self.resources.record.progress.replies = replies_to_draft_from(episodes)
        self.early_stopping.add(row)
        if notice := explain_idleness(row, self.resources.rollout_costs, self.config):
            self.resources.collector.driver.notices.once_in_a_run(*notice)

    def note_validation(self, row: Metrics) -> None:
        self.early_stopping.add(row)

    @property
    def averages(self) -> dict[str, float]:
        return self.meter.state_dict()

    def judge(self, row: Metrics) -> Metrics:
        changes = sum(after < row["step"] for after in self.resources.record.revisions.retempered_after)
        marks = {TEMPERATURE_CHANGES: changes} if changes else {}
        self.watch.health.add(row | marks)
        return marks | {"alarm/warning": int(self.harm() is not None)} if row["step"] else {}

    def harm(self) -> Finding | None:
        return self.watch.harm(self.config)

    def notices(self, row: Metrics) -> list[str]:
        notices = [self.filter_hint.add(row)]
        if advice := explain_idle_success(list(self.watch.health.rows), self.plan.tasks, self.config):
            self.resources.collector.driver.notices.once_in_a_run(advice, "idle success")
        risk = None if self.config.collapse.alarm == "none" or self.harm() else self.watch.risk(self.config)
        if risk is not None and self._warned_of.isdisjoint({risk.kind, "harm"}):
            self._warned_of.add(risk.kind)
            notices.append(f"At step {row['step']} the run is {risk}")
        if (finding := self.watch.finding(self.config)) is None:
            return list(filter(None, notices))
        is_announced = self.config.collapse.alarm != "none" and not (
            finding.changes and self.config.collapse.alarm == "recover"
        )
        # Naming the way back waits for any checkpoint that is being written, so first see if there is a warning.
        if is_announced and row.get("alarm/collapsed") and self.alarm.warnings():
            notices += self.alarm.warnings(self._with_way_back(finding))
        if is_announced and finding.changes and not self.alarm.lost() and "harm" not in self._warned_of:
            self._warned_of.add("harm")
            notices.append(
                f"Warning at step {row['step']}: {finding.kind}. {finding.evidence} {self._with_way_back(finding)}"
            )
        standstill = None if finding.changes and is_announced else self.watch.standstill(self.config)
        if standstill and standstill.kind not in self._warned_of:
            self._warned_of.add(standstill.kind)
            notices.append(f"At step {row['step']} the run is {standstill}")
        return list(filter(None, notices))

    def summing_up(self) -> str:
        if (harm := self.harm()) is not None:  # a standstill is then its result, and has other remedies
            return f"Done, but with {harm.kind}"
        if (standstill := self.watch.standstill(self.config)) is not None:
            state = "but stuck" if standstill.kind == STUCK else "and solved"
            return f"Done, {state}. {standstill.evidence} {standstill.cause}".removesuffix(".")
        return "Done"

    def _with_way_back(self, finding: Finding) -> str:
        if not finding.changes:
            return finding.advice
        step = self.resources.record.last_sound_step() or 0
        return f"{finding.cause} To repair it, add --resume --from-step {step} {as_overrides(finding.changes)}"

    def reason_to_stop(self) -> Ending | None:
        remedied_after = self.resources.record.revisions.remedied_after
        if self.config.collapse.alarm == "stop" and (reason := self.alarm.reason_to_stop(remedied_after)):
            return Ending(reason, override="collapse.alarm=warn")
        if self.config.train.early_stop and (reason := self.early_stopping.reason_to_stop()):
            return Ending(reason, override="train.early_stop=false")
        return None

    def _play(self, number: int, row: Metrics) -> Played:
        """Play a batch, and stop the run if it cannot be trained on."""
        resources = self.resources
        progress = resources.record.progress
        resources.prepare_to_play(number - 1)
        played = self.source.play(number, progress.tasks_drawn)
        row |= played.metrics
        row["rollout/groups_played"] = len(by_group(played.episodes))
        row["tokens/rollout_sampled"] = sum(len(episode.sampled) for episode in played.episodes)
        usable = resources.world.together(partial(checked_batch, played.episodes, progress.history))
        if logprobs := [value for episode in _measured(played) for value in episode.logprobs]:
            row[ENTROPY] = 0.0 - fmean(logprobs)
        explanation = explain_no_actions(usable, self.plan.formats)
        if explanation and self._had_actions:  # so only at the first of several such steps in a row
            logger.warning(explanation)
        self._had_actions = explanation is None
        return played

    def _draw_for_collapse(self, played: Played, number: int) -> dict[str, Sample] | None:
        """Return the turns to cross-score, if that is due. MI needs reasonings of the weights that score them."""
        if not _is_due(number, self.config.collapse.every):
            return None
        rng = self.config.rng("collapse", number)
        return self.meter.draw(_measured(played), rng, partial(self.source.renewed, played=played))

    def _measure(self, played: Played, samples: dict[str, Sample] | None, number: int, row: Metrics) -> None:
        """Run the diagnostics that are due, before the filter and the update."""
        resources = self.resources
        config = self.config
        if samples is not None:
            with resources.phase("collapse", row):
                metrics, matrices = self.meter.measure(_measured(played), samples)
                row |= metrics
                self.alarm.add(row)
                row |= self.alarm.metrics()
                resources.record.save_matrices(number, matrices)
        if _is_due(number, config.gradients.every) and (unbiased := _rewarded(played.unbiased)):
            with resources.phase("gradients", row):
                row |= gradient_norms(resources.learner, unbiased)

    def _update(self, played: Played, number: int, row: Metrics) -> None:
        learner = self.resources.learner
        watched = None if played.fair_sample is None else _usable(played.unbiased)
        candidates = _rewarded(played.candidates)
        if _usable(played.candidates) and not (candidates or self.config.is_pure_distillation):
            notice = "No episode of a batch had a reward, so only the teacher's term trained on it."
            self.resources.collector.driver.notices.once_in_a_run(notice, "no rewards")
        if number == 1:
            self.resources.world.together(partial(check_that_the_reward_is_given, candidates, self.config.filter))
        selection = select(candidates, self.config, number, self.plan.device, learner.mean_entropies, watched)
        row |= selection.metrics
        row |= variance_shares(selection.episodes, self.plan.tasks, self.config.rollout.invalid_penalty)
        usable = _usable(played.episodes)
        row |= learner.update(selection, number, usable, self.plan.max_logprob_gap, self.source.witnesses())


def _source_for(config: Config) -> type[PlainSource]:
    if config.filter.screen:
        return ScreenedSource
    if config.rollout.staleness:
        return LookaheadSource
    return ResamplingSource if config.algorithm.traits.resamples else PlainSource


def _usable(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.usable]


def _rewarded(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in _usable(episodes) if not episode.unrewarded]


def _measured(played: Played) -> list[Episode]:
    """Return the episodes on which a step's entropy and MI are measured."""
    return _usable(played.fair_sample or played.unbiased)


def _is_due(step: int, every: int) -> bool:
    return bool(every) and (step == 1 or step % every == 0)
