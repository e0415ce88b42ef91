"""Go through the rollouts: count them, sum up each group's rewards, and keep a sample to measure MI on."""

import hashlib
import logging
import random
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path

from fastragen.cli.diagnose.logs import EXPECTED_ANSWERS, POSSIBLE_TASK_IDS, Options, Rollout, parse
from fastragen.cli.diagnose.rewards import Group
from fastragen.data.files import FORMATS, format_of, read_rows
from fastragen.data.rows import Row
from fastragen.errors import UserError

logger = logging.getLogger(__name__)

_ENOUGH_PROMPTS = 4
_MOST_COMPARED = 50_000  # rollouts in which to look for a field that tells tasks apart


def read_tally(options: Options) -> "Tally":
    """Read the rollouts. If a field turns out to be their task's id, read them again and group them by it."""
    tally = _read(options)
    if (task_id := tally.shared_prompts.task_id()) is not None:
        logger.warning(
            "Rollouts with one prompt differ in %r, which is taken for their task's id. --group names another field.",
            task_id,
        )
        tally = _read(options, task_id)
    tally.check()
    return tally


class Tally:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.sampler = Sampler(options.prompts, options.samples, prefer_latest=options.step != "all")
        self.shared_prompts = SharedPrompts()
        self.groups: dict[tuple[int, bytes], Group] = defaultdict(Group)
        self.count = self.unrewarded = self.failed = 0
        self.first_unrewarded: Row | None = None
        self.formats: dict[str, None] = {}
        self.reward_fields: dict[str, None] = {}
        self.steps: set[int] = set()
        self.tasks: set[str] = set()

    def add(self, row: Row, rollout: Rollout | None) -> None:
        if rollout is None:
            self.failed += 1
            return
        if self.options.step not in (None, "all", rollout.step) or self.options.task not in (None, rollout.task):
            return
        self.count += 1
        self.formats[rollout.format] = None
        self.steps.add(rollout.step)
        self.tasks.add(rollout.task)
        digest = hashlib.blake2b(f"{rollout.step} {rollout.group}".encode(), digest_size=16).digest()
        self.sampler.add(rollout, digest)
        self.shared_prompts.add(rollout.step, digest, rollout.clues)
        if rollout.reward is None:
            self.unrewarded += 1
            self.first_unrewarded = self.first_unrewarded or row
        else:
            self.reward_fields |= dict.fromkeys(rollout.reward_fields)
            self.groups[rollout.step, digest].add(rollout.reward, rollout.advantage)

    def check(self) -> None:
        """Raise or warn about anything in the rollouts that would make a figure mislead."""
        options = self.options
        groups = self.groups.values()
        if not self.count:
            narrowed = "" if options.step is None and options.task is None else " of that --step or --task"
            raise UserError(f"{options.path} holds no usable rollouts{narrowed}.")
        if len(self.tasks) > 1 and options.model is not None:
            raise UserError(
                "Across a mixture's tasks, even one template for each would show a high MI. "
                f"Choose one with --task: {', '.join(sorted(self.tasks))}."
            )
        if self.failed:
            logger.warning("%d episodes failed in their task or had no turn, and are left out.", self.failed)
        if (row := self.first_unrewarded) is not None:
            message = (
                f"{self.unrewarded} of {self.count} rollouts have no reward, or one that is not finite. The first is "
                f"{row.source}, {row.place}, with the fields {', '.join(row.cells)}. --reward names the field."
            )
            if not groups and options.model is None:
                raise UserError(message)
            logger.warning("%s They are left out of the reward figures.", message)
        if alone := sum(group.count == 1 for group in groups):
            logger.warning(
                "%d of %d groups have a single rollout, so no variance, and are left out of those figures. A group is "
                "the rollouts of one prompt and task id in one step, unless --group names a field.",
                *(alone, len(groups)),
            )
        if (answer := self.shared_prompts.varying_answer()) is not None:
            logger.warning(
                "Rollouts with one prompt count as one group, but differ in %r. If they played different tasks, name "
                "a field that tells those apart with --group.",
                answer,
            )
        if any(group.contradicts_advantages for group in groups):
            logger.warning(
                "The sum of %s does not give the logged advantages. If it is not the reward that was trained on, name "
                "the columns and their weights, as in --reward accuracy --reward format=0.5. Otherwise two groups of "
                "one step share a prompt, as when an evaluation is logged too, and count as one here.",
                ", ".join(self.reward_fields),
            )


