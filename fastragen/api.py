"""Train and evaluate from Python. docs/reference/api.md describes these functions."""

import gc
import os
import random
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastragen import evaluation
from fastragen.config.loading import Override, read_values
from fastragen.config.objects import as_config_values
from fastragen.config.purposes import for_reinforcement, for_warm_start
from fastragen.config.schema import Config
from fastragen.envs.agent.running import NO_TRACING
from fastragen.envs.task.data import sharing_for_one_run
from fastragen.envs.task.tool_servers import stopping_servers
from fastragen.errors import Interrupted
from fastragen.run.folder import as_logged
from fastragen.startup.entry import configure, without_transformers_bars
from fastragen.terminal import outliving_the_terminal
from fastragen.trainer import Callback, run_to_the_end

Source = Mapping[str, Any] | str | os.PathLike[str] | Config
Overrides = Mapping[str, Any] | None

_SET_FOR_VLLM = ("RANK", "LOCAL_RANK", "VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_NO_USAGE_STATS", "VLLM_LOGGING_LEVEL")


@dataclass(frozen=True)
class Run:
    """What a finished run leaves."""

    output_dir: Path
    model_dir: Path  # the trained model, or under LoRA its adapter
    reason: str  # why it ended
    metrics: list[dict[str, Any]] = field(repr=False)  # the rows of metrics.jsonl


def train(
    config: Source,
    resume: bool = False,
    *,
    overrides: Overrides = None,
    callback: Callback | None = None,
    from_step: int | None = None,
) -> Run:
    """Train by RL, as `fastragen train` does.

    `config` is a dict, a YAML file or a preset's name, and `overrides` change some of its keys. After each step,
    `callback(metrics, episodes)` is called on rank 0, and may return True to end the run. With `resume`, `from_step`
    goes back to that step's checkpoint.
    """
    return _run(for_reinforcement(_config(config, overrides)), resume, callback, from_step)


def sft(
    config: Source,
    resume: bool = False,
    *,
    overrides: Overrides = None,
    callback: Callback | None = None,
    from_step: int | None = None,
) -> Run:
    """Warm-start a model on `sft.data`, as `fastragen sft` does. The arguments are those of `train`."""
    return _run(for_warm_start(_config(config, overrides)), resume, callback, from_step)


def evaluate(
    config: Source, samples: int | None = None, *, overrides: Overrides = None, base_url: str | None = None
) -> dict[str, Any]:
    """Play the validation tasks with `model.name`, and return what `fastragen eval --json` prints.

    Each is played `samples` times, or else `eval.samples`. With a `base_url`, the model is one that this
    OpenAI-compatible API serves.
    """
    checked = evaluation.with_samples(_config(config, overrides), samples)
    with _as_a_guest(), _ctrl_c_as_usual():
        return evaluation.evaluate(checked, base_url)


def _run(config: Config, resume: bool, callback: Callback | None, from_step: int | None) -> Run:
    if from_step is not None and not (type(from_step) is int and from_step >= 0 and resume):
        raise ValueError(f"from_step must be a step from 0 up, and goes with resume=True, not {from_step!r:.60}")
    if not isinstance(resume, bool):
        raise TypeError(f"resume must be True or False, not {resume!r:.60}. Settings go in overrides={{...}}.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of (metrics, episodes), not {callback!r:.60}")
    folder = Path(config.output_dir).expanduser().absolute()
    with _as_a_guest(), _ctrl_c_as_usual():
        history, ending = run_to_the_end(config, resume, callback, from_step)
    return Run(folder, folder / "model", ending.reason, [as_logged(row) for row in history])


def _config(source: Source, overrides: Overrides) -> Config:
    if isinstance(source, str | os.PathLike):
        values = read_values(os.fspath(source))
    elif isinstance(source, Config):
        values = source.as_given()
    elif isinstance(source, Mapping):
        values = as_config_values(source)
    else:
        raise TypeError(f"config must be a dict, a path or a preset's name, not {source!r:.60}")
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides must be a dict, such as {{'train.steps': 20}}, not {overrides!r:.60}")
    return configure(values, list(_dotted(as_config_values(overrides or {}))))


def _dotted(overrides: dict[str, Any], prefix: str = "") -> Iterator[Override]:
    """Yield each value under its whole key, so that {"train": {"steps": 2}} leaves the rest of `train` as it is."""
    for key, value in overrides.items():
        # Named rewards are replaced together, or else the config's would go on scoring beside them.
        is_reward = str(key).rpartition(".")[2] == "reward"
        if isinstance(value, dict) and value and not is_reward and all(isinstance(inner, str) for inner in value):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@contextmanager
def _ctrl_c_as_usual() -> Iterator[None]:
    """Once an interrupted run has been saved, raise what a program or a notebook expects of Ctrl-C."""
    try:
        yield
    except Interrupted as interruption:
        if interruption.signal == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """Afterwards, restore the calling program's settings and random state, and free the run's memory and servers."""
    with ExitStack() as undo:
        undo.callback(_release_memory)
        undo.enter_context(sharing_for_one_run())
        undo.callback(_set_variables, {name: os.environ.get(name) for name in (*_SET_FOR_VLLM, NO_TRACING)})
        undo.enter_context(stopping_servers())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        # vLLM seeds all three.
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        with torch.inference_mode(False), torch.enable_grad(), without_transformers_bars(), outliving_the_terminal():
            yield


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _release_memory() -> None:
    gc.collect()  # models and optimizers hold cycles
    torch.cuda.empty_cache()
