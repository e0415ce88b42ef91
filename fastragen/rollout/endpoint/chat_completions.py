"""OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from fastragen.config.schema import Count
from fastragen.rollout.endpoint.protocol import MODEL, Answer, Body, MessageReader, Query, Refusal, validated

_Stop = Annotated[str, Field(min_length=1, max_length=200)]


class _Body(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    n: Count | None = None


class ChatCompletion:
    def __init__(self, body: Any, reader: MessageReader) -> None:
        self._body = own = validated(_Body, body, ("logprobs", "top_logprobs", "functions", "audio"))
        if own.n not in (None, 1):
            raise Refusal("n must be 1. For several replies, make several requests.", "unsupported_value", "n")
        self.is_streamed = bool(own.stream)
        self.query = Query(
            reader.read(own.messages, "messages"),
            own.schemas(),
            own.max_completion_tokens or own.max_tokens,
            [own.stop] if isinstance(own.stop, str) else own.stop or [],
            own.notices(),
        )

    def whole(self, answer: Answer) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": answer.content or (None if answer.calls else "")}
        if answer.reasoning is not None:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["tool_calls"] = list(map(_call, answer.calls))
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(answer)}
        return _header(answer, "chat.completion") | {"choices": [choice], "usage": _usage(answer)}

    def events(self, answer: Answer) -> Iterator[tuple[str | None, Any]]:
        header = _header(answer, "chat.completion.chunk")
        deltas: list[dict[str, Any]] = [{"role": "assistant", "content": ""}]
        deltas += [
            {key: text} for key, text in (("reasoning_content", answer.reasoning), ("content", answer.content)) if text
        ]
        deltas += [{"tool_calls": [{"index": index} | _call(call)]} for index, call in enumerate(answer.calls)]
        for delta in deltas:
            yield None, header | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield None, header | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(answer)}]}
        if (self._body.stream_options or {}).get("include_usage"):
            yield None, header | {"choices": [], "usage": _usage(answer)}
        yield None, "[DONE]"


def _header(answer: Answer, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": int(time.time()), "model": MODEL}


def _call(call: dict[str, str]) -> dict[str, Any]:
    return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.is_cut_off else "tool_calls" if answer.calls else "stop"


def _usage(answer: Answer) -> dict[str, Any]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.reply_tokens,
        "total_tokens": answer.prompt_tokens + answer.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.shared_tokens},
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }
