"""Answer an agent's calls from the engine's running batch."""

import hashlib
import json
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

from fastragen.data.messages import pictures_of
from fastragen.data.positions import tokens_to_reach
from fastragen.engines.protocol import Completion, Request
from fastragen.episode import PROMPT_END, Episode, ToolCall
from fastragen.errors import UserError
from fastragen.rollout.endpoint.history import Exchange, History
from fastragen.rollout.endpoint.protocol import Answer, Query, Refusal
from fastragen.rollout.endpoint.session import Call, Session
from fastragen.rollout.endpoint.streaming import settled
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.grammar import Grammar, grammar_for
from fastragen.rollout.formats.grammar_rules import Reasoning, Unenforceable
from fastragen.rollout.formats.protocol import Brief, Reply, Tokens
from fastragen.rollout.formats.template import template_source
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
            grammar = self._grammar(query, prompt) if query.replies else None
        except Refusal as refusal:
            call.answer.set_exception(refusal)
            return
        if not query.replies:
            call.answer.set_result(Answer(len(prompt)))
            return
        self.episode.tools += [tool for tool in query.tools if tool not in self.episode.tools]
        exchange = self.history.begin(call, prompt)
        call.so_far = partial(self._so_far, exchange)
        sampled = yield from self.sampler.reply(prompt, query.max_tokens, partial(self._has_ended, exchange), grammar)
        if not self.session.is_open:
            return
        if sampled.grammar_error is not None:
            call.answer.set_exception(_cannot_enforce(sampled.grammar_error))
        else:
            call.answer.set_result(self._finish(exchange, sampled))

    def _give_notices(self, query: Query) -> None:
        notices = dict(query.notices)
        if (query.max_tokens or 0) > (limit := self.chat.config.max_tokens):
            notices["max_tokens"] = f"replies end at rollout.max_tokens, which is {limit}"
        for option, reason in notices.items():
            self.say_once(f"The agent's option {option!r:.60} is not followed: {reason}.", f"option {option}")

    def _prompt(self, query: Query) -> list[int]:
        context = self.sampler.context
        self.is_out_of_context &= not query.replies
        try:
            if query.tools:
                _ = self.chat.tools  # refuses a template without them
            if self.chat.template.images is not None and (pictures := pictures_of(query.messages)):
                self.chat.template.images.check_count(len(pictures))
            # This only spares encoding a huge request. JSON adds tokens of its own, so the bound is generous.
            as_json = json.dumps([query.messages, query.tools], ensure_ascii=False)
            if not self.chat.template.is_longer_than(as_json, 4 * context):
                prompt = self.history.prompt_for(query)
                if len(prompt) < context or not query.replies:
                    return prompt
        except (UserError, RecursionError) as error:
            raise Refusal(str(error), param="messages") from None
        if query.replies:
            self.is_out_of_context = self.episode.out_of_context = True
        raise Refusal(
            f"This model's maximum context length is {context} tokens, and the messages leave no room for a reply.",
            "context_length_exceeded",
            "messages",
        )

    def _grammar(self, query: Query, prompt: list[int]) -> Grammar | None:
        """Compile what the request demands. A tool that is not strict is held to its schema too, if that can be."""
        if (form := query.form()) is None:
            return None
        reasoning = self._reasoning_after(query, prompt)
        try:
            return grammar_for(form, reasoning, self.chat)
        except Unenforceable as error:
            reason = str(error)
        try:
            grammar = grammar_for(query.form(only_if_strict=True) or form, reasoning, self.chat)
        except Unenforceable as error:
            raise _cannot_enforce(str(error)) from None
        self.say_once(f"The agent's tools that are not strict are not held to their schemas: {reason}.", "loose tools")
        return grammar

    def _reasoning_after(self, query: Query, prompt: list[int]) -> Reasoning:
        """A reply may open reasoning if the model's template knows of it, or a message asks for it."""
        markers, prompt_end = self.chat.markers, self.chat.template.decode(prompt[-PROMPT_END:])
        if markers.opened_by(prompt_end):
            return "open"
        texts = [template_source(self.chat.template.tokenizer), *(message["content"] for message in query.messages)]
        is_known = any(markers.opening in text or markers.closing in text for text in texts)
        return "optional" if is_known and self.chat.config.think and not markers.closed_by(prompt_end) else "none"

    def _so_far(self, exchange: Exchange) -> Answer:
        earlier, sampled = exchange.unfinished
        prompt = exchange.prompt
        reasoning, content = settled(self.chat, exchange.call.query, prompt[-PROMPT_END:], [*earlier, *sampled])
        return Answer(len(prompt), exchange.shared, content, reasoning)

    def _has_ended(self, exchange: Exchange, earlier: Tokens, sampled: Tokens) -> bool:
        """Whether to stop sampling: the reply has a stop text outside its reasoning."""
        query, prompt = exchange.call.query, exchange.prompt
        exchange.unfinished = earlier, sampled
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
        content, stop = _up_to_any(query.stop, reply)
        reply = replace(reply, content=content, actions=[content] if reply.actions else [])
        self.history.finish(exchange, sampled, reply, [call["id"] for call in calls])
        return Answer(
            content=content,
            reasoning=reply.thought,
            calls=calls,
            is_cut_off=sampled.is_cut_off,
            stop=stop,
            prompt_tokens=len(exchange.prompt),
            shared_tokens=exchange.shared,
            reply_tokens=len(sampled.tokens),
            reasoning_tokens=0 if reply.thought is None else reply.reasoning_end - reply.reasoning_offset,
            logprobs=self._logprobs(exchange.prompt[-PROMPT_END:], sampled, reply.text) if query.wants_logprobs else (),
        )

    def _logprobs(self, prompt_end: Tokens, sampled: Sampled, text: str) -> list[tuple[str, float]]:
        """Return the text and the log-prob of each token between the reasoning and the end token."""
        decode = self.chat.template.decode
        span = self.chat.markers.find(decode(prompt_end), text)
        first = 0 if span is None else tokens_to_reach(text[: span.end], sampled.tokens, decode)
        anchor = prompt_end[-1]  # alone, a SentencePiece token would lose its space
        return [
            (decode([anchor, sampled.tokens[at]]).removeprefix(decode([anchor])), logprob)
            for at, logprob in zip(sampled.positions, sampled.logprobs, strict=True)
            if at >= first and sampled.tokens[at] not in self.chat.end_tokens
        ]

    def _read(self, prompt_end: Tokens, tokens: Tokens, query: Query) -> Reply:
        """Parse a reply. If a tool call in it cannot be read, it all stays text, as from an inference server."""
        reply = self.chat.parse(prompt_end, tokens, Brief(tools=query.tools))
        names = [tool["function"]["name"] for tool in query.tools]
        is_answer = reply.content or any(call.name not in names for call in reply.calls)
        if query.demands.schema is not None and is_answer:  # JSON can look like a call, or hold one in a string
            return self.chat.parse(prompt_end, tokens, Brief())
        if any(call.failure for call in reply.calls):
            as_text = self.chat.parse(prompt_end, tokens, Brief())
            return replace(
                reply, content=as_text.content, actions=as_text.actions, calls=[ToolCall("", {}, "", "malformed")]
            )
        for call in reply.calls:
            if call.name not in names:
                call.failure = "unknown"
        return reply


def _cannot_enforce(reason: str) -> Refusal:
    return Refusal(f"The schema cannot be enforced: {reason.rstrip('.')}.", "invalid_json_schema")


def _up_to_any(stops: list[str], reply: Reply) -> tuple[str, str | None]:
    """Return a reply's content up to the first stop text, and that. It may have white space that the content lost."""
    lead = reply.text[: -len(reply.text.lstrip())] if reply.thought is None else ""
    content = lead + (reply.content or "") + reply.text[len(reply.text.rstrip()) :]
    end, stop = min(((content.index(stop), stop) for stop in stops if stop in content), default=(None, None))
    return content[:end].strip(), stop
