"""OpenAI's Responses API, for clients that send the whole conversation each time, as the Agents SDK does."""

import itertools
import math
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastragen.config.schema import Count
from fastragen.rollout.endpoint.openai_common import OpenAiBody, logprobs_of
from fastragen.rollout.endpoint.protocol import MODEL, Answer, Event, Json, Query, Refusal, Update
from fastragen.rollout.endpoint.reading import MessageReader, validated
from fastragen.rollout.endpoint.streaming import parts_of

Item = Json

_NEEDS_STORED_STATE = ("previous_response_id", "conversation", "prompt", "background")


class _Body(OpenAiBody):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: Json | None = None
    include: list[str] | None = None


class Response:
    def __init__(self, body: Any, reader: MessageReader) -> None:
        self._body = own = validated(_Body, body, (*_NEEDS_STORED_STATE, "top_logprobs"))
        self._id = secrets.token_hex(12)
        self._created = int(time.time())
        self.is_streamed = bool(own.stream)
        items = [{"role": "user", "content": own.input}] if isinstance(own.input, str) else own.input
        messages = [{"role": "system", "content": own.instructions}] if own.instructions else []
        try:
            messages += _as_messages(items)
        except (KeyError, TypeError) as error:
            raise Refusal(f"An item of the input is incomplete ({error!r}).", param="input") from None
        self.query = Query(
            reader.read(messages, "input"),
            own.schemas(),
            own.demands((own.text or {}).get("format"), "text.format"),
            own.max_output_tokens,
            notices=own.notices(),
            wants_logprobs="message.output_text.logprobs" in (own.include or ()),
        )

    def whole(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        # The Agents SDK raises on "incomplete", so a limit that the client did not set must not cost it the episode.
        is_at_own_limit = answer.is_cut_off and answer.reply_tokens >= (self._body.max_output_tokens or math.inf)
        return self._begun() | {
            "status": "incomplete" if is_at_own_limit else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if answer.is_cut_off else None,
            "output": list(map(self._item, parts_of(answer))),
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": answer.shared_tokens, "cache_write_tokens": 0},
                "output_tokens": answer.reply_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + answer.reply_tokens,
            },
        }

    async def events(self, updates: AsyncIterator[Update]) -> AsyncIterator[Event]:
        numbers = itertools.count()
        index = -1
        async for update in updates:
            index += update.event == "open"
            for kind, fields in self._progress(update, index):
                yield f"response.{kind}", {"type": f"response.{kind}", "sequence_number": next(numbers)} | fields

    def _begun(self) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": MODEL,
            "status": "in_progress",
            "error": None,
            "output": [],
            "parallel_tool_calls": self._body.parallel_tool_calls is not False,
            "tool_choice": self._body.tool_choice or "auto",
            "tools": self._body.tools or [],
        }

    def _item(self, update: Update) -> Item:
        if update.part == "call":
            call = update.answer.calls[update.call]
            named = {"call_id": call["id"], "name": call["name"], "arguments": update.text}
            return {"id": f"fc_{call['id']}", "type": "function_call", "status": "completed"} | named
        if update.part == "reasoning":
            parts = [{"type": "reasoning_text", "text": update.text}]
            return {"id": f"rs_{self._id}", "type": "reasoning", "summary": [], "content": parts}
        logprobs = logprobs_of(update.answer) if update.event == "close" else []
        text = {"type": "output_text", "text": update.text, "annotations": [], "logprobs": logprobs}
        message = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "status": "completed"}
        return message | {"content": [text]}

    def _progress(self, update: Update, index: int) -> Iterator[tuple[str, Json]]:
        """Yield the events of an update. `index` is that of the item that it belongs to."""
        if update.event in ("start", "end"):
            response = self._begun() if update.event == "start" else self.whole([update.answer])
            yield "created" if update.event == "start" else response["status"], {"response": response}
            return
        item = self._item(update)
        place = {"output_index": index, "item_id": item["id"]}
        if update.event == "open":
            yield (
                "output_item.added",
                {"output_index": index, "item": item | ({"content": []} if "content" in item else {})},
            )
        if update.part == "call":
            if update.event == "grow":
                yield "function_call_arguments.delta", place | {"delta": update.text}
            elif update.event == "close":
                yield "function_call_arguments.done", place | {"name": item["name"], "arguments": update.text}
        else:
            (part,) = item["content"]
            place |= {"content_index": 0}
            if update.event == "open":
                yield "content_part.added", place | {"part": part}
            elif update.event == "grow":
                yield f"{part['type']}.delta", place | {"delta": update.text, "logprobs": []}
            else:
                yield f"{part['type']}.done", place | {"text": update.text, "logprobs": part.get("logprobs", [])}
                yield "content_part.done", place | {"part": part}
        if update.event == "close":
            yield "output_item.done", {"output_index": index, "item": item}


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
