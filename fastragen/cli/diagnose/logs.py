"""Read any trainer's logged rollouts into one form."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastragen.collapse.reasoning import TAGS
from fastragen.data.cells import fold, is_blank, key_of
from fastragen.data.files import format_of
from fastragen.data.images.saved import with_images
from fastragen.data.messages import Message, Messages, is_chat, pictures_of, read_messages, read_tools
from fastragen.data.rows import Row
from fastragen.episode import ROLLOUTS_VERSION
from fastragen.errors import UserError, suggest
from fastragen.run.migrations import current_episode

_GROUP_IDS = ("uid", "group_id")
_TASK_IDS = ("example_id", "task_id", "problem_id", "question_id", "prompt_id")
POSSIBLE_TASK_IDS = ("id", "instance_id")  # some logs number their tasks with these, and others their rollouts
EXPECTED_ANSWERS = ("gts", "ground_truth", "answer")
_VERL_ROW = re.compile(r"^([0-9a-f-]{36})_\d+_\d+$")  # its v1 trainer logs the group's UUID, a rollout and an output

_REWARDS = ("reward", "score")
_STEPS = ("step", "global_step", "gen_step")
_ADVANTAGES = ("advantage", "advantages")
_TOOLS = ("tools", "tool_defs", "oai_tools", "info.oai_tools")
_PAIRS = {
    "verl": ("input", "output"),
    "TRL": ("prompt", "completion"),
    "prompt and response": ("prompt", "response"),
    "messages and completion": ("messages", "completion"),
}
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}  # as a CSV file holds them


class Exchange(NamedTuple):
    """A prompt and the reply to it. Our own rollouts have token ids, and in `reply` only the reasoning."""

    prompt: str | Messages | list[int]
    reply: str | list[int]
    text: str = ""  # what those token ids should decode to the start of
    tools: list[dict[str, Any]] | None = None  # the definitions that the prompt showed
    calls: list[dict[str, Any]] | None = None  # the reply's tool calls
    opening: Sequence[int] = ()  # the token ids between the prompt and the reasoning


@dataclass(frozen=True)
class Rollout:
    format: str
    step: int
    group: str
    reward: float | None
    exchanges: list[Exchange]
    task: str = ""
    reward_fields: tuple[str, ...] = ("return",)
    advantage: float | None = None  # TRL's, if the reward is a guess at which columns to add
    clues: dict[str, str] = field(default_factory=dict)  # fields that may tell apart the tasks of one prompt


@dataclass(frozen=True)
class Fields:
    """Names chosen by the user. A dot reaches into an object."""

    prompt: str | None = None
    reply: str | None = None
    group: str | None = None
    step: str | None = None
    rewards: dict[str, float] = field(default_factory=dict)  # each with its weight
    tags: tuple[str, str] = TAGS


@dataclass(frozen=True)
class Options:
    """The command's flags, once they have been checked."""

    path: Path
    model: str | None
    fields: Fields
    step: int | str | None
    task: str | None
    turns: str
    prompts: int
    samples: int
    temperature: float
    top_p: float
    convention: str


class _Layout(NamedTuple):
    format: str
    prompt: str
    reply: str | None  # None if the prompt's messages hold the replies


def parse(row: Row, fields: Fields, task_id: str | None = None) -> list[tuple[Row, Rollout | None]]:
    """Read a row's rollouts, each with its own part of the row. None stands for an episode that failed.

    `task_id` is a field to take for the task's id, beside the usual ones.
    """
    row.check()
    ours = {"version", "turns", "tokens"} <= row.cells.keys()
    if ours and fields != Fields():
        raise row.error("this is fastragen's own rollout, whose fields and tags cannot be chosen. Leave those out.")
    try:
        if ours:
            return [(row, _ours(row))]
        layout = _layout(row, fields)
        rows = [row]
        if layout.reply is not None and _is_batch(row.cells[layout.reply]):
            rows = _split_batch(row, layout.prompt, layout.reply, list(fields.rewards) or _present(row, _REWARDS))
            if layout.format == "TRL" and _present(row, _STEPS):
                layout = layout._replace(format="ms-swift")
        elif layout.format == "TRL" and row.has("example_id") and not row.has("advantage"):
            layout = layout._replace(format="verifiers")
        return [(part, _foreign(part, layout, fields, task_id)) for part in rows]
    except UserError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise row.error(f"this is not a rollout in a known form ({type(error).__name__}: {error}).") from None


