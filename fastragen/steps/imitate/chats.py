"""Read a row of chat messages as a conversation in a reply format."""

from dataclasses import replace
from typing import Any

from fastragen.data.cells import is_blank
from fastragen.data.images.cells import AddImages
from fastragen.data.messages import Message, Messages, as_messages, joined, read_tools, without_nulls
from fastragen.data.rows import Row
from fastragen.episode import ToolCall
from fastragen.errors import UserError
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.protocol import Brief, Draft, ReplyFormat
from fastragen.steps.imitate.layouts import IS_LEARNT, read_messages_of
from fastragen.steps.imitate.transcriber import Exchange, Learnt


def read_chat(row: Row, reply_format: ReplyFormat, brief: Brief, add_images: AddImages) -> tuple[Brief, list[Exchange]]:
    """Return the exchanges up to the last learnt reply. A row's system message and tools replace the task's."""
    chat = reply_format if isinstance(reply_format, ChatFormat) else None
    if chat and not is_blank(listed := row.cells.get("tools")) and listed not in ([], "[]"):
        if (tools := read_tools(listed)) is None:
            raise row.error(f"'tools' must list the tools' JSON schemas, not {listed!r:.60}.")
        brief = replace(brief, tools=tools)
    required = {name for tool in brief.tools for name in _required(tool)}
    messages = as_messages(add_images(row, read_messages_of(row, nullable=required)))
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
        if chat and not message[IS_LEARNT]:  # the template writes it, as it does the earlier turns of any prompt
            written = chat.tools.message(draft.calls) if draft.calls else {}
            waiting.append(written | {key: own for key, own in message.items() if key not in (IS_LEARNT, "tool_calls")})
            for result, call in zip(unanswered, written.get("tool_calls", ()), strict=False):
                result["tool_call_id"] = call["id"]
        else:
            learnt: Learnt = "all" if message[IS_LEARNT] else "nothing"
            exchanges.append(Exchange(waiting if chat else _merged(waiting), draft, learnt=learnt))
            waiting = []
    if not any(message["role"] == "assistant" for message in messages):
        raise row.error("it has no message of the assistant's to learn from.")
    while exchanges and exchanges[-1].learnt == "nothing":
        exchanges.pop()
    return brief, exchanges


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
            is_greeting = not is_tags and not is_asked and not message[IS_LEARNT]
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
    if not answer.strip() and not calls and message[IS_LEARNT]:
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
