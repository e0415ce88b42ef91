"""Demonstrations from files: chat messages, or the rollouts that a run has saved."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fastragen.config.schema import Config, SftConfig
from fastragen.data.files import read_rows
from fastragen.data.images.cells import ImageCells
from fastragen.data.images.pictures import Picture
from fastragen.data.messages import Messages, as_messages, pictures_of
from fastragen.data.rows import Row
from fastragen.data.tables import Table, read_table
from fastragen.envs.task.data import digest_of
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode
from fastragen.errors import ImageError, UserError
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.formats.protocol import Brief, ReplyFormat
from fastragen.rollout.formats.template import said
from fastragen.rollout.instance import TaskInstance
from fastragen.rollout.prompts import brief_for, format_for
from fastragen.steps.imitate.chats import read_chat, undesirable_rows
from fastragen.steps.imitate.held_out import Shown, asking_held_out
from fastragen.steps.imitate.saved import (
    as_exchanges,
    can_be_imitated,
    has_branches,
    is_in_own_tokens,
    learnt_of_turns,
    read_episode,
    with_loss_on,
)
from fastragen.steps.imitate.transcriber import Conversation, Transcriber

logger = logging.getLogger(__name__)

# Why an episode is left out.
_FAILED = "their task or agent failed, or a reply held no answer or a call that could not be read"
_CUT_OFF = "all their replies were cut off (one that was then closed for the model counts with sft.only_successes)"
_MASKED = "all their replies are masked"
_UNDESIRABLE = "their label is false (rename that column if it names a class)"
_HELD_OUT = "they ask a validation question, which must not be trained on"


class _Lesson(NamedTuple):
    """A demonstration, and what it shows the model, which is compared with validation's questions."""

    item: Episode | Conversation
    shown: Shown


