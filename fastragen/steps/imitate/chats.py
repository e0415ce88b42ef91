"""Read a row of chat messages, in any of the usual layouts, as a conversation whose replies are learnt or masked."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import takewhile
from typing import Any

from fastragen.data.cells import Cells, is_blank, unpacked
from fastragen.data.images.cells import AddImages
from fastragen.data.messages import (
    Message,
    Messages,
    as_messages,
    is_broken_chat,
    is_chat,
    joined,
    read_tools,
    without_nulls,
)
from fastragen.data.rows import Row
from fastragen.data.tables import Table
from fastragen.episode import ToolCall
from fastragen.errors import UserError
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.protocol import Brief, Draft, ReplyFormat
from fastragen.steps.imitate.transcriber import Exchange, Learnt

_IS_LEARNT = "is_learnt"  # a key that each of the assistant's messages is given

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


def read_chat(row: Row, reply_format: ReplyFormat, brief: Brief, add_images: AddImages) -> tuple[Brief, list[Exchange]]:
    """Return the exchanges up to the last learnt reply. A row's system message and tools replace the task's."""
    chat = reply_format if isinstance(reply_format, ChatFormat) else None
    if chat and not is_blank(listed := row.cells.get("tools")) and listed not in ([], "[]"):
        if (tools := read_tools(listed)) is None:
            raise row.error(f"'tools' must list the tools' JSON schemas, not {listed!r:.60}.")
        brief = replace(brief, tools=tools)
    required = {name for tool in brief.tools for name in _required(tool)}
    messages = as_messages(add_images(row, _messages_of(row, nullable=required)))
    _check_roles(messages, row, has_tools=bool(brief.tools), is_tags=chat is None)
    if messages[0]["role"] in ("system", "developer"):
        brief = replace(brief, instruction="")
    waiting: Messages = []
    exchanges: list[Exchange] = []
    unanswered: Messages = []  # a result, as yet without content, for each call of the latest reply
    for number, message in enumerate(messages, 1):
        if message["role"] == "tool":
            if not unanswered:
                raise row.error(f"message {number} is a tool's result, but no call is waiting for one.")
            waiting.append(unanswered.pop(0) | {key: message[key] for key in ("name", "content") if key in message})
            continue
        if message["role"] != "assistant":
            waiting.append(message)
            unanswered = []
            continue
        draft = _draft(message, reply_format, brief, f"message {number}, the assistant's,", row)
        calls = draft.calls or (_calls_in_text(draft, chat, brief) if chat and brief.tools else ())
        unanswered = [{"role": "tool", "name": call.name} for call in calls]
        if chat and not message[_IS_LEARNT]:  # the template writes it, as it does the earlier turns of any prompt
            written = chat.tools.message(draft.calls) if draft.calls else {}
            waiting.append(
                written | {key: own for key, own in message.items() if key not in (_IS_LEARNT, "tool_calls")}
            )
            for result, call in zip(unanswered, written.get("tool_calls", ()), strict=False):
                result["tool_call_id"] = call["id"]
        else:
            learnt: Learnt = "all" if message[_IS_LEARNT] else "nothing"
            exchanges.append(Exchange(waiting if chat else _merged(waiting), draft, learnt=learnt))
            waiting = []
    if not any(message["role"] == "assistant" for message in messages):
        raise row.error("it has no message of the assistant's to learn from.")
    while exchanges and exchanges[-1].learnt == "nothing":
        exchanges.pop()
    return brief, exchanges


def undesirable_rows(table: Table) -> Callable[[Row], bool]:
    """Return a function that says if a row's label is false, which in KTO's data marks a reply to avoid.

    A column that has other values too, or that only repeats each reply, names a class.
    """
    column = table.find("kto_tag", "label") or ""
    labelled = [row for row in table.rows if not is_blank(row.cells.get(column))] if column else []
    labels = [str(row.cells[column]).strip().lower() for row in labelled]
    names_a_class = not set(labels) <= _FLAGS.keys() or labels == list(map(_last_text, labelled))
    return lambda row: not names_a_class and bool(column) and _flag(row.cells.get(column)) is False


def _messages_of(row: Row, nullable: Collection[str]) -> Messages:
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
        before = [message | {_IS_LEARNT: False} if _IS_LEARNT in message else message for message in before]
    system = row.cells.get("system")
    if isinstance(system, str) and system.strip() and before[0]["role"] not in ("system", "developer"):
        before = [{"role": "system", "content": system}, *before]
    return [*before, *reply]


def _check_roles(messages: Messages, row: Row, has_tools: bool, is_tags: bool) -> None:
    is_asked = False
    for number, message in enumerate(messages, 1):
        role = message["role"]
        if (role == "tool" or message.get("tool_calls")) and not has_tools:
            raise row.error(
                f"message {number} is a tool's call or result, but the task has no tools. Set env.tools, or else "
                "rollout.format=chat with the tools' schemas in a column 'tools'."
            )
        # A later message may be empty, as a task's observation may.
        if role == "user" and not is_asked and not any(said["content"].strip() for said in messages[:number]):
            raise row.error(f"message {number}, the user's, has no 'content'.")
        if role == "assistant":
            is_greeting = not is_tags and not is_asked and not message[_IS_LEARNT]
            is_in_turn = is_greeting or (is_asked and messages[number - 2]["role"] != "assistant")
        else:
            is_in_turn = role in ("user", "tool") or not (is_tags and is_asked)
        if not is_in_turn:
            raise row.error(
                f"message {number} has the role {role!r}. After any system message, the user's and the assistant's "
                "must take turns."
            )
        is_asked |= role == "user"


def _merged(messages: Messages) -> Messages:
    """The tags format has one system message, and one of the user's in a turn."""
    merged = []
    for role, roles in (("system", ("system", "developer")), ("user", ("user",))):
        if texts := [message["content"] for message in messages if message["role"] in roles]:
            merged.append({"role": role, "content": joined(texts, "\n\n")})
    return merged


