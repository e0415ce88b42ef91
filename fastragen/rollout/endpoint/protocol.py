"""A request to the model and its answer, in one form for both of OpenAI's APIs, and the checks that both need."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from fastragen.data.messages import Messages, read_conversation

MODEL = "fastragen"  # not the model's own name, in which some clients would take a slash for a provider's prefix

_SAMPLING = "temperature top_p top_k min_p seed frequency_penalty presence_penalty repetition_penalty logit_bias"
_WITHOUT_EFFECT = "model user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention"
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id")


class Refusal(Exception):
    """An error in OpenAI's shape."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class Query:
    messages: Messages
    tools: list[dict[str, Any]] = field(default_factory=list)
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)  # for each option that is not honoured


@dataclass(frozen=True)
class Answer:
    id: str
    content: str
    reasoning: str | None
    calls: list[dict[str, str]]  # each one's `id`, `name` and `arguments`, which are JSON
    is_cut_off: bool
    prompt_tokens: int
    shared_tokens: int  # the prompt's tokens that an earlier call had too
    reply_tokens: int
    reasoning_tokens: int  # a part of the reply's tokens


class Body(BaseModel):
    """The options that both APIs have."""

    model_config = ConfigDict(extra="allow")

    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    def notices(self) -> dict[str, str]:
        """Return each option of the request that is not followed, with the reason."""
        given = [name for name, value in (self.model_extra or {}).items() if value not in (None, [], {})]
        found = {
            name: "training sets the sampling, or else the log-probs would be wrong. See rollout.temperature"
            if name in _SAMPLING.split()
            else "the endpoint does not implement it"
            for name in given
            if name not in _WITHOUT_EFFECT.split()
        }
        for name in {"response_format", "text"} & found.keys():
            found[name] = (
                "a reply's form, such as the Agents SDK's output_type, is neither enforced nor shown to the model. "
                "Describe it in the prompt"
            )
        functions = [tool.get("function", tool) for tool in self.tools or ()]
        if any(isinstance(function, dict) and function.get("strict") for function in functions):
            found["strict"] = "a tool's arguments are as the model wrote them, and may not fit its schema"
        if self.tool_choice not in (None, "auto", "none"):
            found["tool_choice"] = "a call is never forced, since the model is trained on what it chooses"
        if self.parallel_tool_calls is False:
            found["parallel_tool_calls"] = "the model may still make several calls in a reply"
        return found

    def schemas(self) -> list[dict[str, Any]]:
        """Return the tools as chat templates take them. With `tool_choice` at "none", the model is not shown any."""
        schemas = []
        for tool in self.tools or ():
            function = tool.get(
                "function", {key: tool[key] for key in ("name", "description", "parameters") if key in tool}
            )
            if (
                tool.get("type") != "function"
                or not isinstance(function, dict)
                or not isinstance(function.get("name"), str)
            ):
                raise Refusal(f"Each tool must be a function with a name, not {tool!r:.100}.", param="tools")
            # Templates take both for granted.
            usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
            missing = {key: value for key, value in usual.items() if function.get(key) is None}
            schemas.append({"type": "function", "function": function | missing})
        return [] if self.tool_choice == "none" else schemas


Validated = TypeVar("Validated", bound=Body)


def validated(model: type[Validated], body: Any, unsupported: Collection[str]) -> Validated:
    """Check a request. An `unsupported` option is one without which the answer would be of no use to the client."""
    if not isinstance(body, dict):
        raise Refusal("The body must be a JSON object.")
    for name in unsupported:
        if body.get(name):
            raise Refusal(f"{name} is not supported.", "unsupported_parameter", name)
    try:
        return model.model_validate({key: value for key, value in body.items() if key not in unsupported})
    except ValidationError as error:
        fault = error.errors()[0]
        raise Refusal(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}.", param=str(fault["loc"][0])) from None


class MessageReader:
    """Reads one agent's messages. Most agents send their whole history each time, of which only the end is new."""

    def __init__(self) -> None:
        self._listed: list[dict[str, Any]] = []  # in the latest request
        self._read: Messages = []

    def read(self, listed: list[dict[str, Any]], param: str) -> Messages:
        known = len(self._listed)
        added = self._on_their_own(listed[known:]) if known and listed[:known] == self._listed else None
        self._read = _plain_messages(listed, param) if added is None else self._read + added
        self._listed = listed
        return self._read

    def _on_their_own(self, listed: list[dict[str, Any]]) -> Messages | None:
        """Read the new messages, or return None if they are faulty or may hold a result of an earlier call."""
        try:
            messages = _plain_messages(listed, "")
        except Refusal:
            return None
        calls = {str(call.get("id")) for message in messages for call in message.get("tool_calls", ())}
        results = {str(message.get("tool_call_id")) for message in messages if message["role"] == "tool"}
        return messages if messages[0]["role"] != "tool" and results <= calls else None


def _plain_messages(listed: list[dict[str, Any]], param: str) -> Messages:
    """Return the messages with text as their content, and with the name and the id of its call in each result."""
    try:
        messages = read_conversation(listed)
        calls: Iterator[dict[str, Any]] = iter(())  # those that await their results, which are in their order
        for number, message in enumerate(messages):
            plain = {key: message[key] for key in _MESSAGE_KEYS if key in message}
            if reasoning := message.get("reasoning_content") or message.get("reasoning"):
                plain["reasoning_content"] = str(reasoning)
            if plain["role"] != "tool":
                calls = iter(plain.get("tool_calls", ()))
            elif call := next(calls, None):
                plain |= {"name": str(call["function"]["name"])} | (
                    {"tool_call_id": call["id"]} if "id" in call else {}
                )
            else:
                plain["name"] = str(plain.get("name") or "unknown")
            messages[number] = plain
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refusal(f"The messages cannot be read: {error}.", param=param) from None
    return messages
