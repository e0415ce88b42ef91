"""The settings under which each stretch of a run's steps was trained."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from fastragen.config.loading import saved_config
from fastragen.config.schema import Config
from fastragen.errors import UserError, first_line
from fastragen.run import resuming
from fastragen.run.files import write_atomically
from fastragen.run.migrations import unrecorded_settings

SETTINGS_VERSION = 1
SETTINGS_FILE = "settings.jsonl"


class Stretch(NamedTuple):
    first_step: int  # it lasts until the next stretch begins
    config: Config
    line: str  # as the file holds it


class Revisions(NamedTuple):
    """The steps after which a run's settings changed, in the ways that bear on how its metrics are judged."""

    remedied_after: int = 0  # the last change to what is trained, or for how long
    rescaled_after: tuple[int, ...] = ()  # each change to what an episode earns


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
    if not kept or resuming.changed_settings(kept[-1].config, config):
        kept.append(_stretch(step + 1 if step else 0, config.written_out()))
    if superseded := [stretch for stretch in superseded if stretch.line != kept[-1].line]:
        with (run / "settings.superseded.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(stretch.line for stretch in superseded)
    write_atomically(run / SETTINGS_FILE, "".join(stretch.line for stretch in kept))
    changes = {new.first_step - 1: resuming.changed_settings(old.config, new.config) for old, new in pairwise(kept)}
    return Revisions(
        max((after for after, keys in changes.items() if any(map(resuming.may_be_a_remedy, keys))), default=0),
        tuple(after for after, keys in changes.items() if any(map(resuming.rescales_rewards, keys))),
    )


def _stretch(first_step: int, values: dict[str, Any]) -> Stretch:
    line = json.dumps({"version": SETTINGS_VERSION, "first_step": first_step, "config": values}) + "\n"
    return Stretch(first_step, saved_config(values), line)
