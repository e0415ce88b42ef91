"""The training loop: take a step, validate, log and save, until the run ends. steps/ has what a step does.

Every rank runs all of it, on the same episodes. The work inside each call is shared out among them.
"""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from fastragen.config.objects import name_of
from fastragen.config.schema import Config
from fastragen.distributed.signals import StopRequest
from fastragen.distributed.world import World
from fastragen.episode import Episode
from fastragen.errors import Interrupted, RunError, first_line
from fastragen.recovery import describe, ending_of, plan_recovery
from fastragen.rollout.collector import Collector
from fastragen.rollout.summary import summarize_validation, usable_episodes
from fastragen.run.out_of_memory import explaining_out_of_memory
from fastragen.run.progress import Metrics, tasks_drawn_in
from fastragen.run.record import Record
from fastragen.run.rewinding import next_abandoned, read_recoveries, superseded, with_remedies
from fastragen.run.stopping import Ending
from fastragen.startup.assembly import assemble, connect, gather_export, make_driver, trial_pass
from fastragen.startup.choices import describe_memory, describe_settings
from fastragen.startup.length import describe_length, tasks_to_draw, with_steps
from fastragen.startup.preflight import check_device, fit_to_memory, preflight
from fastragen.startup.trained import fingerprint_of_start, template_of_run, with_whole_model
from fastragen.steps.choice import step_for
from fastragen.steps.step import Resources
from fastragen.update.learner import Learner

logger = logging.getLogger(__name__)

Callback = Callable[[Metrics, list[Episode]], Any]  # it returns True to end the run


def run_to_the_end(
    config: Config, resume: bool, callback: Callback | None = None, from_step: int | None = None
) -> tuple[list[Metrics], Ending]:
    """Train as the config says. Return the rows of metrics, and why the run ended."""
    world = World.from_environment()
    try:
        trainer = Trainer(config, world, resume, callback, from_step)
        history = trainer.run()
    except BaseException as error:
        # Otherwise this could wait for a dead rank.
        if world.size == 1 or world.failed_together or isinstance(error, Interrupted):
            world.disconnect()
        raise
    world.disconnect()
    if trainer.ending.is_failure:
        raise RunError(f"{trainer.ending.reason}. That step's model is in {trainer.record.folder.path / 'model'}")
    return history, trainer.ending


