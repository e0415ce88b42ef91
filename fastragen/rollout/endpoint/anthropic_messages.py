"""Anthropic's Messages API."""

import json
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from fastragen.config.schema import Count
from fastragen.rollout.endpoint.protocol import MODEL, Answer, Demands, Event, Json, Query, Refusal, Update, tool_of
from fastragen.rollout.endpoint.reading import Body, MessageReader, Stops, validated
from fastragen.rollout.endpoint.streaming import parts_of

_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_SIGNATURE = "unsigned"  # clients send back only the thinking that has one
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(BaseModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _Choice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(BaseModel):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _Output(BaseModel):
    format: _Format | None = None


class _Body(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: str | list[Json] | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    thinking: Json | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None  # the same, in the beta of structured outputs


class Message:
    def __init__(self, body: Any, reader: MessageReader) -> None:
        own = validated(_Body, body, ("mcp_servers", "container"))
        self._id = f"msg_{secrets.token_hex(12)}"
        self.is_streamed = bool(own.stream)
        # A client that has not asked for thinking takes the first block for the text.
        self._shows_thinking = (own.thinking or {}).get("type", "disabled") != "disabled"
        notices = own.notices()
        if (own.thinking or {}).get("budget_tokens"):
            notices["thinking.budget_tokens"] = "the config sets it. See rollout.think_budget"
        choice = own.tool_choice or _Choice()
        tools = [] if choice.type == "none" else own.tools or []
        reply_format = (own.output_config or _Output()).format or own.output_format
        demands = Demands(
            reply_format.json_schema if reply_format else None,
            [tool.name for tool in tools if tool.strict],
            [choice.name] if choice.type == "tool" else None,
            must_call=choice.type in ("any", "tool"),
            calls_once=choice.type == "tool" or bool(choice.disable_parallel_tool_use),
        )
        schemas = [tool_of({"name": t.name, "description": t.description, "parameters": t.input_schema}) for t in tools]
        system = [_Message(role="system", content=own.system)] if own.system else []
        try:
            messages = [said for message in [*system, *own.messages] for said in _as_chat(message)]
        except (KeyError, TypeError) as error:
            raise Refusal(f"A block of the messages is incomplete ({error!r}).") from None
        self.query = Query(
            reader.read(messages, "messages"), schemas, demands, own.max_tokens, own.stop_sequences or [], notices
        )
        self._check_ending(own.messages[-1])

    def whole(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        blocks = [_block(part) for part in parts_of(answer) if self._shows(part)]
        return self._begun(answer) | {"content": blocks} | _ending(answer)

    async def events(self, updates: AsyncIterator[Update]) -> AsyncIterator[Event]:
        index = -1
        async for update in updates:
            if self._shows(update):
                index += update.event == "open"
                for kind, fields in self._progress(update, index):
                    yield kind, {"type": kind} | fields

    def _check_ending(self, last: _Message) -> None:
        if last.role == "assistant":
            raise Refusal("The last message must not be the assistant's: a reply cannot be started for the model.")

    def _shows(self, update: Update) -> bool:
        return update.part != "reasoning" or self._shows_thinking

    def _begun(self, answer: Answer) -> Json:
        message = {"id": self._id, "type": "message", "role": "assistant", "model": MODEL, "content": []}
        return message | {"stop_reason": None, "stop_sequence": None, "usage": _usage(answer)}

    def _progress(self, update: Update, index: int) -> Iterator[tuple[str, Json]]:
        match update.event:
            case "start":
                yield "message_start", {"message": self._begun(replace(update.answer, reply_tokens=0))}
            case "open":
                yield "content_block_start", {"index": index, "content_block": _block(update)}
            case "grow":
                kind, key = _DELTAS[update.part]
                yield "content_block_delta", {"index": index, "delta": {"type": kind, key: update.text}}
            case "close":
                if update.part == "reasoning":
                    signature = {"type": "signature_delta", "signature": _SIGNATURE}
                    yield "content_block_delta", {"index": index, "delta": signature}
                yield "content_block_stop", {"index": index}
            case "end":
                yield "message_delta", {"delta": _ending(update.answer), "usage": _usage(update.answer)}
                yield "message_stop", {}


class TokenCount(Message):
    def __init__(self, body: Any, reader: MessageReader) -> None:
        super().__init__(body, reader)
        self.query = replace(self.query, replies=0)
        self.is_streamed = False

    def whole(self, answers: list[Answer]) -> Json:
        return {"input_tokens": answers[0].prompt_tokens}

    def _check_ending(self, last: _Message) -> None:
        """A history may be counted as it stands."""


def error_of(refusal: Refusal) -> Json:
    # Agents know this error by its first words.
    message = ("prompt is too long: " if refusal.code == "context_length_exceeded" else "") + str(refusal)
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": None}


def _as_chat(message: _Message) -> Iterator[Json]:
    """Yield a message as OpenAI's: first any results of tools, and then the rest."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    said: Json = {"role": message.role, "content": []}
    for block in message.content:
        match message.role, block["type"]:
            case "user", "tool_result":
                result = block.get("content") or ""
                content = result if isinstance(result, str) else _on_lines(list(map(_part, result)))
                yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}
            case "assistant", "tool_use":
                function = {"name": block["name"], "arguments": json.dumps(block["input"])}
                said.setdefault("tool_calls", []).append({"id": block["id"], "function": function})
            case "assistant", "thinking":
                said["reasoning_content"] = said.get("reasoning_content", "") + block["thinking"]
            case _:
                said["content"].append(_part(block))
    if said["content"] or message.role != "user" or not message.content:
        yield said | {"content": _on_lines(said["content"]) or ""}


def _on_lines(parts: list[Json]) -> list[Json]:
    """Part neighbouring texts by a line break. Anthropic's blocks are paragraphs, where OpenAI's parts are pieces."""
    return [
        part | {"text": f"\n{part['text']}"} if number and "text" in part and "text" in parts[number - 1] else part
        for number, part in enumerate(parts)
    ]


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    if block["type"] == "image":
        source = block["source"]
        url = f"data:{source['media_type']};base64,{source['data']}" if source["type"] == "base64" else source["url"]
        return {"type": "image_url", "image_url": {"url": url}}
    raise Refusal(f"A block of the type {block['type']!r:.60} is not supported there.")


def _block(update: Update) -> Json:
    if update.part == "call":
        call = update.answer.calls[update.call]
        return {"type": "tool_use", "id": call["id"], "name": call["name"], "input": json.loads(update.text or "{}")}
    if update.part == "reasoning":
        return {"type": "thinking", "thinking": update.text, "signature": _SIGNATURE if update.text else ""}
    return {"type": "text", "text": update.text}


def _ending(answer: Answer) -> Json:
    reason = "tool_use" if answer.calls else "end_turn" if answer.stop is None else "stop_sequence"
    reason = "max_tokens" if answer.is_cut_off else reason
    return {"stop_reason": reason, "stop_sequence": answer.stop if reason == "stop_sequence" else None}


def _usage(answer: Answer) -> Json:
    return {"input_tokens": answer.prompt_tokens, "output_tokens": answer.reply_tokens}
