"""Read a row of chat messages as a conversation in a reply format."""

from dataclasses import replace
from itertools import groupby

from fastragen.data.cells import is_blank
from fastragen.data.image_cells import AddImages
from fastragen.data.images import joined
from fastragen.data.messages import Message, Messages, as_messages, is_chat, read_tools
from fastragen.data.rows import Row
from fastragen.episode import ToolCall
from fastragen.errors import UserError
from fastragen.rollout.demonstrations.transcriber import Exchange
from fastragen.rollout.formats import Brief, Draft, ReplyFormat


def read_chat(row: Row, reply_format: ReplyFormat, brief: Brief, add_images: AddImages) -> tuple[Brief, list[Exchange]]:
    """A row's own system message and tools replace the task's. What follows the last reply teaches nothing."""
    messages = _with_results_in_order(as_messages(add_images(row, _messages(row))))
    is_tags = reply_format.name == "tags"
    if messages[0]["role"] in ("system", "developer"):
        brief = replace(brief, instruction="")
    if not is_tags and not is_blank(listed := row.cells.get("tools")) and listed not in ([], "[]"):
        if (tools := read_tools(listed)) is None:
            raise row.error(f"'tools' must list the tools' JSON schemas, not {listed!r:.60}.")
        brief = replace(brief, tools=tools)
    waiting: Messages = []
    exchanges: list[Exchange] = []
    for number, message in enumerate(messages, 1):
        role = message["role"]
        if (role == "tool" or message.get("tool_calls")) and not brief.tools:
            raise row.error(
                f"message {number} is a tool's call or result, but the task has no tools. Set env.tools, or else "
                "rollout.format=chat with the tools' schemas in a column 'tools'."
            )
        is_first_prompt = not exchanges and not any(earlier["role"] == "user" for earlier in waiting)
        # A later message may be empty, as a task's observation may.
        if role == "user" and is_first_prompt and not any(said["content"].strip() for said in [*waiting, message]):
            raise row.error(f"message {number}, the user's, has no 'content'.")
        if role == "assistant" and waiting and not is_first_prompt:
            draft = _draft(message, reply_format, f"message {number}, the assistant's,", row)
            exchanges.append(Exchange(_merged(waiting) if is_tags else waiting, draft))
            waiting = []
        elif role == "tool":
            waiting.append(_result(message, waiting, exchanges, f"message {number}", row))
        elif role == "user" or (role != "assistant" and (is_first_prompt or not is_tags)):
            waiting.append(message)
        else:
            raise row.error(
                f"message {number} has the role {role!r}. After any system message, the user's and the assistant's "
                "must take turns."
            )
    if not exchanges:
        raise row.error("it has no message of the assistant's to learn from.")
    return brief, exchanges


def _with_results_in_order(messages: Messages) -> Messages:
    """Put parallel calls' results in the order of the calls, where ids say which belongs to which."""
    ordered: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())] if are_results and ordered else []
        own = list(run)
        if all(message.get("tool_call_id", "") in ids for message in own):
            own.sort(key=lambda message: ids.index(message["tool_call_id"]))
        ordered += own
    return ordered


def _merged(messages: Messages) -> Messages:
    """The tags format has one system message, and one of the user's in a turn."""
    merged = []
    for role, roles in (("system", ("system", "developer")), ("user", ("user",))):
        if texts := [message["content"] for message in messages if message["role"] in roles]:
            merged.append({"role": role, "content": joined(texts, "\n\n")})
    return merged


def _draft(message: Message, reply_format: ReplyFormat, place: str, row: Row) -> Draft:
    reasoning, answer = reply_format.read_message(message["content"])
    apart = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if not all(isinstance(function["arguments"], dict) for function in functions):
        raise row.error(f"{place} has a call whose arguments are not a JSON object.")
    calls = [ToolCall(function["name"], function["arguments"]) for function in functions]
    if not answer.strip() and not calls:
        raise row.error(f"{place} holds no answer.")
    draft = Draft(reasoning or str(apart or ""), [answer] if answer.strip() else [], calls)
    if calls:  # now, and not in the middle of the run
        try:
            reply_format.write([], draft)
        except UserError as error:
            raise row.error(f"{place} cannot be written. {error}") from None
    return draft


def _result(message: Message, waiting: Messages, exchanges: list[Exchange], place: str, row: Row) -> Message:
    """Return a tool's result with the tool's name, which data sets often leave to the order of the calls."""
    calls = exchanges[-1].reply.calls if exchanges else ()
    if len(waiting) >= len(calls) or any(earlier["role"] != "tool" for earlier in waiting):
        raise row.error(f"{place} is a tool's result, but no call is waiting for one.")
    return {"role": "tool", "name": message.get("name") or calls[len(waiting)].name, "content": message["content"]}


def _messages(row: Row) -> Messages:
    """Read a column `messages`, or else `prompt` and `completion`, each of which is messages or text."""
    if row.has("messages"):
        row.nested("messages")  # says so if it is broken JSON
        return row.messages("messages")
    if row.has("prompt") and row.has("completion"):
        return [*_side(row, "prompt", "user"), *_side(row, "completion", "assistant")]
    filled = ", ".join(repr(column) for column, cell in row.cells.items() if not is_blank(cell)) or "none"
    raise row.error(f"it needs 'messages', or 'prompt' and 'completion'. Its columns with a value are: {filled:.200}.")


def _side(row: Row, column: str, role: str) -> Messages:
    return row.messages(column) if is_chat(row.cells[column]) else [{"role": role, "content": row.text(column)}]
