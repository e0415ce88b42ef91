"""The training loop.

tasks → rollout → episodes → filter → advantages → pack → score → loss → step
                     └→ pack → score → MI matrix → collapse metrics
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastragen.algo.selection import select
from fastragen.config import Config
from fastragen.diagnostics.monitor import CollapseMonitor
from fastragen.episode import Episode
from fastragen.learner import Learner
from fastragen.model.loading import end_tokens, load_decoder
from fastragen.model.scoring import Scorer
from fastragen.preflight import preflight
from fastragen.rollout.chat import Chat
from fastragen.rollout.driver import Driver
from fastragen.rollout.engine import Sampling
from fastragen.rollout.native import NativeEngine
from fastragen.rollout.summary import summarize, usable_episodes
from fastragen.run.console import Display
from fastragen.run.folder import RunFolder
from fastragen.run.stopping import reason_to_stop

Metrics = dict[str, Any]


class Trainer:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = RunFolder(config)
        self.folder.check_free()
        self.plan = plan = preflight(config)
        self.policy = self._load_scorer()
        reference = self._load_scorer() if config.algorithm.kl_coef else None
        self.learner = Learner(self.policy, reference, config.algorithm, config.train)
        chat = Chat(plan.tokenizer, end_tokens(self.policy.decoder.model))
        engine = NativeEngine(self.policy.decoder, config.train.token_budget)
        self.driver = Driver(engine, chat, plan.task, config.rollout, plan.context)
        self.monitor = CollapseMonitor(
            self.policy.cross_score, config.collapse.samples, config.convention, plan.context
        )
        self.display = Display(config.train.steps, config.rollout.prompts)
        self.history: list[Metrics] = []

    def run(self) -> None:
        config = self.config
        self.folder.create()
        self.display.say(self.plan.describe(config))
        with self.display.live():
            if config.eval.every:
                self._log({"step": 0} | self.validate(0))
            for step in range(1, config.train.steps + 1):
                row = self.step(step)
                if config.eval.every and (step % config.eval.every == 0 or step == config.train.steps):
                    row |= self.validate(step)
                stop = config.train.early_stop and reason_to_stop([*self.history, row], config.convention)
                if stop and config.eval.every and "val/success" not in row:
                    row |= self.validate(step)
                self._log(row)
                if stop:
                    self.display.say(f"Stopping early: {stop}.")
                    break
        self.display.say(f"Saved the model to {self.folder.save_model(self.policy.decoder.model, self.plan.tokenizer)}")

    def step(self, step: int) -> Metrics:
        config, started = self.config, time.perf_counter()
        row: Metrics = {"step": step}
        with self._phase("rollout", row):
            played = self._play_training_tasks(step)
            episodes = usable_episodes(played)
        if config.collapse.every and (step == 1 or step % config.collapse.every == 0):
            with self._phase("collapse", row):  # on the whole batch, under the weights that sampled it
                metrics, matrices = self.monitor.measure(episodes, self._rng("collapse", step))
                row |= metrics
                for scope, matrix in matrices.items():
                    self.folder.save_matrix(step, scope, matrix)
        with self._phase("update", row):
            selection = select(episodes, config, self.plan.device)
            row |= self.learner.update(selection.episodes, selection.advantages)
        if config.rollout.save_every and step % config.rollout.save_every == 0:
            self.folder.save_rollouts(step, "train", played, selection.groups)
        return row | summarize(played, "train") | selection.metrics | {"time/step": time.perf_counter() - started}

    def validate(self, step: int) -> Metrics:
        """The same tasks and the same random draws every time, so that a change comes from the weights."""
        config, row = self.config.eval, Metrics()
        episodes = [Episode(group=seed, seed=seed) for seed in range(config.episodes)]
        with self._phase("validation", row):
            self.driver.play(
                episodes, "val", Sampling(config.temperature, config.top_p, config.top_k), self._rng("val")
            )
            usable_episodes(episodes)
        if self.config.rollout.save_every:
            self.folder.save_rollouts(step, "val", episodes, kept=[])
        return summarize(episodes, "val") | row

    def _play_training_tasks(self, step: int) -> list[Episode]:
        config = self.config.rollout
        # Consecutive seeds let a data set be walked without repeats. They start far above validation's.
        first = self._rng("tasks").randrange(2**24, 2**30) + (step - 1) * config.prompts
        episodes = [Episode(group, first + group) for group in range(config.prompts) for _ in range(config.group_size)]
        self.driver.play(episodes, "train", Sampling(config.temperature), self._rng("sampling", step))
        return episodes

    def _rng(self, purpose: str, step: int = 0) -> random.Random:
        """All randomness derives from the seed and the step, so there is no generator state to carry."""
        return random.Random(f"{self.config.seed}/{purpose}/{step}")

    def _load_scorer(self) -> Scorer:
        config, plan = self.config, self.plan
        decoder = load_decoder(config.model.name, plan.device, plan.dtype)
        return Scorer(decoder, config.train.token_budget, config.rollout.temperature, plan.kernels)

    @contextmanager
    def _phase(self, name: str, row: Metrics) -> Iterator[None]:
        self.display.doing(name)
        started = time.perf_counter()
        yield
        row[f"time/{name}"] = time.perf_counter() - started

    def _log(self, row: Metrics) -> None:
        self.history.append(row)
        self.folder.append_metrics(row)
        self.display.report(row)
