"""The training loop. Every rank runs all of it, on the same episodes; the work inside each call is shared out.

tasks → rollout → episodes → filter → advantages → pack → score → loss → step → sync weights
                     └→ pack → score → MI matrix → collapse metrics

In a warm start, demonstrations take the place of everything before `pack`.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from fastragen.collapse.alarm import Alarm
from fastragen.collapse.meter import Meter
from fastragen.config import Config
from fastragen.config.objects import name_of
from fastragen.config.purposes import for_reinforcement
from fastragen.data.patches import images_in
from fastragen.distributed.signals import StopRequest
from fastragen.distributed.world import World
from fastragen.envs.common.rewards import TrainerState
from fastragen.episode import Episode, by_group
from fastragen.errors import Interrupted, RunError, first_line
from fastragen.rollout.agreement import EnginesDisagree, check_agreement, episodes_to_check
from fastragen.rollout.collector import Collector
from fastragen.rollout.demonstrations import Demonstrations
from fastragen.rollout.screening import completed, evened_out, representative
from fastragen.rollout.screening.memory import Memory
from fastragen.rollout.summary import check_that_agents_finish, explain_no_actions, summarize, usable_episodes
from fastragen.run.out_of_memory import explaining_out_of_memory
from fastragen.run.progress import Metrics, Progress, tasks_drawn_in
from fastragen.run.record import Record
from fastragen.run.stopping import EarlyStopping, Ending
from fastragen.startup.assembly import assemble, connect, gather_export, make_driver
from fastragen.startup.choices import describe_memory, describe_settings
from fastragen.startup.digests import data_digests
from fastragen.startup.length import describe_length, tasks_to_draw, with_steps
from fastragen.startup.preflight import check_device, fit_to_memory, preflight
from fastragen.startup.prompting import template_of_run
from fastragen.startup.trained import fingerprint_of_start, with_whole_model
from fastragen.startup.trial import trial_pass
from fastragen.update.gradients import gradient_norms
from fastragen.update.hints import FilterHint
from fastragen.update.learner import Learner
from fastragen.update.selection import select

logger = logging.getLogger(__name__)

Callback = Callable[[Metrics, list[Episode]], Any]  # it returns True to end the run


def train(config: Config, resume: bool = False) -> list[Metrics]:
    """Train by RL as the config says, and return the rows of metrics."""
    return run_to_the_end(for_reinforcement(config), resume)[0]


def run_to_the_end(config: Config, resume: bool, callback: Callback | None = None) -> tuple[list[Metrics], Ending]:
    """Train by RL, or on `sft.data` if the config has that. Return the rows of metrics, and why the run ended."""
    world = World.from_environment()
    try:
        trainer = Trainer(config, world, resume, callback)
        history = trainer.run()
    except BaseException as error:
        # Otherwise this could wait for a dead rank.
        if world.size == 1 or world.failed_together or isinstance(error, Interrupted):
            world.disconnect()
        raise
    world.disconnect()
    return history, trainer.ending


class Trainer:
    def __init__(self, config: Config, world: World, resume: bool = False, callback: Callback | None = None) -> None:
        self.world = world
        self.callback = callback
        self.stop = StopRequest()
        self.plan = plan = preflight(config, world)
        config = with_steps(config, plan)
        description = check_device(config, plan, world)
        connect(config, plan, world)
        self.record = Record(config, world, resume, data_digests(plan))
        self.estimate = fit_to_memory(config, plan, world)
        lines = describe_length(config, plan), describe_settings(self.estimate), describe_memory(self.estimate)
        self.record.display.say("\n".join([description, *lines]))
        with explaining_out_of_memory("loading"):
            self.config = config = with_whole_model(config, world)
            self._start = world.on_main(partial(fingerprint_of_start, config))
            self.parts = parts = assemble(config, plan, self.estimate, world)
            self.learner = Learner(parts.policy, parts.reference, parts.critic, config)
        self._try_out()
        self._loaded_engine = ExitStack()
        self.driver = make_driver(config, plan, parts)
        self.driver.on_progress = self.record.display.count_episodes
        self.collector = Collector(self.driver, plan.mixture, config, world, self.stop)
        self.meter = Meter(
            parts.policy.cross_score, config.collapse.samples, config.convention, plan.context, plan.kernels
        )
        self._had_actions = True  # in the last step
        self._episodes: list[Episode] | None = None  # those of the last step, unless an earlier process played it
        self._is_called_off = False
        self._catch_up(self.record.progress)

    def run(self) -> list[Metrics]:
        estimate = self.estimate
        host_memory = estimate.host_memory // self.world.local_size if estimate.machine.is_gpu else estimate.peak
        with self.stop.listening(), self.record.open(self.learner.state(), host_memory) as progress:
            self.world.on_main(partial(self._start.save, self.record.folder.path))
            self._catch_up(progress)
            self.learner.weights_have_changed()  # by any checkpoint
            with self._loaded_engine:
                while True:
                    if progress.unlogged is not None:
                        self._validate_and_log(progress.unlogged)
                    if ending := self._ending():
                        break
                    self.stop.check(self.world)
                    row = self.step(progress.step + 1) | self.record.take_wait()
                    if self.config.filter.screen:  # only now, so that a failed step leaves no trace in a checkpoint
                        self.memory.learn(self._episodes or [], self.config.rollout.prompts)
                    self.record.finish_step(row, self.meter.state_dict())
                    self.early_stopping.add(row)
            tokenizer = self.plan.formats.tokenizer
            tokenizer.chat_template = template_of_run(tokenizer, self.config)
            self.record.finish(ending, partial(gather_export, self.config, self.parts.policy, tokenizer), tokenizer)
        self.ending = ending
        return progress.history

    def step(self, step: int) -> Metrics:
        """Get a batch of episodes and train on it. Return its row of metrics."""
        started = time.perf_counter()
        row: Metrics = {"step": step}
        demonstrations = self.plan.demonstrations
        play_and_train = self._reinforce if demonstrations is None else partial(self._imitate, demonstrations)
        with self._noting_partial_updates(row):
            episodes = play_and_train(step, row)
            self.record.save_rollouts(step, "train", episodes)
            self._episodes = episodes
            return row | self._count_images(episodes) | {"time/step": time.perf_counter() - started}

    @contextmanager
    def _noting_partial_updates(self, row: Metrics) -> Iterator[None]:
        """If a step fails after it has changed weights, give the record its row as far as it got."""
        before = self.learner.updates_made()
        try:
            yield
        except BaseException:
            made = {key: count - before[key] for key, count in self.learner.updates_made().items()}
            if any(made.values()):
                self.record.note_unfinished(row | made, self.meter.state_dict())
            raise

    def _count_images(self, episodes: list[Episode]) -> Metrics:
        encoders = set(self.parts.encoders or ())
        if not encoders or not (shown := {image for e in episodes for _, image in images_in(e.tokens)}):
            return {}
        encoded = sum(self.world.gather(sum(encoder.take_count() for encoder in encoders)))
        return {"images/distinct": len(shown), "images/encoded": encoded}

    def _imitate(self, demonstrations: Demonstrations, step: int, row: Metrics) -> list[Episode]:
        """Train on a batch of demonstrations, add to `row`, and return them."""
        self._loaded_engine.close()  # a validation leaves it loaded
        episodes = self.world.together(partial(demonstrations.for_step, step))
        usable = self.world.together(partial(usable_episodes, episodes)) if episodes else []
        with self._phase("update", row):
            row |= self.learner.imitate(usable, step)
        for episode in usable:
            episode.kept = True
        row |= summarize(episodes, "train")
        return episodes

    def _reinforce(self, step: int, row: Metrics) -> list[Episode]:
        """Play a batch, measure it and train on it. Add to `row`, and return the episodes."""
        config = self.config
        with self._phase("rollout", row), self._loaded_engine:
            self._load_engine()
            self.driver.trainer_state = TrainerState(step - 1, config.train.steps)
            played = self._play(step, row)
            episodes = self.world.together(partial(usable_episodes, played))
            self.world.together(partial(check_that_agents_finish, played, self.record.progress.history))
        self._notice_missing_actions(episodes)
        # Diagnostics see the batch before the filter and any refill, under the weights that sampled it.
        sample = representative(played, config.rollout.prompts)
        unfiltered = [episode for episode in sample if episode.usable]
        weighted = evened_out(sample)
        if _is_due(step, config.collapse.every):
            with self._phase("collapse", row):
                measured = [episode for episode in weighted if episode.usable]
                metrics, matrices = self.meter.measure(measured, config.rng("collapse", step))
                row |= metrics
                self.alarm.add(row)
                row |= self.alarm.metrics()
                self.record.save_matrices(step, matrices)
        if _is_due(step, config.gradients.every) and unfiltered:
            with self._phase("gradients", row):
                row |= gradient_norms(self.learner, unfiltered)
        try:
            with self._phase("update", row):
                self._update(episodes, step, unfiltered if config.filter.screen else None, row)
        except EnginesDisagree:
            self.record.save_rollouts(step, "train", played)  # with each one's gap
            raise
        finally:
            row |= summarize(played, "train", weighted if config.filter.screen else None)
        return played

    def _play(self, step: int, row: Metrics) -> list[Episode]:
        rollout = self.config.rollout
        drawn = self.record.progress.tasks_drawn
        if self.config.filter.screen:
            played, metrics = self.collector.screened(step, drawn, self.memory)
            row |= metrics | {"screen/usual_tasks": rollout.prompts}
        else:
            played = self.collector.training(step, drawn)
        row["rollout/groups_played"] = len(by_group(played))
        row["tokens/rollout_sampled"] = sum(len(episode.sampled) for episode in played)
        return played

    def validate(self, step: int) -> Metrics:
        row = Metrics()
        with self._phase("validation", row):
            self._load_engine()
            self.driver.trainer_state = TrainerState(step, self.config.train.steps)
            played = self.collector.validation()
            self.world.together(partial(usable_episodes, played))  # raises if most have failed
        self.record.save_rollouts(step, "val", played)
        return summarize(played, "val") | row

    def _update(self, episodes: list[Episode], step: int, fair_sample: list[Episode] | None, row: Metrics) -> None:
        """Filter and train. Add to `row`, and note the outcome in each episode's record."""
        entropies = self.learner.mean_entropies
        selection = select(completed(episodes), self.config, step, self.plan.device, entropies, fair_sample)
        unchecked = episodes_to_check(episodes, selection.episodes)
        unchecked_gaps = self.learner.logprob_gaps(unchecked)
        row |= selection.metrics

        def check(selected_gaps: list[float]) -> None:
            gaps = list(zip(unchecked + selection.episodes, unchecked_gaps + selected_gaps, strict=True))
            for episode, gap in gaps:
                episode.logprob_gap = gap
            row["rollout/logprob_gap"] = self.world.together(
                partial(check_agreement, gaps, self.plan.max_logprob_gap, step)
            )
            for episode in selection.episodes:
                episode.kept = True

        row |= self.learner.update(selection, step, check)

    def _catch_up(self, progress: Progress) -> None:
        """Bring what follows the metrics to where the run goes on from."""
        config = self.config
        rows = progress.history if progress.unlogged is None else [*progress.history, progress.unlogged]
        self.meter.load_state_dict(progress.averages)
        self.alarm = Alarm(config.collapse.window, rows)
        remedied_after, rescaled_after = self.record.revisions
        # The policy is not trained in the critic's warm-up, and variances under other weights are no baseline.
        after_step = max([config.critic.warmup, *rescaled_after])
        self.early_stopping = EarlyStopping(config.convention, rows, after_step, remedied_after)
        self.memory = Memory(self.plan.tasks, progress.screening)
        self.filter_hint = FilterHint(config.filter, progress.history)

    def _notice_missing_actions(self, episodes: list[Episode]) -> None:
        """Say so if no reply held an action, at the first of any such steps in a row."""
        explanation = explain_no_actions(episodes, self.plan.formats)
        if explanation and self._had_actions:
            logger.warning(explanation)
        self._had_actions = explanation is None

    def _load_engine(self) -> None:
        """Sync the engine's weights, unless it has them. It keeps them until the end of the next training rollout.

        So a validation and the rollout after it, which have the same weights, share one sync, as do DAPO's rounds.
        """
        with self.driver.costs.timing("sync"):
            self._loaded_engine.enter_context(self.parts.engine.loaded())

    def _try_out(self) -> None:
        """Run trial passes, so that an update's failures show now and not after the first rollout."""
        settings = self.estimate.settings
        with explaining_out_of_memory("trial"):
            if settings.fuse_layers:  # a short pass leaves memory for compiling and checking them
                trial_pass(self.learner, 16, self.parts.context)
            if self.estimate.machine.is_gpu:
                # The peak is in a mini-batch's second pass, which runs beside the gradients of the first.
                tokens = min(2 * settings.token_budget, self.estimate.mini_batch_tokens)
                trial_pass(self.learner, tokens, self.parts.context)

    def _validate_and_log(self, row: Metrics) -> None:
        """Finish a step's row with a validation, if one is due. Then log it, with any advice or alarm that follows."""
        every = self.config.eval.every
        is_due = bool(every) and (row["step"] % every == 0 or self._ending() is not None)
        if is_due:
            row = self._with_validation(row)
        if self.callback is not None and self._episodes is not None:
            wishes = self.world.gather(
                self.world.together(partial(self._call_back, self.callback, row, self._episodes))
            )
            self._is_called_off = any(wishes)
        if every and not is_due and self._is_called_off:
            row = self._with_validation(row)
        self.record.log(row)
        if hint := self.filter_hint.add(row):
            logger.warning(hint)
        if self.config.collapse.alarm != "none" and row.get("alarm/collapsed"):
            for warning in self.alarm.warnings():
                logger.warning(warning)

    def _with_validation(self, row: Metrics) -> Metrics:
        validation = self.validate(row["step"])
        self.early_stopping.add({"step": row["step"]} | validation)
        return row | validation

    def _call_back(self, callback: Callback, row: Metrics, episodes: list[Episode]) -> bool:
        """Return whether the callback ends the run."""
        try:
            return self.world.is_main and bool(callback(dict(row), episodes))
        except Exception as error:
            raise RunError(f"The callback ({name_of(callback)}) raised {first_line(error)}") from error

    def _ending(self) -> Ending | None:
        """Return why the run ends after the last finished step, or None if it goes on."""
        config = self.config
        progress = self.record.progress
        drawn = progress.tasks_drawn + tasks_drawn_in(progress.unlogged or {})
        # An algorithm that resamples gets through its epochs in fewer steps.
        if progress.step >= config.train.steps or drawn >= tasks_to_draw(config, self.plan):
            return Ending("Done")
        if self._is_called_off:
            return Ending("Stopped by the callback")
        remedied_after = self.record.revisions.remedied_after
        if config.collapse.alarm == "stop" and (reason := self.alarm.reason_to_stop(remedied_after)):
            return Ending(reason, override="collapse.alarm=warn")
        if config.train.early_stop and (reason := self.early_stopping.reason_to_stop()):
            return Ending(reason, override="train.early_stop=false")
        return None

    @contextmanager
    def _phase(self, name: str, row: Metrics) -> Iterator[None]:
        """Show a phase on the console, explain it if memory runs out, and add its time and tokens to `row`."""
        is_playing = name in ("rollout", "validation")
        self.record.display.doing(name)
        started = time.perf_counter()
        with explaining_out_of_memory(self.plan.engine if is_playing else name):
            yield
        row[f"time/{name}"] = time.perf_counter() - started
        costs = self.driver.costs if is_playing else self.parts.policy.costs
        ranks = self.world.gather(costs.take())
        if name == "rollout":
            parts = "generation", "environment", "sync", "decoding_steps"
            row |= {f"time/{part}": max(own[part] for own in ranks) for part in parts}
        if name in ("rollout", "collapse", "update"):
            row |= {f"tokens/{name}_{kind}": sum(own[kind] for own in ranks) for kind in ("computed", "represented")}


def _is_due(step: int, every: int) -> bool:
    return bool(every) and (step == 1 or step % every == 0)
