"""OpenAI's Chat Completions API."""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import Field

from fastragen.config.schema import Count
from fastragen.rollout.endpoint.openai_common import OpenAiBody, logprobs_of
from fastragen.rollout.endpoint.protocol import MODEL, Answer, Event, Json, Query, Update
from fastragen.rollout.endpoint.reading import MessageReader, Stop, Stops, validated


class _Body(OpenAiBody):
    messages: Annotated[list[Json], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Stop | Stops | None = None
    n: Count | None = None
    logprobs: bool | None = None
    response_format: Json | None = None


class ChatCompletion:
    def __init__(self, body: Any, reader: MessageReader) -> None:
        self._body = own = validated(_Body, body, ("top_logprobs", "functions", "audio"))
        self._header = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": MODEL}
        self.is_streamed = bool(own.stream)
        self.query = Query(
            reader.read(own.messages, "messages"),
            own.schemas(),
            own.demands(own.response_format, "response_format"),
            own.max_completion_tokens or own.max_tokens,
            [own.stop] if isinstance(own.stop, str) else own.stop or [],
            own.notices(),
            replies=own.n or 1,
            wants_logprobs=bool(own.logprobs),
        )

    def whole(self, answers: list[Answer]) -> Json:
        choices = [{"index": n, "message": _message(own)} | self._ending(own) for n, own in enumerate(answers)]
        return self._header | {"object": "chat.completion", "choices": choices, "usage": _usage(answers)}

    async def events(self, updates: AsyncIterator[Update]) -> AsyncIterator[Event]:
        header = self._header | {"object": "chat.completion.chunk"}
        answers = []
        async for update in updates:
            choice: Json = {"index": update.reply, "delta": {}, "finish_reason": None}
            match update.event, update.part:
                case "start", _:
                    choice["delta"] = {"role": "assistant", "content": ""}
                case "grow", "call":
                    choice["delta"] = {"tool_calls": [{"index": update.call} | _call(update.answer.calls[update.call])]}
                case "grow", part:
                    choice["delta"] = {"reasoning_content" if part == "reasoning" else "content": update.text}
                case "end", _:
                    choice |= self._ending(update.answer)
                    answers.append(update.answer)
                case _:
                    continue
            yield None, header | {"choices": [choice]}
        if (self._body.stream_options or {}).get("include_usage"):
            yield None, header | {"choices": [], "usage": _usage(answers)}
        yield None, "[DONE]"

    def _ending(self, answer: Answer) -> Json:
        return {
            "logprobs": {"content": logprobs_of(answer), "refusal": None} if self.query.wants_logprobs else None,
            "finish_reason": "length" if answer.is_cut_off else "tool_calls" if answer.calls else "stop",
        }


def _message(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.content or (None if answer.calls else "")}
    if answer.reasoning is not None:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["tool_calls"] = list(map(_call, answer.calls))
    return message


def _call(call: dict[str, str]) -> Json:
    return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}


def _usage(answers: list[Answer]) -> Json:
    prompt_tokens, reply_tokens = answers[0].prompt_tokens, sum(answer.reply_tokens for answer in answers)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": reply_tokens,
        "total_tokens": prompt_tokens + reply_tokens,
        "prompt_tokens_details": {"cached_tokens": min(answer.shared_tokens for answer in answers)},
        "completion_tokens_details": {"reasoning_tokens": sum(answer.reasoning_tokens for answer in answers)},
    }
