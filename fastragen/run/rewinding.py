"""Take a run's folder back to an earlier step, and keep the record of the recoveries that have done so."""

import itertools
import json
import re
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fastragen.config.schema import Config
from fastragen.errors import UserError, first_line
from fastragen.run.files import write_atomically
from fastragen.run.folder import CHAT_TEMPLATE, STARTING_MODEL, read_ending
from fastragen.run.reading import list_checkpoints, read_metrics, read_versioned, step_of
from fastragen.run.resuming import FINGERPRINT, SETTINGS_FILE

VERSION = 1
RECOVERIES = "recoveries.jsonl"
_COPIED = ("config.yaml", SETTINGS_FILE, "metrics.jsonl", RECOVERIES, FINGERPRINT, CHAT_TEMPLATE)
_OF_A_STEP = re.compile(r".*_(\d+)\.jsonl?")


@dataclass(frozen=True)
class Recovery:
    step: int  # at which the harm was found
    back_to: int
    kind: str
    cause: str
    changes: dict[str, list[Any]]  # by key: the old value and the new. There are none if the run gave up.
    abandoned: str  # the folder of the steps that it left, within the run's
    counts: bool = True  # towards `collapse.attempts`, until the user takes over
    applies: bool = True  # on resuming, until the user goes back to before it


def read_recoveries(run: Path) -> list[Recovery]:
    if not (path := run / RECOVERIES).exists():
        return []
    try:
        rows = read_versioned(path, VERSION)
        return [Recovery(**{key: value for key, value in row.items() if key != "version"}) for row in rows]
    except TypeError as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Delete it to go on without its remedies.") from None


def write_recoveries(run: Path, recoveries: list[Recovery]) -> None:
    write_atomically(run / RECOVERIES, "".join(json.dumps({"version": VERSION} | asdict(r)) + "\n" for r in recoveries))


def with_remedies(config: Config, recoveries: list[Recovery]) -> Config:
    """Apply the recoveries' changes again, except to keys that the user has since set to something else."""
    for recovery in recoveries:
        if recovery.applies:
            config = config.overridden({k: new for k, (old, new) in recovery.changes.items() if config.value(k) == old})
    return config


def superseded(recoveries: list[Recovery], from_step: int) -> list[Recovery]:
    return [replace(own, counts=False, applies=False) if own.back_to >= from_step else own for own in recoveries]


def next_abandoned(run: Path) -> str:
    return next(name for number in itertools.count(1) if not (run / (name := f"abandoned/{number:03d}")).exists())


def abandon_after(run: Path, step: int, only_checkpoints: Collection[int | None] | None = None) -> Path | None:
    """Move what the steps after this one have left into a folder that reads as a run. Return it, if there was any.

    If steps are given in `only_checkpoints`, the others' are deleted, except for the last.
    """
    later = [path for path in list_checkpoints(run) if step_of(path) > step]
    logged = run / "metrics.jsonl"
    if not later and not (logged.exists() and any(row["step"] > step for row in read_metrics(run))):
        return None
    models = [path for path in run.glob("model") if read_ending(run)["step"] > step]
    (folder := run / next_abandoned(run)).mkdir(parents=True)
    for name in _COPIED:
        if (run / name).exists():
            shutil.copyfile(run / name, folder / name)
    files = [path for part in ("rollouts", "mi") for path in (run / part).glob("*")]
    files = [path for path in files if (found := _OF_A_STEP.fullmatch(path.name)) and int(found[1]) > step]
    # The newest go first, so that a crash leaves a run that resumes.
    for path in [*models, *reversed(later), *files]:
        (target := folder / path.relative_to(run)).parent.mkdir(exist_ok=True)
        path.rename(target)
    for name, up in (("rollouts/images", "../../.."), (STARTING_MODEL, "../..")):
        if (run / name).exists() and (folder / name).parent.exists():
            (folder / name).symlink_to(f"{up}/{name}")
    for path in list_checkpoints(folder)[:-1]:
        if only_checkpoints is not None and step_of(path) not in only_checkpoints:
            shutil.rmtree(path)
    return folder
