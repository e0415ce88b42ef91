"""What may change when a run is resumed, and the record of the settings and the data that its steps were trained on."""

import json
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from fastragen.config.loading import saved_config
from fastragen.config.schema import Config
from fastragen.config.storing import by_key
from fastragen.errors import UserError, first_line
from fastragen.redaction import without_commands, without_secret_settings
from fastragen.run.files import write_atomically
from fastragen.run.migrations import unrecorded_settings

DATA_VERSION = SETTINGS_VERSION = 1
SETTINGS_FILE = "settings.jsonl"
DATA_FILE = "data.json"
FINGERPRINT = "base_model.json"  # checksums of the starting model, in a run's folder and in an adapter's

# These cannot change on resuming, as the weights, the tasks or the meaning of the metrics would change with them.
_FIXED = re.compile(r"model\.name|env\..*|algorithm\.name|lora\.(rank|alpha|targets)|vision\.train|seed|convention")
_TASK_OPTION = re.compile(r"env\.(?:tasks\.(?P<label>[^.]+)\.)?(?P<option>[^.]+)")
_HOW_A_SERVICE_IS_REACHED = re.compile(
    r"env\.(.+\.)?((base_|api_|server_)?url|api_base|endpoint|host|port|timeout|(max_)?retries|token_variable|blocking)"
    r"|env\.(tasks\.[^.]+\.)?tools\.\d+\.(headers\..+|start_timeout)"
)
_REWARD_SCALE = re.compile(
    r"env\.(tasks\.[^.]+\.)?(reward\.((?!kwargs\.)[^.]+\.)?weight|limit_reward)|rollout\.invalid_penalty"
)
_SAYS_WHAT_WAS_INFERRED = re.compile(r"env\.(tasks\.[^.]+\.)?(question_column|reward\.((?!kwargs\.)[^.]+\.)?success)")
# These say where a run is kept and how it uses its machine, which a job script may set anew at each start.
_LOGISTICS = re.compile(
    r"(log|checkpoint|parallel)\..*|model\.device|rollout\.(save_every|drafts|gpu_memory|tensor_parallel|vllm.*)"
    r"|env\.(.+\.)?(data|val_data|corpus)"
)
_FROM_THE_ENVIRONMENT = re.compile(r"\S*\$\{\w+\}\S*")
_OF_SAMPLING = {"rollout.temperature", "rollout.top_p", "rollout.top_k"}
_WHERE_ITS_DATA_IS = ("data", "val_data", "corpus")
SFT_LABEL = "sft.data"  # no task's label has a dot
IMAGES_SUFFIX = "/images"  # behind a label, for the files that its rows name
_KEYS_OF_LABELS = {"": "env", SFT_LABEL: SFT_LABEL}

Changes = dict[str, tuple[Any, Any]]  # by key: the old value and the new
Digests = dict[str, str]  # of each task's data, by its label


class Stretch(NamedTuple):
    """Consecutive steps of a run that were trained under the same settings."""

    first_step: int  # it lasts until the next stretch begins
    config: Config
    line: str  # as the file holds it


class Revisions(NamedTuple):
    """The steps after which a run's settings changed, in the ways that bear on how its metrics are judged."""

    remedied_after: int = 0  # the last change to what is trained, or for how long
    rescaled_after: tuple[int, ...] = ()  # each change to what an episode earns
    retempered_after: tuple[int, ...] = ()  # each change to the sampling, which entropy follows


def read_stretches(run: Path) -> list[Stretch]:
    """Return the run's stretches, of which there is at least one."""
    path = run / SETTINGS_FILE
    if not path.exists():
        return [_stretch(0, unrecorded_settings(run))]
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        if (version := max(row["version"] for row in rows)) == SETTINGS_VERSION:
            return [_stretch(int(row["first_step"]), dict(row["config"])) for row in rows]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Delete it to go by config.yaml alone.") from None
    raise UserError(f"{path} has format version {version}, which needs a newer fastragen.")