class Sampler:
    """Keeps the groups that rank highest by step and then by hash, and a uniform sample of each one's rollouts.

    A group's rank never changes, so its rollouts need not be adjacent in the files.
    """

    def __init__(self, prompts: int, samples: int, prefer_latest: bool) -> None:
        self.prompts = prompts
        self.samples = samples
        self.prefer_latest = prefer_latest
        self.rng = random.Random(0)
        self._groups: dict[tuple[int, bytes], list[Rollout]] = {}
        self._seen: dict[tuple[int, bytes], int] = {}

    def add(self, rollout: Rollout, digest: bytes) -> None:
        rank = rollout.step * self.prefer_latest, digest
        kept = self._groups.setdefault(rank, [])
        self._seen[rank] = self._seen.get(rank, 0) + 1
        if len(kept) < self.samples:
            kept.append(rollout)
        elif (slot := self.rng.randrange(self._seen[rank])) < self.samples:
            kept[slot] = rollout
        if len(self._groups) > self.prompts:
            del self._seen[lowest := min(self._groups)], self._groups[lowest]

    def chosen(self) -> list[Rollout]:
        """Return the latest step's rollouts, with earlier steps' only while there are too few prompts to compare."""
        chosen: list[Rollout] = []
        for step in sorted({step for step, _ in self._groups}, reverse=True):
            if _count_prompts(chosen) < _ENOUGH_PROMPTS:
                chosen += [rollout for (own, _), kept in self._groups.items() if own == step for rollout in kept]
        return chosen


class SharedPrompts:
    """Looks, in a log's first rollouts, for signs that those with one prompt played different tasks."""

    def __init__(self) -> None:
        self._count = 0
        self._values: dict[tuple[str, Hashable], int] = {}  # a field's first value in each group, as its hash
        self._groups: dict[tuple[str, int, int], Hashable] = {}  # the first group with each value, in each step
        self._varying: set[str] = set()  # fields that differ within a group
        self._repeating: set[str] = set()  # fields with a value that comes again in its group
        self._crossing: set[str] = set()  # fields with a value that two groups of one step have

    def add(self, step: int, group: Hashable, clues: dict[str, str]) -> None:
        self._count += 1
        if self._count > _MOST_COMPARED:
            return
        for name, text in clues.items():
            value = hash(text)
            if self._values.setdefault((name, group), value) != value:
                self._varying.add(name)
            if (name, step, value) not in self._groups:
                self._groups[name, step, value] = group
            elif self._groups[name, step, value] == group:
                self._repeating.add(name)
            else:
                self._crossing.add(name)

    def task_id(self) -> str | None:
        """Return a field that splits a prompt's rollouts as a task's id would: each value repeats, with one prompt."""
        splitting = (self._varying & self._repeating) - self._crossing
        return next((name for name in POSSIBLE_TASK_IDS if name in splitting), None)

    def varying_answer(self) -> str | None:
        return next((name for name in EXPECTED_ANSWERS if name in self._varying), None)


def _read(options: Options, task_id: str | None = None) -> Tally:
    tally = Tally(options)
    for file in _find_files(options.path):
        for row in read_rows(file, is_log=True):
            for part, rollout in parse(row, options.fields, task_id):
                tally.add(part, rollout)
    return tally


def _find_files(path: Path) -> list[Path]:
    """Return the file at `path`, or the likeliest rollout files in that folder."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [path]
    folder = next((inner for name in ("rollouts", "completions") if (inner := path / name).is_dir()), path)
    files = [file for file in folder.iterdir() if format_of(file) in FORMATS and not file.name.startswith(".")]
    if folder / "completions.jsonl" in files:  # ms-swift keeps its metrics beside that
        files = [file for file in files if file.name != "logging.jsonl"]
    # Validation has one episode of each task, and beside logs, a plain .json or .csv file is seldom one.
    for preferred in (r"train_\d+\.jsonl", r".*\.(jsonl|ndjson|parquet)(\.gz)?"):
        files = [file for file in files if re.fullmatch(preferred, file.name, re.I)] or files
    if not files or (path / "metrics.jsonl") in files:
        raise UserError(f"{path} holds no rollouts. They are files that end in {', '.join(FORMATS)}.")
    return sorted(files)


def _count_prompts(rollouts: Iterable[Rollout]) -> int:
    return len({str(rollout.exchanges[0].prompt) for rollout in rollouts})
