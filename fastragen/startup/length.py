"""How many tasks there are, and how many steps a run takes over them."""

import math
from fractions import Fraction

from fastragen.config import Config
from fastragen.config.objects import name_of
from fastragen.errors import UserError
from fastragen.startup.preflight import Plan


def with_steps(config: Config, plan: Plan) -> Config:
    """Return the config with the `train.steps` that any `train.epochs` comes to."""
    if config.train.epochs is None:
        return config
    steps = math.ceil(tasks_to_draw(config, plan) / _drawn_in_a_step(config, plan))
    if config.critic.warmup >= steps:
        raise UserError(
            f"critic.warmup takes up all {steps} steps of train.epochs, so the policy would not be trained."
        )
    return config.changed(train={"steps": steps})


def tasks_to_draw(config: Config, plan: Plan) -> float:
    """Return the number of tasks after which the run's epochs are over."""
    if config.train.epochs is None:
        return math.inf
    epoch = _epoch(plan)
    if epoch is None:
        name = next(label for label, task in plan.tasks.items() if "train" not in task.counts)
        raise UserError(
            f"train.epochs needs a fixed set of tasks, but {name or name_of(config.env.name)} does not say how many it "
            "has. Set train.steps instead, or give its class a task_counts."
        )
    return math.ceil(Fraction(str(config.train.epochs)) * epoch)  # 1.1 × 10 is 11, and not a little more


def describe_length(config: Config, plan: Plan) -> str:
    parts = []
    if plan.demonstrations is not None and plan.demonstrations.count is not None:
        parts.append(f"{plan.demonstrations.count:,} episodes to imitate")
    for label, task in plan.tasks.items():
        names = {"train": "training", "val": "validation"}
        counts = [f"{task.counts[split]:,} {name}" for split, name in names.items() if split in task.counts]
        text = f"{' and '.join(counts)} tasks" if counts else "a task for each seed"
        parts.append(f"{label}: {text}" if label else text)
    drawn = _drawn_in_a_step(config, plan)
    length = f"{config.train.steps:,} step{'s' * (config.train.steps != 1)} of {drawn:,}"
    if (epoch := _epoch(plan)) is not None:
        length += f", which is {config.train.steps * drawn / epoch:.3g} epochs"
    text = "; ".join([*parts, length])
    return text if text.startswith(tuple(filter(None, plan.tasks))) else text[0].upper() + text[1:]


def _epoch(plan: Plan) -> int | None:
    """The draws after which every training task has come once. In a mixture, the slowest task decides."""
    if plan.demonstrations is not None and plan.demonstrations.count is not None:
        return plan.demonstrations.count
    if not all("train" in task.counts for task in plan.tasks.values()):
        return None
    weights = plan.mixture.weights
    total = sum(weights.values())
    return max(math.ceil(task.counts["train"] / weights[label]) * total for label, task in plan.tasks.items())


def _drawn_in_a_step(config: Config, plan: Plan) -> int:
    if plan.demonstrations is None:
        return config.rollout.prompts
    return min(config.train.mini_batch, plan.demonstrations.count or config.train.mini_batch)