def _draft(message: Message, reply_format: ReplyFormat, brief: Brief, place: str, row: Row) -> Draft:
    reasoning, answer = reply_format.read_message(message["content"])
    apart = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if not all(isinstance(function["arguments"], dict) for function in functions):
        raise row.error(f"{place} has a call whose arguments are not a JSON object.")
    calls = [ToolCall(function["name"], _own_arguments(function, brief)) for function in functions]
    if not answer.strip() and not calls and message[_IS_LEARNT]:
        raise row.error(f"{place} holds no answer.")
    draft = Draft(reasoning or str(apart or ""), [answer] if answer.strip() else [], calls)
    if calls:  # now, and not in the middle of the run
        try:
            reply_format.write([], draft)
        except UserError as error:
            raise row.error(f"{place} cannot be written. {error}") from None
    return draft


def _own_arguments(function: dict[str, Any], brief: Brief) -> dict[str, Any]:
    """Return a call's arguments. A null that its tool does not take shows that the data was once in Parquet."""
    arguments = function["arguments"]
    tool = next((tool for tool in brief.tools if _part(tool, "function").get("name") == function["name"]), None)
    if tool is None:
        return arguments
    takes = _part(tool, "function", "parameters", "properties") or _part(tool, "function", "parameters")
    is_filled_in = any(value is None and name not in takes for name, value in arguments.items())
    return without_nulls(arguments, but=_required(tool)) if is_filled_in else arguments


def _required(tool: dict[str, Any]) -> list[str]:
    names = _part(tool, "function", "parameters").get("required")
    return list(map(str, names)) if isinstance(names, list) else []


def _part(schema: Any, *path: str) -> dict[str, Any]:
    """Return the object that these keys lead to, or an empty one."""
    for key in path:
        schema = schema[key] if isinstance(schema.get(key), dict) else {}
    return schema


def _calls_in_text(draft: Draft, chat: ChatFormat, brief: Brief) -> list[ToolCall]:
    """Return the calls that a message spells out in the model's own syntax."""
    if not chat.tools.syntax.regions("\n".join(draft.actions)):
        return []
    return chat.parse([], chat.write([], draft), brief).calls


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
    """Give each of the assistant's messages the key `_IS_LEARNT`."""
    of_the_user = next((message for message in messages if message["role"] == "user"), {})
    return [
        message | {_IS_LEARNT: _is_learnt(message, of_the_user, f"message {number}", row)}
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
