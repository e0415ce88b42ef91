"""Evaluate a model on the validation tasks, with the trainer's own engine and draws."""

import itertools
import json
import logging
import math
import os
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean, pvariance
from typing import Any

from fastragen.config.loading import dump_config
from fastragen.config.purposes import for_evaluation
from fastragen.config.schema import Config
from fastragen.distributed.signals import StopRequest, raising_on_signals
from fastragen.distributed.world import World
from fastragen.episode import Episode, by_group
from fastragen.errors import UserError
from fastragen.rollout.collector import Collector
from fastragen.rollout.summary import checked_batch, pass_rates, summarize_validation
from fastragen.run.files import write_atomically
from fastragen.run.folder import write_episodes
from fastragen.run.out_of_memory import explaining_out_of_memory
from fastragen.startup.assembly import assemble, connect, make_driver
from fastragen.startup.preflight import Plan, check_device, choose_device, choose_dtype, fit_to_memory, preflight
from fastragen.startup.trained import is_whole, needs_rounding, save_whole
from fastragen.terminal import one_line

logger = logging.getLogger(__name__)


SUMMARY_VERSION = 1
_Z = 1.96
_OWN_METRICS = ("val/rewards/", "val/tools/", "val/metrics/")
_WITHOUT_A_VERDICT = {
    "val/failed_episodes": "the task or a reward function failed",
    "val/failed_agents": "the agent failed",
    "val/unanswered_episodes": "the model gave no answer",
    "val/unjudged_episodes": "no reward function that decides success applied",
}


@raising_on_signals()
def evaluate(config: Config) -> dict[str, Any]:
    """Play, save the episodes in a new folder, and return the summary with that `folder`, on every rank."""
    world = World.from_environment()
    name = config.model.name
    run = Path(config.output_dir).expanduser()
    if (trained := run / "model").is_dir() and not Path(name).expanduser().resolve().is_relative_to(run.resolve()):
        logger.warning("This evaluates %s. For the model trained in that run, add model.name=%s.", name, trained)
    whole = is_whole(name)
    if not whole and world.size > 1:
        raise UserError("An adapter or a checkpoint is evaluated by one process. Leave out --nproc.")
    _check_writable(run)
    dtype = choose_dtype(config.model.dtype, choose_device(config, world))
    is_copied = not whole or needs_rounding(name, dtype)
    merged = run / "eval" / f"merged.{os.getpid()}.{world.rank}"
    try:
        if is_copied:  # the engines load a model from a folder
            save_whole(name, merged, dtype)
        model = config.model.model_copy(update={"name": str(merged)}) if is_copied else config.model
        episodes = _play(for_evaluation(config).model_copy(update={"model": model}), world)
    except BaseException:
        if world.size == 1 or world.failed_together:  # otherwise this could wait for a dead rank
            world.disconnect()
        raise
    finally:
        shutil.rmtree(merged, ignore_errors=True)
    try:
        checked_batch(episodes)
        return world.on_main(partial(_save, config, episodes))
    finally:
        world.disconnect()  # last, so that a fault in shutting down loses no result


def with_samples(config: Config, samples: int | None) -> Config:
    """Return the config with this number as its `eval.samples`, if one is given."""
    if samples is None:
        return config
    if isinstance(samples, bool) or not isinstance(samples, int) or samples < 1:
        raise UserError(f"The number of samples must be 1 or more, not {samples!r:.60}.")
    if samples > 1 and config.eval.temperature == 0:
        raise UserError("For more than 1 sample of a task, eval.temperature must be above 0.")
    return config.changed(eval={"samples": samples})


def describe(summary: dict[str, Any]) -> str:
    low, high = summary["success_interval"]
    lines = [
        f"{summary['model']} on {summary['tasks']} validation tasks × {summary['samples']}",
        f"success  {summary['success']:.1%}  (95% interval {low:.1%} to {high:.1%})",
        *(f"{key:<9}{value:.1%}" for key, value in summary.items() if key.startswith("pass@") and key != "pass@1"),
        *(
            f"  no success in {summary[key]} episodes because {cause}"
            for key, cause in _WITHOUT_A_VERDICT.items()
            if summary.get(key)
        ),
        f"reward   {summary['val/reward']:+.3f}",
        *(
            f"{key[4:]}  {value:.1%}"
            for key, value in summary.items()
            if key.endswith("/success") and key.count("/") == 2 and not key.startswith(_OWN_METRICS)
        ),
        *(f"{key[4:]}  {value:.4g}" for key, value in summary.items() if key.startswith(_OWN_METRICS)),
    ]
    return "\n".join(map(one_line, [*lines, f"The episodes are in {summary['folder']}"]))


def interval(rates: list[float], samples: int) -> list[float]:
    """Wilson's 95% interval for the mean of the tasks' rates. Alike attempts lower the effective sample size."""
    mean = fmean(rates)
    count = float(len(rates))
    if 0 < mean < 1:
        count *= min(samples, mean * (1 - mean) / spread) if (spread := pvariance(rates)) else samples
    centre = mean + _Z**2 / (2 * count)
    half = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2))
    return [min(max((centre + sign * half) / (1 + _Z**2 / count), 0.0), 1.0) for sign in (-1, 1)]


def _check_writable(run: Path) -> None:
    """Make sure that the results can be saved, before the episodes are played."""
    folder = run.absolute() / "eval"
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Cannot save the results: {nearest} is not a writable folder. Set another output_dir.")


def _play(config: Config, world: World) -> list[Episode]:
    plan = preflight(config, world, frozen=True)
    stop = StopRequest()
    check_device(config, plan, world)
    connect(config, plan, world)
    with explaining_out_of_memory(plan.engine):
        parts = assemble(config, plan, fit_to_memory(config, plan, world), world)
        collector = Collector(make_driver(config, plan, parts), plan.mixture, config, world, stop)
        tasks = _without_repeats(collector.validation_tasks(), plan)
        with stop.listening(), closing(collector.driver):
            return collector.validation(tasks)


def _without_repeats(tasks: list[Episode], plan: Plan) -> list[Episode]:
    """Leave out the tasks that repeat a question. A question that came twice would make the interval too narrow."""
    distinct = [task for task in tasks if task.seed < plan.tasks[task.task].counts.get("val", math.inf)]
    if len(distinct) < len(tasks):
        logger.warning("The data has only %d of the %d validation tasks in eval.episodes.", len(distinct), len(tasks))
    return distinct


def _save(config: Config, episodes: list[Episode]) -> dict[str, Any]:
    summary = {"version": SUMMARY_VERSION, "model": config.model.name} | _summary(episodes, config.eval.samples)
    folder = _new_folder(Path(config.output_dir).expanduser() / "eval")
    write_atomically(folder / "config.yaml", dump_config(config))
    write_episodes(folder / "episodes.jsonl", 0, "val", episodes)
    write_atomically(folder / "summary.json", json.dumps(summary, indent=1) + "\n")
    return summary | {"folder": str(folder)}


def _summary(episodes: list[Episode], samples: int) -> dict[str, Any]:
    rates = [fmean(episode.success for episode in attempts) for attempts in by_group(episodes).values()]
    metrics = summarize_validation(episodes, samples)
    return {
        "tasks": len(rates),
        "samples": samples,
        "success": metrics["val/success"],
        "success_interval": interval(rates, samples),
        **pass_rates(episodes, samples),
        **metrics,
    }


def _new_folder(parent: Path) -> Path:
    for number in itertools.count(1):
        try:
            (folder := parent / f"{number:03d}").mkdir(parents=True)
            return folder
        except FileExistsError:
            continue
    raise AssertionError
