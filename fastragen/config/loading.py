"""Read a config: a YAML file or a preset, then dotted overrides, then the schema."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from fastragen.config.objects import copy_containers
from fastragen.config.schema import ALGORITHMS, SAVED, Config
from fastragen.config.validation import validated
from fastragen.config.variables import fill_in_saved, read_environment
from fastragen.errors import UserError, suggest
from fastragen.redaction import forget_short_secrets, redacted, redacted_command

PAPER_TASKS = ("sokoban", "frozen_lake", "countdown", "math", "search", "webshop", "code")
_PRESETS = files("fastragen.config") / "presets"

Override = tuple[str, Any]  # a dotted key, and its value

_LARGEST_FILE = 2**20
_NAMES = ("output_dir", "model.name", "env.name")  # an override of these is taken as typed, even `1.10`
_NEEDS_REASONING = {"rollout": ("think_budget",), "collapse": ("every", "alarm", "window")}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"{key.value!r} is already set on line {lines[key.value]}; merge the two"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    """Read an integer in base 10. YAML 1.1 would read 0100 as 64, and 1:30 as 90."""
    if ":" in node.value:
        return node.value
    return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_Loader` would read as numbers."""


for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


def parse_yaml(source: str | bytes, origin: str) -> Any:
    """Parse YAML, with errors that name its `origin`. PyYAML decodes bytes itself, as UTF-8 or UTF-16."""
    try:
        return yaml.load(source, _Loader)
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":  # it was decoded, and holds a character that YAML forbids
            raise UserError(f"{origin} is not valid YAML: {error}") from None
        number = len(source[: error.position + 1].splitlines())
        raise UserError(f"{origin}, line {number}, is not valid UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {_explained(str(error.problem))}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {_explained(str(error))}") from None


def _explained(problem: str) -> str:
    """Add the likely fix. PyYAML quotes a value that begins with * or !, which may be a password, so that is cut."""
    problem = re.sub(r"""(alias|anchor|tag|handle|:) ['"].*""", r"\1", problem).rstrip(":")
    if "'\\t'" in problem:
        return f"{problem}. Indent with spaces, not tabs."
    if problem.endswith(("alias", "tag", "handle", "got '{'")):
        return f"{problem}. Put the value in quotes if it is text that begins with * or !, or holds ${{NAME}}."
    return f"{problem}."


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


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


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """Load a file or a preset, and apply overrides such as `train.steps=20`."""
    return build_config(read_values(source), [parse_override(override) for override in overrides])


def load_saved_config(path: Path) -> Config:
    """Load a run's config in order to read the run, which takes neither its secrets nor the environment."""
    return saved_config(read_values(str(path)))


def saved_config(values: dict[str, Any]) -> Config:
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
