"""What both the command line and the Python functions do first: build the config, and hide transformers' bars.

Importing this is quick, so that a mistake in a config is reported before torch is loaded.
"""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastragen.config.loading import Override, build_config
from fastragen.config.schema import Config
from fastragen.envs.task.mixture import without_leftovers


def configure(values: dict[str, Any], overrides: Sequence[Override]) -> Config:
    """Build a config. If an override changes the task, drop the old task's options that the new one does not take."""
    config = build_config(values, overrides)
    keys = [path.split(".") for path, _ in overrides]
    if ["env", "name"] not in keys or ["env"] in keys:
        return config
    overridden = {key[1] for key in keys if key[0] == "env"}
    inherited = (config.env.model_extra or {}).keys() - overridden
    return config.model_copy(update={"env": without_leftovers(config.env, inherited)})


@contextmanager
def without_transformers_bars() -> Iterator[None]:
    """Hide the bars for loading and saving weights. On a terminal, that of a download still shows."""
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
    from transformers.utils import logging as transformers_logging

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
