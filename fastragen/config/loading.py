"""Read a config: a YAML file or a preset, then dotted overrides, then the schema."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from fastragen.config.algorithms import ALGORITHMS
from fastragen.config.objects import copy_containers
from fastragen.config.schema import Config
from fastragen.config.storing import SAVED
from fastragen.config.validation import validated
from fastragen.config.variables import fill_in_saved, read_environment
from fastragen.config.yaml_text import dump_yaml, parse_yaml
from fastragen.errors import UserError, suggest
from fastragen.redaction import forget_short_secrets, redacted, redacted_command

PAPER_TASKS = ("sokoban", "frozen_lake", "countdown", "math", "search", "webshop", "code")
_PRESETS = files("fastragen.config") / "presets"

Override = tuple[str, Any]  # a dotted key, and its value

_LARGEST_FILE = 2**20
_NAMES = ("output_dir", "model.name", "env.name")  # an override of these is taken as typed, even `1.10`
_NEEDS_REASONING = {"rollout": ("think_budget",), "collapse": ("every", "alarm", "window", "attempts")}


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """Load a file or a preset, and apply overrides such as `train.steps=20`."""
    return build_config(read_values(source), [parse_override(override) for override in overrides])


def load_saved_config(path: Path) -> Config:
    """Load a run's config in order to read the run, which takes neither its secrets nor the environment."""
    return saved_config(read_values(str(path)))


def saved_config(values: dict[str, Any]) -> Config:
    """Build a config from the keys that a run saved, with the variables that were saved beside them."""
    values = dict(values)
    variables = values.pop("variables", {})
    return validated(Config, fill_in_saved(values, variables), context=SAVED)


def read_values(source: str) -> dict[str, Any]:
    """Return the keys of a file or a preset, unchecked."""
    values = parse_yaml(_read(source), source)
    if not isinstance(values, dict):
        raise UserError(
            f"{source} must hold keys such as model and env. `fastragen init quickstart` prints an example."
        )
    return values


def parse_override(override: str) -> Override:
    path, equals, text = override.partition("=")
    if not equals or not all(path.split(".")):
        shown = redacted_command(override)
        raise UserError(f"{shown!r} is not an override. Write key.path=value, such as train.steps=20.")
    return path, text if path in _NAMES else parse_yaml(text, f"The value of {path}")


def build_config(values: dict[str, Any], overrides: Sequence[Override] = ()) -> Config:
    """Write the overrides into `values`, read the environment, and check the result."""
    forget_short_secrets()
    overridden: dict[str, Any] = {}
    for path, value in overrides:
        _apply(values, path, value)
        _apply(overridden, path, copy_containers(value))
    if _holds(overridden, "rollout", "think") and overridden["rollout"]["think"] is False:
        _drop(_NEEDS_REASONING, values, overridden)
    if _holds(overridden, "train", "steps"):
        if overridden["train"].get("epochs") is not None:
            raise UserError("train.epochs decides the number of steps. Give that or train.steps.")
        _drop({"train": ("epochs",)}, values, overridden)
    values.pop("variables", None)  # a saved config's record of what they held
    values, references = read_environment(values)
    config = validated(Config, values)
    config.note_references(references)
    return config


def dump_config(config: Config) -> str:
    """Return the config as YAML, with every key written out, and without its secrets."""
    return dump_yaml(config.written_out())


def preset_names() -> list[str]:
    stored = sorted(entry.name.removesuffix(".yaml") for entry in _PRESETS.iterdir() if entry.name.endswith(".yaml"))
    return stored + [f"{task}-{algorithm}" for task in PAPER_TASKS for algorithm in ALGORITHMS]


def preset_text(name: str) -> str:
    """Return a preset's YAML, with its comments."""
    if name not in preset_names():
        raise UserError(f"There is no preset named {name!r}. {suggest(name, preset_names())}")
    task, _, algorithm = name.partition("-")
    if algorithm not in ALGORITHMS:
        return (_PRESETS / f"{name}.yaml").read_text(encoding="utf-8")
    section = (_PRESETS / "algorithms" / f"{algorithm}.yaml").read_text(encoding="utf-8")
    text = re.sub(r"^algorithm:\n(  .*\n)+", section, preset_text(task), flags=re.M)
    return text.replace(f"runs/{task}", f"runs/{name}")


def _read(source: str) -> str | bytes:
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return _read_file(path)
    if source in preset_names():
        return preset_text(source)
    if (path / "config.yaml").is_file():
        raise UserError(f"{source} is a folder. Give the YAML file, {path / 'config.yaml'}.")
    if path.is_dir():
        raise UserError(f"{source} is a folder. Give a YAML file or a preset; for a model, add model.name={source}.")
    raise UserError(
        f"There is no config file or preset named {source!r}. {suggest(source, preset_names())} "
        "`fastragen init quickstart > config.yaml` writes a config to start from."
    )


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if len(content) > _LARGEST_FILE:
        raise UserError(f"{path} is larger than the limit of {_LARGEST_FILE >> 20} MiB, so it cannot be a config.")
    return content


def _holds(values: dict[str, Any], section: str, key: str) -> bool:
    return isinstance(values.get(section), dict) and key in values[section]


def _drop(unwanted: Mapping[str, Sequence[str]], values: dict[str, Any], overridden: dict[str, Any]) -> None:
    """Let an override win over the file's settings that contradict it, but not over another override."""
    for section, keys in unwanted.items():
        for key in keys:
            if _holds(values, section, key) and not _holds(overridden, section, key):
                del values[section][key]


def _apply(values: dict, path: str, value: Any) -> None:
    """Set a dotted key. Within a list, a part of the key is a position, from 0."""
    names = path.split(".")
    holder: Any = values
    for depth, name in enumerate(names):
        slot: Any = int(name) if isinstance(holder, list) else name
        if depth == len(names) - 1:
            holder[slot] = value
            return
        section = holder[slot] if isinstance(holder, list) else holder.get(slot)
        following = names[depth + 1]
        if section is None:
            section = {}
        elif _is_a_bare_reward(section, names[: depth + 1]) and following in ("weight", "kwargs", "success"):
            section = {"function": section}
        if isinstance(section, list) and following not in map(str, range(len(section))):
            raise UserError(f"Cannot set {path}: {name} is a list, whose positions are 0 to {len(section) - 1}.")
        if not isinstance(section, dict | list):
            raise UserError(f"Cannot set {path}: {name} holds {redacted({name: section})[name]!r}, not keys.")
        holder[slot] = section.copy()  # a YAML alias may share it
        holder = holder[slot]


def _is_a_bare_reward(value: Any, names: list[str]) -> bool:
    """Whether a reward is given as its function alone, with no options beside it."""
    return names[0] == "env" and "reward" in names[-2:] and (isinstance(value, str) or callable(value))
