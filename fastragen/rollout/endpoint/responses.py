"""OpenAI's Responses API, for clients that send the whole conversation each time, as the Agents SDK does."""

import math
import time
from collections.abc import Iterator
from typing import Any

from fastragen.config.schema import Count
from fastragen.rollout.endpoint.protocol import MODEL, Answer, Body, MessageReader, Query, Refusal, validated

Item = dict[str, Any]

_NEEDS_STORED_STATE = ("previous_response_id", "conversation", "prompt", "background")


class _Body(Body):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None


class Response:
    def __init__(self, body: Any, reader: MessageReader) -> None:
        self._body = own = validated(_Body, body, (*_NEEDS_STORED_STATE, "top_logprobs"))
        self.is_streamed = bool(own.stream)
        items = [{"role": "user", "content": own.input}] if isinstance(own.input, str) else own.input
        messages = [{"role": "system", "content": own.instructions}] if own.instructions else []
        try:
            messages += _as_messages(items)
        except (KeyError, TypeError) as error:
            raise Refusal(f"An item of the input is incomplete ({error!r}).", param="input") from None
        self.query = Query(reader.read(messages, "input"), own.schemas(), own.max_output_tokens, [], own.notices())

    def whole(self, answer: Answer) -> dict[str, Any]:
        # The Agents SDK raises on "incomplete", so a limit that the client did not set must not cost it the episode.
        is_at_own_limit = answer.is_cut_off and answer.reply_tokens >= (self._body.max_output_tokens or math.inf)
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": MODEL,
            "status": "incomplete" if is_at_own_limit else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if answer.is_cut_off else None,
            "error": None,
            "output": list(_output(answer)),
            "parallel_tool_calls": True,
            "tool_choice": self._body.tool_choice or "auto",
            "tools": self._body.tools or [],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": answer.shared_tokens, "cache_write_tokens": 0},
                "output_tokens": answer.reply_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + answer.reply_tokens,
            },
        }

    def events(self, answer: Answer) -> Iterator[tuple[str | None, Any]]:
        for number, (kind, fields) in enumerate(_progress(self.whole(answer))):
            yield f"response.{kind}", {"type": f"response.{kind}", "sequence_number": number} | fields


def _as_messages(items: list[Item]) -> list[dict[str, Any]]:
    """Turn input items into chat messages. A reply's reasoning, text and calls are joined into one message."""
    messages: list[dict[str, Any]] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": item["content"]})
        elif kind in ("reasoning", "message", "function_call"):
            last = messages[-1] if messages else {}
            fits_in = kind == "function_call" or (kind == "message" and "content" not in last)
            if not (fits_in and last.get("role") == "assistant"):
                messages.append({"role": "assistant", "tool_calls": []})
            _add_to_reply(messages[-1], kind, item)
        else:
            raise Refusal(f"An item of the type {kind!r:.60} is not supported.", "unsupported_value", "input")
    return messages


def _add_to_reply(message: dict[str, Any], kind: str, item: Item) -> None:
    if kind == "message":
        message["content"] = item["content"]
    elif kind == "reasoning":
        message["reasoning_content"] = "".join(part["text"] for part in item.get("content") or ())
    else:
        function = {"name": item["name"], "arguments": item["arguments"]}
        message["tool_calls"].append({"id": item["call_id"], "function": function})


def _output(answer: Answer) -> Iterator[Item]:
    if answer.reasoning:
        parts = [{"type": "reasoning_text", "text": answer.reasoning}]
        yield {"id": f"rs_{answer.id}", "type": "reasoning", "summary": [], "content": parts}
    if answer.content or not answer.calls:
        text = {"type": "output_text", "text": answer.content, "annotations": []}
        yield {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [text],
        }
    for call in answer.calls:
        named = {"call_id": call["id"], "name": call["name"], "arguments": call["arguments"]}
        yield {"id": f"fc_{call['id']}", "type": "function_call", "status": "completed"} | named


def _progress(response: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the events that build up a response."""
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty: Item = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
        else:
            (part,) = item["content"]
            place |= {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
