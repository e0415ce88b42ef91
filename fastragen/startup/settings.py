"""Build the config of a command or a call, from its source and its overrides."""

from collections.abc import Sequence
from typing import Any

from fastragen.config.loading import Override, build_config
from fastragen.config.schema import Config
from fastragen.envs.task.mixture import without_leftovers


def configure(values: dict[str, Any], overrides: Sequence[Override]) -> Config:
    """If an override changes the task, the old one's options do not get in the way."""
    config = build_config(values, overrides)
    keys = [path.split(".") for path, _ in overrides]
    if ["env", "name"] not in keys or ["env"] in keys:
        return config
    overridden = {key[1] for key in keys if key[0] == "env"}
    inherited = (config.env.model_extra or {}).keys() - overridden
    return config.model_copy(update={"env": without_leftovers(config.env, inherited)})
