"""Evaluate a model on the validation tasks: with the trainer's own engine and draws, or through a chat API."""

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
from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode, by_group
from fastragen.errors import UserError
from fastragen.redaction import without_secrets
from fastragen.rollout.collector import Collector
from fastragen.rollout.driver import Driver
from fastragen.rollout.outside.client import ChatClient
from fastragen.rollout.outside.driver import OutsideDriver, not_followed
from fastragen.rollout.summary import checked_batch, pass_rates, summarize_validation
from fastragen.run.files import write_atomically
from fastragen.run.folder import write_episodes
from fastragen.run.out_of_memory import explaining_out_of_memory
from fastragen.startup.assembly import assemble, connect, make_driver
from fastragen.startup.preflight import check_device, choose_device, choose_dtype, fit_to_memory, load_tasks, preflight
from fastragen.startup.trained import is_whole, needs_rounding, save_whole
from fastragen.terminal import one_line

logger = logging.getLogger(__name__)


SUMMARY_VERSION = 1
ONE_PROCESS = "An outside model is evaluated by one process. Leave out --nproc; rollout.max_active sets the load."
_Z = 1.96
_OWN_METRICS = ("val/rewards/", "val/tools/", "val/metrics/")
_WITHOUT_A_VERDICT = {
    "val/failed_episodes": "the task or a reward function failed",
    "val/failed_agents": "the agent failed",
    "val/unanswered_episodes": "the model gave no answer",
    "val/unjudged_episodes": "no reward function that decides success applied",
}
_OF_AN_OUTSIDE_MODEL = {"val/failed_episodes": "the task or a reward function failed, or the server filtered a reply"}


@raising_on_signals()
def evaluate(config: Config, base_url: str | None = None) -> dict[str, Any]:
    """Play, save the episodes in a new folder, and return the summary with that `folder`, on every rank.

    With a `base_url`, `model.name` is the name of a model that is served there.
    """
    world = World.from_environment()
    if base_url is not None:
        return _evaluate_outside(config, base_url, world)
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
        return world.on_main(partial(_save, config, episodes, {}))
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
    model = f"{summary['model']} at {summary['base_url']}" if "base_url" in summary else summary["model"]
    causes = _WITHOUT_A_VERDICT | (_OF_AN_OUTSIDE_MODEL if "base_url" in summary else {})
    cut_off = summary.get("val/cut_off_turns")
    lines = [
        f"{model} on {summary['tasks']} validation tasks × {summary['samples']}",
        f"success  {summary['success']:.1%}  (95% interval {low:.1%} to {high:.1%})",
        *(f"{key:<9}{value:.1%}" for key, value in summary.items() if key.startswith("pass@") and key != "pass@1"),
        *(
            f"  no success in {summary[key]} episodes because {cause}"
            for key, cause in causes.items()
            if summary.get(key)
        ),
        *([f"  {cut_off:.1%} of the replies were cut off. See rollout.max_tokens"] if cut_off else []),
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
    check_device(config, plan, world)
    connect(config, plan, world)
    with explaining_out_of_memory(plan.engine):
        parts = assemble(config, plan, fit_to_memory(config, plan, world), world)
        return _validate(make_driver(config, plan, parts), plan.mixture, config, world)


def _evaluate_outside(config: Config, base_url: str, world: World) -> dict[str, Any]:
    if world.size > 1:
        raise UserError(ONE_PROCESS)
    _check_writable(Path(config.output_dir).expanduser())
    played = for_evaluation(config).changed(rollout={"tensor_parallel": 1})
    with closing(ChatClient(base_url, config.model.name, config.rollout)) as client:
        mixture, tasks = load_tasks(played)
        driver = OutsideDriver(client, tasks, played)
        for key, instead in (unheeded := not_followed(config)).items():
            logger.warning("%s is not followed: %s.", key, instead)
        episodes = _validate(driver, mixture, played, world)
    checked_batch(episodes)
    replies = [{tuple(turn.reply for turn in own.turns) for own in group} for group in by_group(episodes).values()]
    if config.eval.samples > 1 and max(map(len, replies)) == 1:
        logger.warning("Each task's samples are all the same. Check that the server follows the temperature.")
    return _save(config, episodes, {"base_url": without_secrets(base_url), "not_followed": list(unheeded)})


def _validate(driver: Driver, mixture: Mixture, config: Config, world: World) -> list[Episode]:
    collector = Collector(driver, mixture, config, world, stop := StopRequest())
    tasks = _without_repeats(collector.validation_tasks(), driver.tasks)
    with stop.listening(), closing(driver):
        return collector.validation(tasks)


def _without_repeats(tasks: list[Episode], loaded: dict[str, LoadedTask]) -> list[Episode]:
    """Leave out the tasks that repeat a question. A question that came twice would make the interval too narrow."""
    distinct = [task for task in tasks if task.seed < loaded[task.task].counts.get("val", math.inf)]
    if len(distinct) < len(tasks):
        logger.warning("The data has only %d of the %d validation tasks in eval.episodes.", len(distinct), len(tasks))
    return distinct


def _save(config: Config, episodes: list[Episode], origin: dict[str, Any]) -> dict[str, Any]:
    summary = (
        {"version": SUMMARY_VERSION, "model": config.model.name} | origin | _summary(episodes, config.eval.samples)
    )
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
