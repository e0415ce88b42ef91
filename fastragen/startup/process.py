"""What a command changes in its process, and puts back afterwards."""

import gc
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from transformers.utils import logging as transformers_logging

from fastragen.envs.agent.running import NO_TRACING
from fastragen.terminal import outliving_the_terminal

_SET_FOR_VLLM = ("RANK", "LOCAL_RANK", "VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_NO_USAGE_STATS", "VLLM_LOGGING_LEVEL")


@contextmanager
def without_transformers_bars() -> Iterator[None]:
    """Hide the bars for loading and saving weights. On a terminal, that of a download still shows."""
    had_bars = transformers_logging.is_progress_bar_enabled()
    had_hub_bars = not are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):  # that a variable of the Hub's overrules this
        transformers_logging.disable_progress_bar()  # and with them the Hub's
        if had_hub_bars and sys.stderr.isatty():
            enable_progress_bars()
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):
            if had_bars:
                transformers_logging.enable_progress_bar()
            (enable_progress_bars if had_hub_bars else disable_progress_bars)()


@contextmanager
def as_a_guest() -> Iterator[None]:
    """Run inside someone else's program, which gets back its settings, its random state and the run's memory."""
    with ExitStack() as undo:
        undo.callback(_release_memory)
        undo.callback(_set_variables, {name: os.environ.get(name) for name in (*_SET_FOR_VLLM, NO_TRACING)})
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
