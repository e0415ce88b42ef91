"""The layouts in which data sets hold a conversation, and their ways of saying which replies are to be learnt."""

from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any

from fastragen.data.cells import Cells, is_blank, unpacked
from fastragen.data.messages import Message, Messages, is_broken_chat, is_chat
from fastragen.data.rows import Row
from fastragen.data.tables import Table

IS_LEARNT = "is_learnt"  # a key that each of the assistant's messages is given

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "tool_response": "tool"}
_CALLING_ROLES = ("function_call", "tool_call")
_WEIGHTS = (
    "weight",
    "loss_weight",
    "loss_scale",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
)
_MASKS = ("mask", "masked")  # at true, there is no loss
_PARTIAL_MASKS = ("train_detail", "training_detail")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def read_messages_of(row: Row, nullable: Collection[str]) -> Messages:
    """Return a row's conversation. If it has a column for the reply, all that comes before that is only the prompt."""

    def read(column: str, role: str | None = None) -> Messages:
        if role is not None and not _holds_messages(row.cells[column]) and not is_broken_chat(row.cells[column]):
            return _marked([{"role": role, "content": row.text(column)}], row)
        row.nested(column)  # says so if it is broken JSON
        return _marked(row.messages(column, nullable, _in_usual_layout), row)

    whole = next(filter(row.has, ("messages", "conversations", "conversation")), None)
    before = read(whole) if whole else read("prompt", "user") if row.has("prompt") else []
    reply: Messages = []
    if row.has("chosen") and "rejected" in row.cells:
        reply = read("chosen", "assistant")
        if reply[0]["role"] != "assistant":  # it repeats the prompt
            pairs = zip(reply[:-1], read("rejected", "assistant") if row.has("rejected") else reply, strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) or len(reply) - 1
            before, reply = reply[:shared], reply[shared:]
        elif whole and before[-1]["role"] == "assistant":
            before = before[:-1]
    elif row.has("completion") and not (whole and before[-1]["role"] == "assistant"):
        reply = read("completion", "assistant")
    if not before or not (whole or reply):
        filled = ", ".join(repr(column) for column, cell in row.cells.items() if not is_blank(cell)) or "none"
        raise row.error(
            f"it needs 'messages', or 'prompt' and 'completion'. Its columns with a value are: {filled:.200}."
        )
    if reply:
        before = [message | {IS_LEARNT: False} if IS_LEARNT in message else message for message in before]
    system = row.cells.get("system")
    if isinstance(system, str) and system.strip() and before[0]["role"] not in ("system", "developer"):
        before = [{"role": "system", "content": system}, *before]
    return [*before, *reply]


def undesirable_rows(table: Table) -> Callable[[Row], bool]:
    """Return a function that says if a row's label is false, which in KTO's data marks a reply to avoid.

    A column that has other values too, or that only repeats each reply, names a class.
    """
    column = table.find("kto_tag", "label") or ""
    labelled = [row for row in table.rows if not is_blank(row.cells.get(column))] if column else []
    labels = [str(row.cells[column]).strip().lower() for row in labelled]
    names_a_class = not set(labels) <= _FLAGS.keys() or labels == list(map(_last_text, labelled))
    return lambda row: not names_a_class and bool(column) and _flag(row.cells.get(column)) is False


def _last_text(row: Row) -> str:
    value = unpacked(next((row.cells[name] for name in ("completion", "messages") if row.has(name)), None))
    last = value[-1] if isinstance(value, list) and value else value
    return str(last.get("content") if isinstance(last, dict) else last).strip().lower()


def _flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def _holds_messages(cell: Any) -> bool:
    """Whether a prompt or a reply is given as messages. A text may be one that happens to be JSON."""
    is_listed = not isinstance(cell, str) or cell.lstrip().startswith("[")
    return is_chat(cell) or (is_listed and any(_is_sharegpts(unpacked(item)) for item in _items(cell)))


def _items(cell: Any) -> list[Any]:
    return value if isinstance(value := unpacked(cell), list) else [value]


def _is_sharegpts(message: Any) -> bool:
    return isinstance(message, dict) and "from" in Cells(message) and "value" in Cells(message)


def _in_usual_layout(cell: Any) -> list[Any]:
    """Rewrite ShareGPT's `from` and `value`, and its roles. A call joins any message of the assistant's before it."""
    messages: list[Any] = []
    for item in map(unpacked, _items(cell)):
        if not isinstance(item, dict):
            return _items(cell)
        message = {key.lower(): value for key, value in item.items() if value is not None}
        if "role" not in message and "from" not in message:
            return _items(cell)
        role = str(message.get("role") or message.pop("from", "")).lower()
        message["role"] = _SHAREGPT_ROLES.get(role, role)
        if "value" in message:
            message.setdefault("content", message.pop("value"))
        if message["role"] == "assistant" and _has_a_masked_part(message.get("content")):
            raise ValueError("a part of a message is masked, and only a whole message can be")
        if role in _CALLING_ROLES:
            earlier = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
            calls = [*earlier.get("tool_calls", ()), *_items(message.pop("content", None))]
            message = earlier | message | {"role": "assistant", "tool_calls": calls}
        messages.append(message)
    return messages


def _has_a_masked_part(content: Any) -> bool:
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    return any(_flag(part.get(key)) is False for part in parts for key in _WEIGHTS)


def _marked(messages: Messages, row: Row) -> Messages:
    """Give each of the assistant's messages the key `IS_LEARNT`."""
    of_the_user = next((message for message in messages if message["role"] == "user"), {})
    return [
        message | {IS_LEARNT: _is_learnt(message, of_the_user, f"message {number}", row)}
        if message["role"] == "assistant"
        else message
        for number, message in enumerate(messages, 1)
    ]


def _is_learnt(message: Message, of_the_user: Message, place: str, row: Row) -> bool:
    advice = "A whole reply is learnt, with the 'weight' 1, or it is not, with the 'weight' 0"
    if partial := next(filter(message.get, _PARTIAL_MASKS), None):
        raise row.error(f"{place} has {partial!r}. {advice}.")
    is_learnt = True
    for key in (*_WEIGHTS, *_MASKS):
        if is_blank(value := message.get(key)):
            continue
        if (flag := _flag(value)) is None:
            raise row.error(f"{place} has the {key!r} {value!r:.60}. {advice}.")
        without_loss = key in _MASKS
        if key == "mask":  # some data sets mean the opposite, but the user's message never carries loss
            without_loss = _flag(of_the_user.get(key)) is not False
            if key not in of_the_user and not str(value).strip().isalpha():
                raise row.error(f"{place} has the 'mask' {value!r}, which data sets use both ways. {advice}.")
        is_learnt &= flag != without_loss
    return is_learnt
