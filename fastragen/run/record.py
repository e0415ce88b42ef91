"""Everything a run leaves behind, and how it picks up from there. Every rank makes every call."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastragen.config.schema import Config
from fastragen.distributed.world import World
from fastragen.episode import Episode
from fastragen.errors import Interrupted, RunError, UserError, first_line
from fastragen.run.checkpoints import Checkpoints
from fastragen.run.console import Display
from fastragen.run.folder import RunFolder
from fastragen.run.out_of_memory import explaining_out_of_memory
from fastragen.run.progress import Metrics, Progress
from fastragen.run.reading import step_of
from fastragen.run.resuming import Digests, Revisions
from fastragen.run.rewinding import Recovery, abandon_after, read_recoveries, superseded, write_recoveries
from fastragen.run.saver import Saver
from fastragen.run.sinks import Sinks
from fastragen.run.stopping import Ending

logger = logging.getLogger(__name__)

_SHARED_FOLDER_PATIENCE = 60  # seconds; NFS caches the absence of a file for up to this long


class Record:
    def __init__(
        self, config: Config, world: World, resume: bool, digests: Digests, from_step: int | None = None
    ) -> None:
        """With `resume`, the run goes on from the newest checkpoint, or else `from_step`."""
        self.config = config
        self.world = world
        self.resume = resume
        self.from_step = from_step
        self.folder = RunFolder(config, digests)
        self.checkpoints = Checkpoints(self.folder.path, world)
        self.display = Display(config.train.steps, quiet=not world.is_main)
        self.progress = Progress()
        self.revisions = Revisions()
        self.sinks = Sinks(config)
        self._saved_step = 0  # it may still be being written; step 0 is the model as it was loaded
        self._wait = Metrics()
        self._unfinished: tuple[Metrics, dict[str, float]] | None = None
        world.on_main(partial(self.folder.check, resume))
        self.recoveries = world.on_main(partial(read_recoveries, self.folder.path))
        if from_step:  # before anything slow is loaded
            world.on_main(partial(Checkpoints(self.folder.path, World()).of_step, from_step))

    @contextmanager
    def open(self, tensors: dict[str, Any], planned_memory: int = 0) -> Iterator[Progress]:
        """Claim the folder, and load any checkpoint into `tensors`. A run that stops saves one on the way out.

        `planned_memory` is the most host memory that this rank is expected to hold.
        """
        self._saver = Saver(self.folder.path, tensors, self.config.checkpoint, self.world, planned_memory)
        try:
            self.world.on_main(partial(self.folder.claim, self.resume))
            self._check_folder_is_shared()
            found_nothing = self.resume and not self._restore(tensors)
            self.recoveries = self.world.on_main(self._take_over_from_recoveries)
            self._begin()
            if found_nothing:
                logger.warning("%s has no checkpoint yet, so the run starts from the beginning.", self.folder.path)
            with self.display.live(), self._saver.watching_memory():
                try:
                    yield self.progress
                    self._saver.wait()
                except Interrupted:
                    self._save()
                    self.display.say(f"Stopped after step {self.progress.step}. Add --resume to continue.")
                    raise
                except (Exception, SystemExit):
                    self._save_after_failure()
                    raise
        finally:
            self._saver.abandon()  # only a second Ctrl-C gets here while a checkpoint is being written
            self.sinks.close()
            self.folder.release()

    def last_sound_step(self) -> int | None:
        """Return the latest step that has a checkpoint and shows no sign of collapse."""
        self._saver.wait()
        saved = set(map(step_of, self.world.on_main(self.checkpoints.existing)))
        return next((step for step in self.progress.sound_steps() if step in saved), None)

    def recover(self, recovery: Recovery, config: Config, tensors: dict[str, Any]) -> None:
        """Go back to the recovery's checkpoint, and record that the run goes on from there with this `config`."""
        path, saved = self.checkpoints.of_step(recovery.back_to)
        best_step = self.progress.best_step
        self._saved_step = self.progress.step  # so that a failure from here on cannot save half-loaded weights
        self._load(path, saved, tensors)
        self.world.on_main(partial(abandon_after, self.folder.path, recovery.back_to, [best_step]))
        self.recoveries.append(recovery)  # only now, or after a crash the harmed weights would pass for the healthy
        self.world.on_main(partial(write_recoveries, self.folder.path, self.recoveries))
        self.config = self.folder.config = config
        self.sinks.close()
        self._begin(announces_changes=False)

    def note_unfinished(self, row: Metrics, averages: dict[str, float]) -> None:
        """Note a step that has failed after it changed the weights, so that they are no longer the last step's."""
        self._unfinished = row, averages

    def finish_step(self, row: Metrics, averages: dict[str, float]) -> None:
        """Note that the weights hold a further step. Its row is logged once it has been validated."""
        self.progress.step = row["step"]
        self.progress.unlogged = row
        self.progress.averages = averages

    def log(self, row: Metrics) -> None:
        """Close the current step, and save it if that is due."""
        progress = self.progress
        every = self.config.checkpoint.every
        progress.unlogged = None
        if len(row) > 1:  # step 0 has nothing to say unless it was validated
            if changes := len(self.revisions.rescaled_after):
                row = row | {"reward_changes": changes}
            progress.add(row)
            self.world.on_main(partial(self.folder.append_metrics, row))
            self.sinks.log(row)
            self.display.report(row)
        self._saver.check()
        if not progress.step and self.config.collapse.alarm == "recover":  # so that there is always one to go back to
            self._saved_step = 0 if self.world.on_main(self.checkpoints.existing) else -1
            self._save(in_background=True)
        elif every and (progress.step % every == 0 or progress.step == progress.best_step):
            self._save(in_background=True)

    def take_wait(self) -> Metrics:
        """Return how long the loop has waited for a checkpoint since the last call, if it has."""
        wait, self._wait = self._wait, Metrics()
        return wait

    def save_rollouts(self, step: int, split: str, episodes: list[Episode]) -> None:
        every = self.config.rollout.save_every
        if every and (split == "val" or step % every == 0):
            self.world.on_main(partial(self.folder.save_rollouts, step, split, episodes))

    def save_matrices(self, step: int, matrices: dict[str, dict[str, Any]]) -> None:
        self.world.on_main(partial(self.folder.save_matrices, step, matrices))

    def finish(self, ending: Ending, gather: Callable[[], Callable[[Path], None]], tokenizer: Any) -> None:
        """Save a last checkpoint, and export the model with the function that `gather` returns."""
        if self.config.checkpoint.every:
            self._save()
        with explaining_out_of_memory("export"):
            write = gather()
        save = partial(self.folder.save_model, write, tokenizer, self.progress.step, ending.reason)
        try:
            path = self.world.on_main(save)
        except (UserError, RunError):
            self.world.failed_together = True  # so that the weights go into a checkpoint instead
            raise
        self.display.say(f"{ending.reason}. The model is in {path}")
        if not self.progress.updates and not ending.is_failure:
            logger.warning("No step made an update, so the model is as it began.")
        if ending.override is not None and (self.config.checkpoint.every or ending.is_failure):
            self.display.say(f"To go on, add --resume with a remedy, or --resume {ending.override}.")

    def _save(self, in_background: bool = False) -> None:
        """Save the last finished step, unless that is done. Unless `in_background`, it is on the disk afterwards."""
        if self.progress.step != self._saved_step:
            self.display.doing("checkpoint")
            started = time.perf_counter()
            self._saver.save(self.progress, in_background)
            self._saved_step = self.progress.step
            self._wait = {"time/checkpoint": time.perf_counter() - started}
        if not in_background:
            self._saver.wait()

    def _finish_writing(self) -> None:
        """Wait for a checkpoint that is being written, without hiding the error that ends the run."""
        self.display.doing("checkpoint")
        try:
            self._saver.wait()
        except Exception as error:
            logger.warning("Step %d could not be saved. %s", self._saved_step, first_line(error))

    def _save_after_failure(self) -> None:
        """Save the finished steps if that can be done, without hiding the error that ends the run."""
        self._finish_writing()
        others_may_be_waiting = self.world.size > 1 and not self.world.failed_together
        if self._saver.has_failed or others_may_be_waiting or self.progress.step == self._saved_step:
            return
        if self._unfinished is not None:  # its changes cannot be taken back, so it counts, and is not trained twice
            self.finish_step(*self._unfinished)
        step = self.progress.step
        try:
            self._save()
        except Exception as error:
            logger.warning("Step %d could not be saved. %s", step, first_line(error))
            return
        self.display.say(f"The run has failed, and is saved as of step {step}. Add --resume to continue.")

    def _restore(self, tensors: dict[str, Any]) -> bool:
        step = self.from_step
        found = self.checkpoints.newest_sound() if step is None else self.checkpoints.of_step(step) if step else None
        if found is not None:
            self._load(*found, tensors)
            self.display.say(f"Resuming from {found[0]}")
        if step is not None:
            self.folder.check_length(step)
            if left := self.world.on_main(partial(abandon_after, self.folder.path, step)):
                self.display.say(f"The steps after {step} are now in {left}")
        return found is not None or step is not None

    def _load(self, path: Path, saved: dict[str, Any], tensors: dict[str, Any]) -> None:
        self.checkpoints.load(path, tensors)
        self.progress = Progress.from_saved(saved)
        self._saved_step = self.progress.step

    def _take_over_from_recoveries(self) -> list[Recovery]:
        """Going back by hand undoes later recoveries, and other settings give a run that gave up new attempts."""
        recoveries = self.recoveries if self.from_step is None else superseded(self.recoveries, self.from_step)
        if recoveries and not recoveries[-1].changes and self.folder.has_a_remedy():
            recoveries = [replace(own, counts=False) for own in recoveries]
        if recoveries != self.recoveries:
            write_recoveries(self.folder.path, recoveries)
        return recoveries

    def _begin(self, announces_changes: bool = True) -> None:
        progress = self.progress
        self.revisions = self.world.on_main(partial(self.folder.begin, progress, announces_changes))
        if progress.step in self.revisions.rescaled_after:
            progress.screening = {}  # its variances are on the old scale
        if self.world.is_main:
            self.sinks.open(self.folder.path, progress.step + 1 if progress.unlogged is None else progress.step)

    def _check_folder_is_shared(self) -> None:
        deadline = time.monotonic() + _SHARED_FOLDER_PATIENCE
        while not (seen := (self.folder.path / ".lock").exists()) and time.monotonic() < deadline:
            time.sleep(0.5)
        if not all(self.world.gather(seen)):
            raise UserError(f"Some nodes cannot see {self.folder.path}. Put output_dir on a shared file system.")