def record_stretch(run: Path, earlier: list[Stretch], config: Config, step: int) -> Revisions:
    """Record that the steps after `step` get these settings. Earlier settings for them are superseded."""
    kept = [stretch for stretch in earlier if stretch.first_step <= step] if step else []
    superseded = earlier[len(kept) :]
    if not kept or changed_settings(kept[-1].config, config):
        kept.append(_stretch(step + 1 if step else 0, config.written_out()))
    if superseded := [stretch for stretch in superseded if stretch.line != kept[-1].line]:
        with (run / "settings.superseded.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(stretch.line for stretch in superseded)
    write_atomically(run / SETTINGS_FILE, "".join(stretch.line for stretch in kept))
    changes = {new.first_step - 1: changed_settings(old.config, new.config) for old, new in pairwise(kept)}
    return Revisions(
        max((after for after, keys in changes.items() if any(map(may_be_a_remedy, keys))), default=0),
        tuple(after for after, keys in changes.items() if any(map(rescales_rewards, keys))),
        tuple(after for after, keys in changes.items() if _OF_SAMPLING & set(keys)),
    )


def changed_settings(old: Config, new: Config) -> Changes:
    """Compare two configs, apart from their secrets and their folders."""
    before = _settings(old)
    after = _settings(new)
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def describe_change(key: str, old: Any, new: Any) -> str:
    return f"{key} changes." if _holds_a_command(key, old, new) else f"{key} changes from {old!r} to {new!r}."


def rescales_rewards(key: str) -> bool:
    """Whether returns from before and after a change of this key cannot be compared."""
    return bool(_REWARD_SCALE.fullmatch(key))


def may_be_a_remedy(key: str) -> bool:
    """Whether a change of this key is reason to give a run that was stopped early another chance."""
    return not (_LOGISTICS.fullmatch(key) or _HOW_A_SERVICE_IS_REACHED.fullmatch(key))


def check_settings(changes: Changes, run: Path) -> None:
    """Refuse a change that would make it another run. Data may move, if a digest can show that it is the same."""
    if "sft.data" in changes and None in changes["sft.data"]:
        command = "train" if changes["sft.data"][0] is None else "sft"
        raise UserError(f"The run in {run} was made by `fastragen {command}`, and only that can resume it.")
    for key, (old, new) in changes.items():
        if not _FIXED.fullmatch(key) or _HOW_A_SERVICE_IS_REACHED.fullmatch(key) or rescales_rewards(key):
            continue
        if key == "model.name" and (run / FINGERPRINT).exists():  # which is checked as the model is loaded
            continue
        if old is None and _SAYS_WHAT_WAS_INFERRED.fullmatch(key):
            continue
        match = _TASK_OPTION.fullmatch(key)
        if match and match["option"] in _WHERE_ITS_DATA_IS and (match["label"] or "") in saved_digests(run):
            continue
        # What such a variable held was not saved, so the value may well be the same.
        if None not in (old, new) and any(_FROM_THE_ENVIRONMENT.fullmatch(str(value)) for value in (old, new)):
            continue
        if _holds_a_command(key, old, new):
            raise UserError(f"{key} is not the one in {run / 'config.yaml'}, and cannot change with --resume.")
        raise UserError(f"{key} was {old!r} in {run}, and cannot become {new!r} with --resume.")


def describe_new_data(digests: Digests, run: Path) -> str | None:
    """Say which tasks' data differs from what the run was last trained on, if any does."""
    differing = (label for label, digest in saved_digests(run).items() if digests.get(label) != digest)
    changed = dict.fromkeys(label.removesuffix(IMAGES_SUFFIX) for label in differing)
    if not changed:
        return None
    keys = " and ".join(_KEYS_OF_LABELS.get(label, f"env.tasks.{label}") for label in changed)
    return (
        f"The data of {keys} has changed since {run} was last trained. With other rows or image files, "
        "validation asks other questions, so its figures cannot be compared, and training may repeat tasks."
    )


def digests_text(digests: Digests) -> str:
    return json.dumps({"version": DATA_VERSION, "sha256": digests}) + "\n"


def saved_digests(run: Path) -> Digests:
    """Return what the run recorded of its data. A run whose tasks have no data set has recorded nothing."""
    path = run / DATA_FILE
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_bytes())
        version = saved["version"]
        digests = dict(saved["sha256"]) if version == DATA_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Delete it to resume without that check.") from None
    if version != DATA_VERSION:
        raise UserError(f"{path} has format version {version}, which needs a newer fastragen.")
    return digests


def _stretch(first_step: int, values: dict[str, Any]) -> Stretch:
    line = json.dumps({"version": SETTINGS_VERSION, "first_step": first_step, "config": values}) + "\n"
    return Stretch(first_step, saved_config(values), line)


def _holds_a_command(key: str, *values: Any) -> bool:
    named = [{key.rpartition(".")[2]: value} for value in values]
    return without_commands(named) != named


def _settings(config: Config) -> dict[str, Any]:
    values = config.comparable()
    env = values["env"]
    tasks = env["tasks"].values() if env["name"] == "mixture" and isinstance(env.get("tasks"), dict) else [env]
    for task in tasks:
        if isinstance(task, dict) and task.get("reward"):
            task["reward"] = _rewards_in_full(task["reward"])
        if isinstance(task, dict) and task.get("tools"):
            task["tools"] = _servers_by_position(task["tools"])
    del values["output_dir"]
    return {key: value for key, value in by_key(without_secret_settings(values)).items() if value != {}}


def _servers_by_position(given: Any) -> Any:
    """Give the options of any MCP servers keys of their own, so that a URL may change while the other tools may not."""
    tools = given if isinstance(given, list) else [given]
    if not any(isinstance(tool, dict) and "mcp" in tool for tool in tools):
        return given
    by_position = {}
    for position, tool in enumerate(tools):
        has_url = isinstance(tool, dict) and re.match("https?://", str(tool.get("mcp")))
        by_position[str(position)] = tool | {"mcp": "a URL", "url": tool["mcp"]} if has_url else tool
    return by_position


def _rewards_in_full(given: Any) -> dict[str, Any]:
    """Return each reward's options by its name or else its position, however briefly the config gives them.

    The options of a lone reward without a name are returned as they are, as its keys are written that way.
    """
    if not isinstance(given, dict) or given.keys() & {"function", "factory"}:
        given = dict(enumerate(given if isinstance(given, list) else [given]))
    rewards: dict[str, Any] = {}
    for position, (name, own) in enumerate(item for item in given.items() if item[1] is not None):
        options = own if isinstance(own, dict) else {"function": own}
        rewards[str(name)] = {"weight": 1, "is_first": position == 0} | options  # the first decides success
        with suppress(ValueError, TypeError):  # a variable gives text
            rewards[str(name)]["weight"] = float(options.get("weight", 1))
    return rewards["0"] if list(rewards) == ["0"] else rewards
