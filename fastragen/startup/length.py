"""How many tasks there are, and how many steps a run takes over them."""

import math
from fractions import Fraction
from typing import NamedTuple

from fastragen.config.objects import name_of
from fastragen.config.schema import Config
from fastragen.errors import UserError
from fastragen.startup.preflight import Plan


class Pace(NamedTuple):
    """How a run goes through what it trains on."""

    per_step: int  # the tasks or demonstrations that a step draws
    epoch: int | None  # the draws after which each has come once, if there is a fixed set of them
    description: str = ""  # of that set, if it is not the tasks
    uncounted: str = ""  # without an epoch, the task that does not say how many it has


def pace_of_tasks(config: Config, plan: Plan) -> Pace:
    """Return the pace of an RL run. A mixture's epoch lasts until each of its tasks has been gone through once."""
    for label, task in plan.tasks.items():
        if "train" not in task.counts:
            return Pace(config.rollout.prompts, None, uncounted=label or name_of(config.env.name))
    weights = plan.mixture.weights
    cycles = max(math.ceil(task.counts["train"] / weights[label]) for label, task in plan.tasks.items())
    return Pace(config.rollout.prompts, cycles * sum(weights.values()))


def with_steps(config: Config, pace: Pace) -> Config:
    """Return the config with the `train.steps` that any `train.epochs` comes to.

    Every step is full, so the last step of an epoch is filled from the next pass through the tasks.
    """
    if config.train.epochs is None:
        return config
    steps = math.ceil(tasks_to_draw(config, pace) / pace.per_step)
    if config.critic.warmup >= steps:
        raise UserError(
            f"critic.warmup takes up all {steps} steps of train.epochs, so the policy would not be trained."
        )
    return config.changed(train={"steps": steps})


def tasks_to_draw(config: Config, pace: Pace) -> float:
    """Return the number of tasks after which the run's epochs are over."""
    if config.train.epochs is None:
        return math.inf
    if pace.epoch is None:
        raise UserError(
            f"train.epochs needs a fixed set of tasks, but {pace.uncounted} does not say how many it has. Set "
            "train.steps instead, or give its class a task_counts."
        )
    return math.ceil(Fraction(str(config.train.epochs)) * pace.epoch)  # 1.1 × 10 is 11, and not a little more


def describe_length(config: Config, plan: Plan, pace: Pace) -> str:
    parts = [pace.description] if pace.description else []
    for label, task in plan.tasks.items():
        names = {"train": "training", "val": "validation"}
        counts = [f"{task.counts[split]:,} {name}" for split, name in names.items() if split in task.counts]
        text = f"{' and '.join(counts)} tasks" if counts else "a task for each seed"
        parts.append(f"{label}: {text}" if label else text)
    length = f"{config.train.steps:,} step{'s' * (config.train.steps != 1)} of {pace.per_step:,}"
    if pace.epoch is not None:
        length += f", which is {config.train.steps * pace.per_step / pace.epoch:.3g} epochs"
    text = "; ".join([*parts, length])
    return text if text.startswith(tuple(filter(None, plan.tasks))) else text[0].upper() + text[1:]
