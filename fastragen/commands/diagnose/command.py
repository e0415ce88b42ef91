"""Stream the rollouts into both halves of the diagnosis."""

import hashlib
import logging
from collections import defaultdict
from typing import Any

from fastragen.commands.diagnose.files import find_files
from fastragen.commands.diagnose.formats import Rollout, parse
from fastragen.commands.diagnose.grouping import SharedPrompts
from fastragen.commands.diagnose.options import Options
from fastragen.commands.diagnose.rewards import Group, reward_picture
from fastragen.commands.diagnose.sampling import Sampler
from fastragen.data.files import read_rows
from fastragen.data.rows import Row
from fastragen.errors import UserError

logger = logging.getLogger(__name__)

VERSION = 1


def diagnose(options: Options) -> dict[str, Any]:
    tally = _read(options)
    if (task_id := tally.shared_prompts.task_id()) is not None:
        logger.warning(
            "Rollouts with one prompt differ in %r, which is taken for their task's id. --group names another field.",
            task_id,
        )
        tally = _read(options, task_id)
    tally.check()
    result: dict[str, Any] = {"version": VERSION, "format": ", ".join(tally.formats), "rollouts": tally.count}
    result |= {"steps": len(tally.steps), "missing_rewards": tally.unrewarded, "verdict": "not measured"}
    if tally.groups:
        result["reward_fields"] = list(tally.reward_fields)
        result |= reward_picture(tally.groups, options.top_p, options.convention)
    if options.model is not None:
        from fastragen.commands.diagnose.information import measure

        logger.warning(
            "MI is valid only if %s is the model that sampled these rollouts, before it was trained on them.",
            options.model,
        )
        chosen = tally.sampler.chosen()
        result |= {"measured_steps": sorted({rollout.step for rollout in chosen})} | measure(chosen, options)
    return result


def _read(options: Options, task_id: str | None = None) -> "_Tally":
    tally = _Tally(options)
    for file in find_files(options.path):
        for row in read_rows(file, is_log=True):
            for part, rollout in parse(row, options.fields, task_id):
                tally.add(part, rollout)
    return tally


class _Tally:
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
