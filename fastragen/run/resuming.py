"""What may differ between a run and its continuation."""

import json
import re
from pathlib import Path
from typing import Any

from fastragen.config import Config
from fastragen.errors import UserError, first_line

DATA_VERSION = 1
DATA_FILE = "data.json"

# With another value for one of these it would be another run: other weights, tasks or meanings of the metrics.
_FIXED = re.compile(r"model\.name|env\..*|algorithm\.name|lora\.(rank|alpha|targets)|vision\.train|seed|convention")
_TASK_OPTION = re.compile(r"env\.(?:tasks\.(?P<label>[^.]+)\.)?(?P<option>[^.]+)")
_HOW_A_TASK_IS_REACHED = ("url", "timeout", "retries", "token_variable", "blocking", "host")
_WHERE_ITS_DATA_IS = ("data", "val_data", "corpus")
SFT_LABEL = "sft.data"  # no task's label has a dot
IMAGES_SUFFIX = "/images"  # behind a label, for the files that its rows name
_KEYS_OF_LABELS = {"": "env", SFT_LABEL: SFT_LABEL}

Changes = dict[str, tuple[Any, Any]]  # by key: the old value and the new
Digests = dict[str, str]  # of each task's data, by its label


def changed_settings(old: Config, new: Config) -> Changes:
    before = old.by_key()
    after = new.by_key()
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def check_settings(changes: Changes, run: Path) -> None:
    """Refuse a change that would make it another run. Data may move, if a digest can show that it is the same."""
    if "sft.data" in changes and None in changes["sft.data"]:
        command = "train" if changes["sft.data"][0] is None else "sft"
        raise UserError(f"The run in {run} was made by `fastragen {command}`, and only that can resume it.")
    for key, (old, new) in changes.items():
        if match := _TASK_OPTION.fullmatch(key):
            has_digest = (match["label"] or "") in saved_digests(run)
            if match["option"] in _HOW_A_TASK_IS_REACHED or (match["option"] in _WHERE_ITS_DATA_IS and has_digest):
                continue
        if _FIXED.fullmatch(key):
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
