"""The training loop. Every rank runs all of it, on the same episodes; the work inside each call is shared out.

tasks → rollout → episodes → filter → advantages → pack → score → loss → step → sync weights
                     └→ pack → score → MI matrix → collapse metrics
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fastragen.algo.selection import select
from fastragen.assembly import assemble, connect
from fastragen.config import Config
from fastragen.diagnostics.monitor import CollapseMonitor
from fastragen.episode import Episode
from fastragen.errors import Interrupted
from fastragen.learner import Learner
from fastragen.model.loading import end_tokens
from fastragen.preflight import check_device, preflight
from fastragen.rollout.agreement import check_agreement, witnesses
from fastragen.rollout.chat import Chat
from fastragen.rollout.driver import Driver
from fastragen.rollout.engine import Sampling
from fastragen.rollout.job import play_everywhere
from fastragen.rollout.summary import summarize, usable_episodes
from fastragen.run.memory import explaining_out_of_memory
from fastragen.run.progress import Metrics
from fastragen.run.record import Record
from fastragen.run.signals import StopRequest
from fastragen.run.stopping import reason_to_stop
from fastragen.world import World


def train(config: Config, resume: bool = False) -> list[Metrics]:
    world = World.from_environment()
    try:
        history = Trainer(config, world, resume).run()
    except BaseException as error:
        if world.size == 1 or isinstance(error, Interrupted):  # otherwise, leaving politely could wait on a dead rank
            world.disconnect()
        raise
    world.disconnect()
    return history


class Trainer:
    def __init__(self, config: Config, world: World, resume: bool = False) -> None:
        self.config, self.world, self.stop = config, world, StopRequest()
        self.plan = plan = preflight(config, world)
        description = check_device(config, plan, world)
        connect(config, plan, world)
        self.record = Record(config, world, resume)
        self.record.display.say(description)
        with explaining_out_of_memory("loading"):
            self.parts = parts = assemble(config, plan, world)
            self.learner = Learner(parts.policy, parts.reference, config.algorithm, config.train)
        chat = Chat(plan.tokenizer, end_tokens(parts.policy.decoder.model))
        self.driver = Driver(parts.engine, chat, plan.task, config.rollout, plan.context)
        self.monitor = CollapseMonitor(
            parts.policy.cross_score, config.collapse.samples, config.convention, plan.context, plan.kernels
        )

    def run(self) -> list[Metrics]:
        with self.stop.listening(), self.record.open(self.learner.state()) as progress:
            self.monitor.averages = progress.averages
            while True:
                if (row := progress.unlogged) is not None:
                    self.record.log(row | self.validate(row["step"]) if self._validation_is_due(row) else row)
                if reason := self._reason_to_end(progress.history):
                    break
                self.stop.check(self.world)
                progress.unlogged = self.step(progress.step + 1)
                progress.step += 1
            self.record.finish(reason, self.parts.whole_model, self.plan.tokenizer)
        return progress.history

    def step(self, step: int) -> Metrics:
        config, started = self.config, time.perf_counter()
        row: Metrics = {"step": step}
        with self._phase("rollout", row):
            played = self._play(self._training_tasks(step), "train", Sampling(config.rollout.temperature), step)
            episodes = usable_episodes(played)
        if config.collapse.every and (step == 1 or step % config.collapse.every == 0):
            with self._phase("collapse", row):  # on the whole batch, under the weights that sampled it
                metrics, matrices = self.monitor.measure(episodes, self._rng("collapse", step))
                row |= metrics
                self.record.save_matrices(step, matrices)
        with self._phase("update", row):
            selection = select(episodes, config, self.plan.device)
            self.learner.measure_gaps(witnesses(episodes, selection.episodes))
            row |= self.learner.update(selection.episodes, selection.advantages)
        self.record.save_rollouts(step, "train", played, selection.groups)
        row["rollout/logprob_gap"] = check_agreement(episodes, self.plan.max_logprob_gap, step)
        return row | summarize(played, "train") | selection.metrics | {"time/step": time.perf_counter() - started}

    def validate(self, step: int) -> Metrics:
        """The same tasks and the same random draws every time, so that a change comes from the weights."""
        config, row = self.config.eval, Metrics()
        tasks = [Episode(group=seed, seed=seed) for seed in range(config.episodes)]
        with self._phase("validation", row):
            played = self._play(tasks, "val", Sampling(config.temperature, config.top_p, config.top_k))
            usable_episodes(played)
        self.record.save_rollouts(step, "val", played, kept=[])
        return summarize(played, "val") | row

    def _training_tasks(self, step: int) -> list[Episode]:
        config = self.config.rollout
        # Consecutive seeds let a data set be walked without repeats. They start far above validation's.
        first = self._rng("tasks").randrange(2**24, 2**30) + (step - 1) * config.prompts
        return [Episode(group, first + group) for group in range(config.prompts) for _ in range(config.group_size)]

    def _play(self, tasks: list[Episode], split: str, sampling: Sampling, step: int = 0) -> list[Episode]:
        rng = self._rng("sampling" if split == "train" else split, step)
        return play_everywhere(self.driver, self.world, self.stop, tasks, split, sampling, rng)

    def _validation_is_due(self, row: Metrics) -> bool:
        every = self.config.eval.every
        return bool(every and (row["step"] % every == 0 or self._reason_to_end([*self.record.progress.history, row])))

    def _reason_to_end(self, history: list[Metrics]) -> str | None:
        if history and history[-1]["step"] >= self.config.train.steps:
            return "Done"
        reason = self.config.train.early_stop and reason_to_stop(history, self.config.convention)
        return f"Stopped early: {reason}" if reason else None

    def _rng(self, purpose: str, step: int = 0) -> random.Random:
        return random.Random(f"{self.config.seed}/{purpose}/{step}")

    @contextmanager
    def _phase(self, name: str, row: Metrics) -> Iterator[None]:
        self.record.display.doing(name)
        started = time.perf_counter()
        with explaining_out_of_memory(self.plan.engine if name in ("rollout", "validation") else name):
            yield
        row[f"time/{name}"] = time.perf_counter() - started
