"""Answer an agent's calls from an outside model.

The agent still calls our endpoint. So it has the same limits and sampling as in training, its calls are recorded, and
it is never given the outside key.
"""

import json
import secrets
import time
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from fastragen.data.messages import Messages
from fastragen.episode import Episode, ToolCall
from fastragen.rollout.endpoint.protocol import ANY_OBJECT, Answer, Json, Query, Refusal
from fastragen.rollout.endpoint.session import Call, Session
from fastragen.rollout.formats.protocol import Brief, Reply
from fastragen.rollout.outside.asking import Asked, Asker
from fastragen.rollout.runtime.failures import Failure
from fastragen.rollout.runtime.waits import Wait


class TextHistory:
    """An agent's calls, in the order of their arrival, and the episode that they make."""

    def __init__(self) -> None:
        self.replies: dict[Call, tuple[Asked, Reply] | None] = {}
        self.awaited: dict[str, tuple[ToolCall, float]] = {}  # by id, each call with no result yet, and its time

    def note_results(self, messages: Messages) -> None:
        for message in messages:
            if message["role"] == "tool" and (awaited := self.awaited.pop(str(message.get("tool_call_id")), None)):
                call, since = awaited
                call.result, call.seconds = message["content"], time.perf_counter() - since

    def fill(self, episode: Episode) -> None:
        """Make a turn of each reply that the agent has seen."""
        for call, answered in self.replies.items():
            if answered is not None and call.is_delivered:
                episode.messages = episode.messages or call.query.messages
                answered[0].append_to(episode, answered[1], call.query.messages)


class Forwarder:
    """Does for an outside model what an `Answerer` does for a local one."""

    def __init__(self, episode: Episode, session: Session, asker: Asker) -> None:
        self.episode = episode
        self.session = session
        self.asker = asker
        self.history = TextHistory()
        self.is_out_of_context = False  # in the latest call
        self.failure: Failure | None = None  # of a request, for which neither the agent nor the model is to blame

    def answer(self, call: Call) -> Generator[Wait, Any, None]:
        query = call.query
        if not self.session.is_open:
            return
        if query.wants_logprobs or not query.replies:
            call.answer.set_exception(Refusal("Log-probs and counts of tokens need a local model, not --base-url."))
            return
        for option in query.notices:
            notice = f"The agent's option {option!r:.60} is not passed on, as training would not follow it."
            self.asker.notices.once_in_a_run(notice, f"option {option}")
        self.episode.tools += [tool for tool in query.tools if tool not in self.episode.tools]
        self.history.note_results(query.messages)
        self.history.replies[call] = None
        asked = yield from self.asker.ask(query.messages, query.tools, query.max_tokens, _demands_of(query))
        if not self.session.is_open:
            return
        self.is_out_of_context = asked is None
        if asked is None:
            self.episode.out_of_context = True
            message = "The messages are over this model's maximum context length."
            call.answer.set_exception(Refusal(message, "context_length_exceeded", "messages"))
        elif isinstance(asked, Failure):
            self.failure = asked
            call.answer.set_exception(Refusal(asked.cause))
        else:
            call.answer.set_result(self._finish(call, asked))

    def _finish(self, call: Call, asked: Asked) -> Answer:
        reply, stop = self._read(asked, call.query)
        self.history.replies[call] = asked, reply
        calls = []
        for own, sent in zip(reply.calls, asked.said.calls, strict=False):
            if own.failure != "malformed":
                name = sent.get("id") or secrets.token_hex(5)[:9]
                self.history.awaited[name] = own, time.perf_counter()
                calls.append({"id": name, "name": own.name, "arguments": json.dumps(own.arguments, ensure_ascii=False)})
        usage = asked.said.usage
        return Answer(
            content=reply.content or "",
            reasoning=reply.thought,
            calls=calls,
            is_cut_off=asked.said.is_cut_off,
            prompt_tokens=0 if usage is None else usage.prompt_tokens,
            stop=stop,
            reply_tokens=0 if usage is None else usage.completion_tokens,
        )

    def _read(self, asked: Asked, query: Query) -> tuple[Reply, str | None]:
        """Parse a reply, and find any stop text. A server would look for that in the reasoning too."""
        reply, _ = self.asker.reply_format.parse(asked.said, Brief(tools=query.tools))
        content = reply.content or ""
        if any(call.failure == "malformed" for call in reply.calls):  # it all stays text, as for a local model
            content = "\n".join(filter(None, [content, *(json.dumps(own["function"]) for own in asked.said.calls)]))
            reply = replace(reply, content=content, actions=[content], calls=[ToolCall("", {}, "", "malformed")])
        if stop := min((own for own in query.stop if own in content), key=content.index, default=None):
            content = content.partition(stop)[0].rstrip()
            return replace(reply, content=content, actions=[content], calls=[]), stop
        for call in reply.calls:
            if call.name and all(call.name != tool["function"]["name"] for tool in query.tools):
                call.failure = "unknown"
        return reply, None


def _demands_of(query: Query) -> Json:
    """Return the options that ask the server for what a grammar would enforce on a local model."""
    demands = query.demands
    options: Json = {}
    if demands.schema == ANY_OBJECT:
        options["response_format"] = {"type": "json_object"}
    elif demands.schema is not None:
        schema = {"name": "reply", "schema": demands.schema, "strict": demands.is_schema_strict}
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    if query.tools:
        functions = [tool["function"] for tool in query.tools]
        functions = [own | {"strict": True} if own["name"] in demands.strict else own for own in functions]
        options["tools"] = [{"type": "function", "function": own} for own in functions]
        options |= {"parallel_tool_calls": False} if demands.calls_once else {}
        options |= {"tool_choice": "required"} if demands.must_call else {}
    if demands.only is not None:
        named = [{"type": "function", "function": {"name": name}} for name in demands.only]
        allowed = {
            "type": "allowed_tools",
            "allowed_tools": {"mode": options.get("tool_choice", "auto"), "tools": named},
        }
        options["tool_choice"] = named[0] if demands.must_call and len(named) == 1 else allowed
    return options
