"""Answer an agent's calls from the engine's running batch."""

import hashlib
import json
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

from fastragen.data.messages import pictures_of
from fastragen.engines.protocol import Completion, Request
from fastragen.episode import PROMPT_END, Episode, ToolCall
from fastragen.errors import UserError
from fastragen.rollout.endpoint.history import Exchange, History
from fastragen.rollout.endpoint.protocol import Answer, Query, Refusal
from fastragen.rollout.endpoint.session import Call, Session
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.protocol import Brief, Reply, Tokens
from fastragen.rollout.replies import Sampled, Sampler


class Answerer:
    """Turns one episode's calls into requests to the engine, and the sampled tokens into answers."""

    def __init__(
        self,
        episode: Episode,
        session: Session,
        chat: ChatFormat,
        sampler: Sampler,
        say_once: Callable[[str, str], None],
    ) -> None:
        self.episode = episode
        self.session = session
        self.chat = chat
        self.sampler = sampler
        self.say_once = say_once
        self.history = History(chat)
        self.is_out_of_context = False  # in the latest call

    def answer(self, call: Call) -> Generator[Request, Completion, None]:
        query = call.query
        if not self.session.is_open:
            return
        self._give_notices(query)
        try:
            prompt = self._prompt(query)
        except Refusal as refusal:
            call.answer.set_exception(refusal)
            return
        call.is_accepted = True
        self.episode.tools += [tool for tool in query.tools if tool not in self.episode.tools]
        exchange = self.history.begin(call, prompt)
        sampled = yield from self.sampler.reply(prompt, query.max_tokens, partial(self._has_ended, query, prompt))
        if self.session.is_open:
            call.answer.set_result(self._finish(exchange, sampled))

    def _give_notices(self, query: Query) -> None:
        notices = dict(query.notices)
        if (query.max_tokens or 0) > (limit := self.chat.config.max_tokens):
            notices["max_tokens"] = f"replies end at rollout.max_tokens, which is {limit}"
        for option, reason in notices.items():
            self.say_once(f"The agent's option {option!r:.60} is not followed: {reason}.", f"option {option}")

    def _prompt(self, query: Query) -> list[int]:
        context = self.sampler.context
        self.is_out_of_context = False
        try:
            if query.tools:
                _ = self.chat.tools  # refuses a template without them
            if self.chat.template.images is not None and (pictures := pictures_of(query.messages)):
                self.chat.template.images.check_count(len(pictures))
            # This only spares encoding a huge request. JSON adds tokens of its own, so the bound is generous.
            as_json = json.dumps([query.messages, query.tools], ensure_ascii=False)
            if not self.chat.template.is_longer_than(as_json, 4 * context):
                prompt = self.history.prompt_for(query)
                if len(prompt) < context:
                    return prompt
        except (UserError, RecursionError) as error:
            raise Refusal(str(error), param="messages") from None
        self.is_out_of_context = self.episode.out_of_context = True
        raise Refusal(
            f"This model's maximum context length is {context} tokens, and the messages leave no room for a reply.",
            "context_length_exceeded",
            "messages",
        )

    def _has_ended(self, query: Query, prompt: list[int], earlier: Tokens, sampled: Tokens) -> bool:
        """Whether to stop sampling: the reply has a stop text outside its reasoning."""
        if not query.stop:
            return False
        count = 2 + max(len(stop.encode(errors="replace")) for stop in query.stop)  # a token holds a byte or more
        tail = self.chat.template.decode([*earlier[-count:], *sampled[-count:]][-count:])
        if not any(stop in tail for stop in query.stop):
            return False
        text = self.chat.without_reasoning(prompt[-PROMPT_END:], [*earlier, *sampled])
        return any(stop in text for stop in query.stop)

    def _finish(self, exchange: Exchange, sampled: Sampled) -> Answer:
        query = exchange.call.query
        reply = self._read(exchange.prompt[-PROMPT_END:], sampled.tokens, query)
        # An id that is the same in every run, since a template may write it. Mistral's want nine letters and digits.
        name = hashlib.sha256(repr((exchange.number, exchange.prompt[-64:], sampled.tokens)).encode())
        calls = [
            {
                "id": hashlib.sha256(name.digest() + b"%d" % number).hexdigest()[:9],
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            }
            for number, call in enumerate(reply.calls)
            if call.failure != "malformed"
        ]
        exchange.sampled_content = reply.content or ""
        content = _before_any(query.stop, reply)
        reply = replace(reply, content=content, actions=[content] if reply.actions else [])
        self.history.finish(exchange, sampled, reply, [call["id"] for call in calls])
        return Answer(
            id=name.hexdigest()[:24],
            content=content,
            reasoning=reply.thought,
            calls=calls,
            is_cut_off=sampled.is_cut_off,
            prompt_tokens=len(exchange.prompt),
            shared_tokens=exchange.shared,
            reply_tokens=len(sampled.tokens),
            reasoning_tokens=0 if reply.thought is None else reply.reasoning_end - reply.reasoning_offset,
        )

    def _read(self, prompt_end: Tokens, tokens: Tokens, query: Query) -> Reply:
        """Parse a reply. If a tool call in it cannot be read, it all stays text, as from an inference server."""
        reply = self.chat.parse(prompt_end, tokens, Brief(tools=query.tools))
        if any(call.failure for call in reply.calls):
            as_text = self.chat.parse(prompt_end, tokens, Brief())
            return replace(
                reply, content=as_text.content, actions=as_text.actions, calls=[ToolCall("", {}, "", "malformed")]
            )
        for call in reply.calls:
            if all(call.name != tool["function"]["name"] for tool in query.tools):
                call.failure = "unknown"
        return reply


def _before_any(stops: list[str], reply: Reply) -> str:
    """Return a reply's content up to the first stop text, which may end in white space that the content has lost."""
    content = (reply.content or "") + reply.text[len(reply.text.rstrip()) :]
    return content[: min((content.index(stop) for stop in stops if stop in content), default=None)].rstrip()