def _ours(row: Row) -> Rollout | None:
    cells = row.cells
    if cells["version"] != ROLLOUTS_VERSION:
        raise row.error(f"format version {cells['version']} needs a newer fastragen.")
    if cells["error"] is not None or not cells["turns"]:
        return None
    if not cells["tokens"]:
        raise row.error("this is an outside model's episode, which has no tokens to diagnose.")
    cells = current_episode(cells)
    tokens = with_images(cells, row.folder)["tokens"] if cells.get("images") else cells["tokens"]
    exchanges = []
    for turn in cells["turns"]:
        prompt = tokens[turn["context"] : turn["start"]]
        reply = tokens[turn["start"] : turn["reasoning_end"]]
        offset = turn["reasoning_offset"]
        exchanges.append(Exchange(prompt, reply[offset:], turn["reply"], opening=reply[:offset]))
    group = f"{cells['split']} {cells['group']} {cells['seed']}"
    return Rollout("fastragen", cells["step"], group, _number(row, "return"), exchanges, cells["task"])


def _layout(row: Row, fields: Fields) -> _Layout:
    messages = None if fields.prompt or fields.reply else row.cells.get("messages")
    if not is_blank(messages) and not _is_batch(messages):
        is_only_prompt = row.has("completion") and read_messages(messages)[-1]["role"] == "user"
        if not is_only_prompt:
            return _Layout("chat messages", "messages", None)
    for name, usual in _PAIRS.items():
        keys = fields.prompt or usual[0], fields.reply or usual[1]
        if all(key in row.cells for key in keys):
            return _Layout(name if tuple(map(fold, keys)) == usual else " and ".join(keys), *keys)
    raise row.error(
        f"there is no prompt and reply among its fields: {', '.join(row.cells)}. Name them with --prompt and --reply."
    )


def _is_batch(replies: Any) -> bool:
    """Whether a reply's field holds the replies of several rollouts, and not the messages of one."""
    return isinstance(replies, list) and not is_chat(replies) and any(isinstance(item, str | list) for item in replies)


def _split_batch(row: Row, prompt: str, reply: str, rewards: list[str]) -> list[Row]:
    """Return a row for each reply. A field that is not a list of as many entries is shared by all of them."""
    count = len(row.cells[reply])

    def is_column(value: Any) -> bool:
        return isinstance(value, list) and len(value) == count and not is_chat(value)

    def entry(value: Any, index: int) -> Any:
        if isinstance(value, dict):
            return {key: entry(inner, index) for key, inner in value.items()}
        return value[index] if is_column(value) else value

    lists = [prompt] if _is_batch(row.cells[prompt]) else []
    for name in [*lists, *rewards]:
        if name in row.cells and not is_column(row.cells[name]):
            raise row.error(f"{reply!r} lists {count} replies, so {name!r} must list as many entries.")
    return [Row(row.source, f"{row.place}, entry {index + 1}", entry(row.cells, index)) for index in range(count)]


def _foreign(row: Row, layout: _Layout, fields: Fields, task_id: str | None) -> Rollout | None:
    if layout.reply is not None and row.cells[layout.reply] == []:
        return None  # as verifiers logs a rollout that failed before its first reply
    exchanges = _exchanges(row, layout, fields.tags)
    if not exchanges:
        raise row.error("there is no assistant's message.")
    clues: dict[str, str] = {}
    if fields.group:
        group = _required(row, fields.group, "--group")
    else:
        group, clues = _group_of(row, exchanges[0].prompt, layout.format == "verl", task_id)
    guessed = [] if fields.rewards else _reward_functions(row, layout)
    weights = fields.rewards or dict.fromkeys(guessed or _present(row, _REWARDS), 1.0)
    advantage = _present(row, _ADVANTAGES) if len(guessed) > 1 else []
    return Rollout(
        layout.format,
        _step(row, fields),
        json.dumps(group, sort_keys=True, default=str),
        _reward(row, weights, may_abstain=layout.format in ("TRL", "ms-swift", "verifiers")),
        exchanges,
        reward_fields=tuple(weights),
        advantage=_number(row, advantage[0]) if advantage else None,
        clues=clues,
    )


def _present(row: Row, usual: tuple[str, ...]) -> list[str]:
    """Return a list of the first of these fields that the row has, as the row spells it, or an empty one."""
    return [key for name in usual if (key := key_of(row.cells, name)) is not None][:1]


