"""Tasks with known success rates, played through the real collector and driver by an engine that needs no model."""

import random
from contextlib import nullcontext
from statistics import variance

import numpy as np
from scipy import stats

from fastragen.config.schema import Config
from fastragen.distributed.signals import StopRequest
from fastragen.distributed.world import World
from fastragen.engines.protocol import Completion
from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.registry import load_task
from fastragen.episode import by_group
from fastragen.rollout.collector import Collector
from fastragen.rollout.driver import Driver
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.screening.source import ScreenedSource
from fastragen.rollout.source import PlainSource
from fastragen.update.selection import select
from tests.support.scripted import CHAT

_RATES = stats.beta.ppf((np.arange(1000) + 0.5) / 1000, 0.3, 0.3).tolist()
ANSWERS = [CHAT.tokenizer.encode(f"</think><answer>{number}</answer>") for number in range(1000)]


class Dice:
    """Answers with a number that the request's seed fixes, after up to `longest` steps."""

    awake, tokens_computed = staticmethod(nullcontext), 0

    def __init__(self, longest=1, timing=0):
        self.longest, self.rng, self.running, self.batches = longest, random.Random(timing), {}, []

    def submit(self, key, request):
        self.running[key] = len(self.batches) + self.rng.randint(1, self.longest), ANSWERS[request.seed % 1000]

    def step(self):
        self.batches.append(len(self.running))
        ended = [(key, tokens) for key, (end, tokens) in self.running.items() if end == len(self.batches)]
        return [(key, Completion(self.running.pop(key)[1], [-1.0] * len(tokens), "complete")) for key, tokens in ended]


def beta_rate(task):
    """Consecutive tasks are spread evenly over Beta(0.3, 0.3), so that even a small set of them follows it."""
    return _RATES[int((task + 0.5) * 0.6180339887 % 1 * len(_RATES))]


class Coins:
    """A number from 0 to 999 succeeds if it is under the task's rate, in thousandths."""

    def __init__(self, count=None, rate=beta_rate, scale=1.0, noise=0.0):
        self.count, self.rate, self.scale, self.noise = count, rate, scale, noise
        self.task_counts = {"train": count} if count else {}

    def reset(self, *, seed, options):
        self.task = seed % self.count if self.count else seed
        return "Go.", {}

    def step(self, action):
        is_won = int(action) < 1000 * self.rate(self.task)
        return "", self.scale * (is_won + self.noise * (int(action) % 7)), True, False, {"success": is_won}


class Run:
    """Rollouts step after step, as the trainer asks for them."""

    def __init__(self, env=None, engine=None, rollout=None, seed=0, **options):
        env = env or {}
        self.config = config = Config(
            model={"name": "-"},
            env=env if "name" in env else {"name": Coins} | env,
            rollout={"max_turns": 1} | (rollout or {}),
            filter={"screen": True} | options,
            seed=seed,
        )
        mixture = Mixture(config.env)
        tasks = mixture.each(load_task)
        self.driver = Driver(engine or Dice(), Formats(CHAT.tokenizer, config.rollout), tasks, config.rollout, 1000)
        collector = Collector(self.driver, mixture, config, World(), StopRequest())
        self.source = (ScreenedSource if config.filter.screen else PlainSource)(collector, config)
        self.state = {}
        self.source.continue_from(self.state)
        self.steps = self.skipped = 0

    def step(self):
        self.steps += 1
        self.played = self.source.play(self.steps, (self.steps - 1) * self.config.rollout.prompts)
        self.source.learn_from(self.played.episodes)
        self.skipped += self.played.metrics.get("screen/skipped", 0)
        return self.played.episodes

    def variance_for_each_episode(self, steps, after=0):
        """In the groups that the filter then keeps."""
        total = count = 0
        for played in [self.step() and self.played for _ in range(after + steps)][after:]:
            kept = select(played.candidates, self.config, 1, "cpu", None).episodes
            total += sum(variance(episode.total_reward for episode in group) for group in by_group(kept).values())
            count += len(played.episodes)
        return total / count
