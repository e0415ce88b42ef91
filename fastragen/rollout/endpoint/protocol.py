"""A request to the model and its answer, in one form for every API, and what an API's adapter has to do."""

import json
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

from fastragen.data.messages import Messages, joined
from fastragen.rollout.formats.grammar_rules import Form, Schema

MODEL = "fastragen"  # not the model's own name, in which some clients would take a slash for a provider's prefix
ANY_OBJECT = {"type": "object"}

Json = dict[str, Any]
Event = tuple[str | None, Any]  # of a stream: its name, and its data


class Refusal(Exception):
    """An error for the client. Its `code` and `param` are as OpenAI's."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status


@dataclass(frozen=True)
class Demands:
    """What a request asks of the reply's form."""

    schema: Schema | None = None
    strict: Collection[str] = ()  # the tools whose arguments must fit their schemas
    only: Collection[str] | None = None  # the tools that it may call, if not all
    must_call: bool = False
    calls_once: bool = False
    is_schema_strict: bool = True  # a grammar enforces it either way, but an outside model's server may not


@dataclass(frozen=True)
class Query:
    conversation: Messages
    tools: list[Json] = field(default_factory=list)  # as chat templates take them
    demands: Demands = Demands()
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)  # for each option that is not honoured
    replies: int = 1  # with 0, the prompt's tokens are only counted
    wants_logprobs: bool = False

    def __post_init__(self) -> None:
        names = [tool["function"]["name"] for tool in self.tools]
        if unknown := [name for name in self.demands.only or () if name not in names]:
            raise Refusal(f"tool_choice names {unknown[0]!r:.100}, which is not among the tools.", param="tool_choice")
        if self.demands.must_call and not (names if self.demands.only is None else self.demands.only):
            raise Refusal("tool_choice asks for a call, but there are no tools.", param="tool_choice")

    @cached_property
    def messages(self) -> Messages:
        """The conversation as the model sees it: any schema for the reply ends the system message."""
        if (schema := self.demands.schema) is None:
            return self.conversation
        instruction = "Answer with a JSON object."
        if schema != ANY_OBJECT:
            instruction = f"Answer with JSON that fits this schema:\n{json.dumps(schema, ensure_ascii=False)}"
        first, *rest = self.conversation
        if first["role"] not in ("system", "developer"):
            return [{"role": "system", "content": instruction}, first, *rest]
        return [first | {"content": joined([first["content"], instruction], "\n\n")}, *rest]

    def form(self, only_if_strict: bool = False) -> Form | None:
        """Return what a grammar has to enforce, if anything. Its tools' arguments are free unless they have schemas."""
        demands = self.demands
        is_of_calls = demands.strict or demands.only is not None or demands.must_call or demands.calls_once
        if demands.schema is None and not (self.tools and is_of_calls):
            return None
        tools = [
            (own["name"], None if only_if_strict and own["name"] not in demands.strict else own["parameters"])
            for own in (tool["function"] for tool in self.tools)
            if demands.only is None or own["name"] in demands.only
        ]
        return Form(demands.schema, tools, demands.must_call, demands.calls_once)


def tool_of(function: Any) -> Json:
    """Return a function's name, description and parameters as chat templates take them."""
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal(f"Each tool must be a function with a name, not {function!r:.100}.", param="tools")
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}  # templates take both for granted
    missing = {key: value for key, value in usual.items() if function.get(key) is None}
    return {"type": "function", "function": function | missing}


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    shared_tokens: int = 0  # the prompt's tokens that an earlier call had too
    content: str = ""
    reasoning: str | None = None
    calls: Sequence[dict[str, str]] = ()  # each one's `id`, `name` and `arguments`, which are JSON
    is_cut_off: bool = False
    stop: str | None = None  # the stop text that ended it
    reply_tokens: int = 0
    reasoning_tokens: int = 0  # a part of the reply's tokens
    logprobs: Sequence[tuple[str, float]] = ()  # if they were asked for: each token after the reasoning


class Update(NamedTuple):
    """A piece of a streamed reply. Between its start and its end, each part opens, grows and closes, in turn."""

    reply: int  # which of the request's
    event: Literal["start", "open", "grow", "close", "end"]
    answer: Answer  # whole at the end and for a call. Before that, it has only the prompt's tokens.
    part: Literal["reasoning", "content", "call"] = "content"
    text: str = ""  # what a part grows by, or when it closes, all of it. A call's is its arguments.
    call: int = 0  # which of the answer's


class Api(Protocol):
    """One request, in one API's words."""

    query: Query
    is_streamed: bool

    def whole(self, answers: list[Answer]) -> Json: ...

    def events(self, updates: AsyncIterator[Update]) -> AsyncIterator[Event]: ...