class Recorded:
    """The demonstrations in `sft.data`, without those that must not be learnt."""

    def __init__(
        self, config: Config, tasks: dict[str, LoadedTask], formats: Formats, transcriber: Transcriber
    ) -> None:
        assert config.sft.data is not None
        self.config = config
        self.tasks = tasks
        self.transcriber = transcriber
        self.formats = formats
        self._setting = cache(self._setting_of)
        table = _read(config.sft.data, config.sft)
        self.digest = digest_of(sorted(row.cells.items()) for row in table.rows)
        if config.sft.only_successes:
            table = _successes(table)
        is_of_a_run = all(map(table.find, ("tokens", "sampled", "turns")))
        self._add_images = ImageCells(table, False if is_of_a_run else config.sft.image_column).add_to
        self._is_undesirable = undesirable_rows(table)
        found = table.each(self._read_rollout if is_of_a_run else self._read_chat)
        lessons = [lesson for lesson in found if isinstance(lesson, _Lesson)]
        self.pictures: Sequence[Picture] = [own for lesson in lessons for own in pictures_of(lesson.shown.messages)]
        leaks = asking_held_out([lesson.shown for lesson in lessons], tasks.values(), config)
        self.items = [lesson.item for number, lesson in enumerate(lessons) if number not in leaks]
        reasons = Counter([*(reason for reason in found if isinstance(reason, str)), *[_HELD_OUT] * len(leaks)])
        if not self.items:
            raise UserError(f"No episode in {table.source} can be imitated: {'; or '.join(reasons)}.")
        for reason, count in reasons.items():
            logger.warning("%d of the %d episodes in %s are left out: %s.", count, len(found), table.source, reason)
        self.count = len(self.items)
        self._epoch = -1
        self._order: list[int] = []

    def for_step(self, step: int) -> list[Episode]:
        """Each epoch has an order of its own. A step runs on from one into the next."""
        size = min(self.config.train.mini_batch, len(self.items))
        episodes = []
        for group in range(size):
            epoch, place = divmod((step - 1) * size + group, len(self.items))
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = self.config.rng("sft", epoch).sample(range(len(self.items)), len(self.items))
            item = self.items[self._order[place]]
            if isinstance(item, Episode):
                episodes.append(replace(item, group=group))
            else:
                episodes.append(self.transcriber.episode(item, group))
        return episodes

    def _read_chat(self, row: Row) -> _Lesson | str:
        """Return what a row teaches, or else why it is left out."""
        if self._is_undesirable(row):
            return _UNDESIRABLE
        label = self._label(row)
        reply_format, brief = self._setting(label)
        brief, exchanges = read_chat(row, reply_format, brief, self._add_images)
        if not exchanges:
            return _MASKED
        conversation = _checked(Conversation(reply_format, brief, exchanges, label), row)
        shown: Messages = []
        for exchange in exchanges:
            shown += [*as_messages(exchange.observation), said("assistant", "\n".join(exchange.reply.actions))]
        return _Lesson(conversation, Shown(shown[:-1], row))

    def _read_rollout(self, row: Row) -> _Lesson | str:
        """Return the episode as it was sampled, or why it is left out.

        If its token ids are of another model or format, return its text.
        """
        episode = read_episode(row)
        if not can_be_imitated(episode):
            return _FAILED
        label = self._label(row)
        reply_format, brief = self._setting(label)
        if episode.tools and reply_format.name == "tags":
            raise row.error("it was played with tools, but the task has none. Set env.tools, or rollout.format=chat.")
        learnt = learnt_of_turns(episode, row, reply_format, is_vouched_for=self.config.sft.only_successes)
        if set(learnt) == {"nothing"}:
            return _CUT_OFF
        later = [turn.observation for turn in episode.turns[bool(episode.messages) :]]
        # A warm start saves its demonstrations too, with log-probs of 0 and a seed that means nothing.
        seed = episode.seed if any(episode.logprobs) else None
        shown = Shown([*episode.messages, *(said("user", text) for text in later)], row, seed)
        if is_in_own_tokens(episode, reply_format, self.transcriber.context):
            return _Lesson(replace(with_loss_on(episode, learnt), task=label, kept=False, logprob_gap=None), shown)
        if has_branches(episode):
            raise row.error("an agent's episode of several conversations can teach only a model with its tokenizer.")
        brief, exchanges = as_exchanges(episode, brief, learnt)
        conversation = Conversation(reply_format, brief, exchanges, label, episode.seed, episode.success)
        return _Lesson(_checked(conversation, row), shown)

    def _label(self, row: Row) -> str:
        """Return the task that a row belongs to, whose instruction and number of actions its prompt states."""
        if len(self.tasks) == 1:
            return next(iter(self.tasks))
        label = row.cells.get("task")
        if not isinstance(label, str) or label not in self.tasks:
            raise row.error(f"in a mixture, its 'task' must be one of {', '.join(self.tasks)}, not {label!r:.60}.")
        return label

    def _setting_of(self, label: str) -> tuple[ReplyFormat, Brief]:
        """Return the format that RL will use for a task, and the instruction and tools that it will show."""
        task = self.tasks[label]
        with closing(TaskInstance(task, 0, "train", self.config.rollout.env_timeout)) as instance:
            return format_for(instance, self.formats), brief_for(instance, task, self.config.rollout)


def _checked(conversation: Conversation, row: Row) -> Conversation:
    """Refuse images that cannot be shown now, and not in the step that comes to them."""
    pictures = [picture for exchange in conversation.exchanges for picture in pictures_of(exchange.observation)]
    if pictures and (images := conversation.reply_format.template.images) is not None:
        images.require("sft.data has images (unless sft.image_column=false)")
        try:
            images.check_count(len(pictures))
            for picture in pictures:
                _ = picture.digest
        except ImageError as error:
            raise row.error(str(error)) from None
    return conversation


def _read(source: str, options: SftConfig) -> Table:
    """Read a run's training rollouts, or else any table."""
    path = Path(source).expanduser()
    is_run = (path / "metrics.jsonl").exists()
    files = sorted((path / "rollouts" if is_run else path).glob("train_[0-9]*.jsonl"))
    if is_run and not files:
        raise UserError(f"sft.data: the run in {source} has saved no training rollouts. See rollout.save_every.")
    if files:
        return Table(source, list(chain.from_iterable(map(read_rows, files))), bool(options.skip_bad_rows), "sft")
    return read_table(source, options.subset, options.split, options.skip_bad_rows, section="sft")


def _successes(table: Table) -> Table:
    if table.find("success") is None:
        raise UserError(f"sft.only_successes needs a column 'success' in {table.source}, which has {table.listing()}.")
    rows = [row for row in table.rows if row.flag("success")]
    if not rows:
        raise UserError(f"No episode in {table.source} succeeded. Set sft.only_successes=false, or give other data.")
    return replace(table, rows=rows)