class Trainer:
    def __init__(
        self,
        config: Config,
        world: World,
        resume: bool = False,
        callback: Callback | None = None,
        from_step: int | None = None,
    ) -> None:
        if resume:
            recoveries = read_recoveries(Path(config.output_dir).expanduser())
            config = with_remedies(config, recoveries if from_step is None else superseded(recoveries, from_step))
        self.world = world
        self.callback = callback
        self.stop = StopRequest()
        self.plan = plan = preflight(config, world)
        self.stepper = stepper = step_for(config, plan)
        config = with_steps(config, stepper.pace)
        description = check_device(config, plan, world)
        connect(config, plan, world)
        self.record = Record(config, world, resume, stepper.data_digests(), from_step)
        self.estimate = fit_to_memory(config, plan, world)
        lines = describe_settings(self.estimate), describe_memory(self.estimate)
        self.record.display.say("\n".join([description, describe_length(config, plan, stepper.pace), *lines]))
        with explaining_out_of_memory("loading"):
            self.config = config = with_whole_model(config, world)
            self._start = world.on_main(partial(fingerprint_of_start, config, starts_again=from_step == 0))
            self.parts = parts = assemble(config, plan, self.estimate, world)
            self.learner = Learner(parts.policy, parts.reference, parts.critic, config, parts.teacher)
        self._try_out()
        self.driver = make_driver(config, plan, parts)
        self.driver.on_progress = self.record.display.count_episodes
        self.collector = Collector(self.driver, plan.mixture, config, world, self.stop)
        self.resources = Resources(config, plan, world, parts, self.learner, self.collector, self.record)
        self.episodes: list[Episode] | None = None  # those of the last step, unless an earlier process played it
        self._is_called_off = False
        stepper.begin(self.resources, self.record.progress)

    def run(self) -> list[Metrics]:
        estimate = self.estimate
        host_memory = estimate.host_memory // self.world.local_size if estimate.machine.is_gpu else estimate.peak
        with self.stop.listening(), self.record.open(self.learner.state(), host_memory):
            self.world.on_main(partial(self._start.save, self.record.folder.path))
            self.stepper.begin(self.resources, self.record.progress)
            self.learner.weights_have_changed()  # by any checkpoint
            with self.resources.loaded_engine, closing(self.driver):
                while True:
                    progress = self.record.progress
                    if progress.unlogged is not None:
                        self._validate_and_log(progress.unlogged)
                    if self._recovers():
                        continue
                    if ending := self._ending():
                        break
                    self.stop.check(self.world)
                    row = self.step(progress.step + 1) | self.record.take_wait()
                    self.stepper.finish(row, self.episodes or [])
                    self.record.finish_step(row, self.stepper.averages)
            tokenizer = self.plan.formats.tokenizer
            tokenizer.chat_template = template_of_run(tokenizer, self.config)
            self.record.finish(ending, partial(gather_export, self.config, self.parts.policy, tokenizer), tokenizer)
        self.ending = ending
        return progress.history

    def step(self, number: int) -> Metrics:
        """Take one step, save its episodes, and return its row of metrics."""
        started = time.perf_counter()
        row: Metrics = {"step": number}
        before = self.learner.updates_made()
        try:
            episodes = self.stepper.take(number, row)
            self.record.save_rollouts(number, "train", episodes)
        except BaseException:
            made = {key: count - before[key] for key, count in self.learner.updates_made().items()}
            if any(made.values()):  # the weights are no longer the last step's
                self.record.note_unfinished(row | made, self.stepper.averages)
            raise
        self.episodes = episodes
        return row | self.parts.metrics(episodes, self.world) | {"time/step": time.perf_counter() - started}

    def validate(self, step: int) -> Metrics:
        row = Metrics()
        with self.resources.phase("validation", row):
            self.resources.prepare_to_play(step)
            played = self.collector.validation()
            usable = self.world.together(partial(usable_episodes, played))  # raises if most have failed
            if self.parts.teacher is not None:
                self.resources.loaded_engine.close()
                row["val/teacher_divergence"] = self.learner.teacher_divergence(usable)
                self.parts.policy.costs.take()  # these tokens belong to no step
        self.record.save_rollouts(step, "val", played)
        return summarize_validation(played, self.config.eval.samples) | row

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
        if self.callback is not None and self.episodes is not None:
            wishes = self.world.gather(self.world.together(partial(self._call_back, self.callback, row, self.episodes)))
            self._is_called_off = any(wishes)
        if every and not is_due and self._is_called_off:
            row = self._with_validation(row)
        row = row | self.stepper.judge(row)
        self.record.log(row)
        for notice in self.stepper.notices(row):
            logger.warning(notice)

    def _recovers(self) -> bool:
        """With `collapse.alarm: recover`, go back from any harm that the run has come to. Return whether it has."""
        record, config = self.record, self.config
        if config.collapse.alarm != "recover" or self._is_called_off or ending_of(record.recoveries, config):
            return False
        if (finding := self.stepper.harm()) is None:
            return False
        step = record.progress.step
        if (back_to := record.last_sound_step()) is None:
            self.world.failed_together = True
            raise RunError(
                f"At step {step}: {finding} No checkpoint is from before that, so add --resume --from-step 0."
            )
        abandoned = self.world.on_main(partial(next_abandoned, record.folder.path))
        recovery = plan_recovery(finding, self.config, record.recoveries, step, back_to, abandoned)
        self.driver.close()
        self.resources.loaded_engine.close()
        record.recover(recovery, with_remedies(record.config, [recovery]), self.learner.state())
        self.config = self.resources.config = with_remedies(self.config, [recovery])
        self.learner.reconfigure(self.config)
        self.learner.weights_have_changed()
        self.episodes = None
        self.stepper.begin(self.resources, record.progress)
        logger.warning(describe(recovery, record.recoveries, self.config))
        return True

    def _with_validation(self, row: Metrics) -> Metrics:
        validation = self.validate(row["step"])
        self.stepper.note_validation({"step": row["step"]} | validation)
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
        if config.collapse.alarm == "recover" and (given_up := ending_of(self.record.recoveries, config)):
            return given_up
        # An algorithm that resamples gets through its epochs in fewer steps.
        if progress.step >= config.train.steps or drawn >= tasks_to_draw(config, self.stepper.pace):
            return Ending(self.stepper.summing_up())
        if self._is_called_off:
            return Ending("Stopped by the callback")
        return self.stepper.reason_to_stop()