def _group_of(row: Row, prompt: Any, is_verl: bool, task_id: str | None) -> tuple[Any, dict[str, str]]:
    """Return what a rollout's group goes by. If that is only its prompt, also return the fields that may tell more.

    `task_id` is one more field to take for the task's id.
    """
    if (group := _first_value(row, _GROUP_IDS)) is not None:
        return (_VERL_ROW.sub(r"\1", group) if is_verl and isinstance(group, str) else group), {}
    if (task := _first_value(row, _TASK_IDS if task_id is None else (*_TASK_IDS, task_id))) is not None:
        return [str(task), prompt], {}  # with the prompt, since each data set numbers its tasks from 0
    values = {name: row.cells.get(name) for name in (*POSSIBLE_TASK_IDS, *EXPECTED_ANSWERS)}
    return prompt, {name: json.dumps(value, default=str) for name, value in values.items() if not is_blank(value)}


def _first_value(row: Row, names: tuple[str, ...]) -> Any:
    return next((value for value in map(row.cells.get, names) if not is_blank(value)), None)


def _step(row: Row, fields: Fields) -> int:
    if fields.step:
        _required(row, fields.step, "--step-field")
    name = fields.step or [*_present(row, _STEPS), "step"][0]
    step = _number(row, name) or 0
    if step != int(step):
        raise row.error(f"{name!r} must be a whole number, not {step}.")
    return int(step)


def _reward_functions(row: Row, layout: _Layout) -> list[str]:
    """Guess the columns that TRL and ms-swift log for their reward functions.

    Only a column's type tells those from whatever else was logged, so TRL's count in its own Parquet files alone.
    """
    others: tuple[str, ...]
    if layout.format == "TRL" and "advantage" in row.cells and format_of(Path(row.source)) == ".parquet":
        others = _ADVANTAGES
    elif layout.format == "ms-swift" and "reward" not in row.cells:
        others = (*_ADVANTAGES, "entropy", "solution")
    else:
        return []
    known = {key_of(row.cells, name) for name in (*others, *_STEPS)}
    return [key for key, value in row.cells.items() if isinstance(value, float) and key not in known]


def _reward(row: Row, weights: dict[str, float], may_abstain: bool) -> float | None:
    """Read a row's reward.

    TRL skips a reward function that gives None. A column that is not there at all is a mistake.
    """
    parts = []
    for key, weight in weights.items():
        if (value := _number(row, key)) is not None:
            parts.append(weight * value)
        elif not (may_abstain and key in row.cells):
            return None
    # Rounded to what fp32 holds, so that equal sums of different parts do not look like variance.
    return round(math.fsum(parts), 6 if len(weights) > 1 else 12) if parts else None


def _exchanges(row: Row, layout: _Layout, tags: tuple[str, str]) -> list[Exchange]:
    prompt = row.as_written(layout.prompt)
    replies: Messages = []
    if layout.reply is not None:
        reply = row.as_written(layout.reply)
        if not prompt or reply is None:  # empty prompts would all pass for one group
            raise row.error(f"{layout.reply if prompt else layout.prompt!r} is empty. Remove this rollout.")
        is_text = isinstance(reply, str | int | float) and not is_chat(reply)
        replies = [{"role": "assistant", "content": str(reply)}] if is_text else read_messages(reply)
        if isinstance(prompt, str) and not is_chat(prompt):
            return [Exchange(prompt, _said(replies[0], tags), calls=replies[0].get("tool_calls"))]
    messages = read_messages(prompt)
    first = len(messages) if replies else 1
    messages += replies
    if pictures_of(messages):
        raise row.error("its messages hold an image. Those can be diagnosed only in fastragen's own rollouts.")
    tools = next(filter(None, (read_tools(row.cells.get(name)) for name in _TOOLS)), None)
    return [
        Exchange(messages[:index], _said(message, tags), tools=tools, calls=message.get("tool_calls"))
        for index, message in enumerate(messages)
        if index >= first and message["role"] == "assistant"
    ]


def _said(message: Message, tags: tuple[str, str]) -> str:
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return (f"{tags[0]}{reasoning}{tags[1]}" if reasoning else "") + message["content"]


def _required(row: Row, key: str, option: str) -> Any:
    if is_blank(value := row.cells.get(key)):
        advice = "Remove this rollout." if key in row.cells else suggest(key, row.cells)
        raise row.error(f"there is no {key!r}, which {option} names. {advice}")
    return value


def _number(row: Row, key: str) -> float | None:
    value: Any = row.cells.get(key)
    if is_blank(value):
        return None
    if isinstance(value, str) and value.lower() in _TRUTH_VALUES:
        return _TRUTH_VALUES[value.lower()]
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise row.error(f"{key!r} must be a number such as -1234.5, not {value!r:.60}.") from None
    return number if math.isfinite(number) else None
