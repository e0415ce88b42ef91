"""Check the body of a request, and read its messages."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fastragen.data.messages import Messages, read_conversation
from fastragen.rollout.endpoint.protocol import Refusal

_SAMPLING = "temperature top_p top_k min_p seed frequency_penalty presence_penalty repetition_penalty logit_bias"
_WITHOUT_EFFECT = (
    "model user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention cache_control"
)
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id")

Stop = Annotated[str, Field(min_length=1, max_length=200)]
Stops = Annotated[list[Stop], Field(max_length=16)]


class Body(BaseModel):
    """A request's options. Those that it does not declare are not followed."""

    model_config = ConfigDict(extra="allow")

    stream: bool | None = None

    def notices(self) -> dict[str, str]:
        """Return each option of the request that is not followed, with the reason."""
        given = [name for name, value in (self.model_extra or {}).items() if value not in (None, [], {})]
        return {
            name: "the config sets the sampling, for all of a run. See rollout.temperature, top_p and top_k"
            if name in _SAMPLING.split()
            else "the endpoint does not implement it"
            for name in given
            if name not in _WITHOUT_EFFECT.split()
        }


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
