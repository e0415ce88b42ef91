"""An agent's calls as token ids, and the episode that they make.

A call whose messages are an earlier call's, then its reply unchanged, then others, continues the ids that were
sampled. Any other is encoded whole by the chat template, and starts a sequence of its own.
"""

import time
from array import array
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fastragen.data.messages import Message, Messages, as_text
from fastragen.episode import Episode, ToolCall
from fastragen.rollout.endpoint.protocol import Query
from fastragen.rollout.endpoint.session import Call
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.protocol import Brief, Reply, Tokens
from fastragen.rollout.replies import Sampled
from fastragen_kernels.tree import common_prefix


@dataclass(eq=False)
class Exchange:
    call: Call
    number: int  # from 1, in the order of arrival
    prompt: list[int]
    shared: int  # how many of the prompt's tokens an earlier call had, in its prompt or its reply
    unfinished: tuple[Tokens, Tokens] = ((), ())  # its reply's tokens, of earlier stages and of this one
    sampled: Sampled | None = None
    reply: Reply | None = None
    sampled_content: str = ""  # with any stop text, which the reply's own lacks


class History:
    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat
        self.exchanges: list[Exchange] = []
        self._by_conversation: dict[int, list[Exchange]] = defaultdict(list)  # by the hash of the messages and reply
        self._awaited: dict[str, tuple[ToolCall, float]] = {}  # by id, each call with no result yet, and its time
        self._sequences: list[bytes] = []  # the token ids so far, sorted, without those that a later sequence continues

    def prompt_for(self, query: Query) -> list[int]:
        if query.replies:
            self._note_results(query.messages)
        if (parent := self._continued_by(query)) is None:
            return self.chat.first_prompt(Brief(tools=query.tools), list(map(_for_the_template, query.messages)))
        assert parent.sampled is not None
        added = list(map(_for_the_template, query.messages[len(parent.call.query.messages) + 1 :]))
        return parent.prompt + parent.sampled.tokens + self.chat.next_prompt(parent.sampled.tokens[-1], added)

    def begin(self, call: Call, prompt: list[int]) -> Exchange:
        self.exchanges.append(Exchange(call, len(self.exchanges) + 1, prompt, self._add_sequence(prompt)))
        return self.exchanges[-1]

    def finish(self, exchange: Exchange, sampled: Sampled, reply: Reply, call_ids: list[str]) -> None:
        exchange.sampled = sampled
        exchange.reply = reply
        said = {"content": exchange.sampled_content}
        self._by_conversation[_hashes([*exchange.call.query.messages, said])[-1]].append(exchange)
        self._awaited |= {name: (call, time.perf_counter()) for name, call in zip(call_ids, reply.calls, strict=False)}
        self._add_sequence(exchange.prompt + sampled.tokens)

    def fill(self, episode: Episode) -> None:
        """Make a turn of each reply that the agent has seen, in the order of the calls."""
        context = 0
        for exchange in self.exchanges:
            if exchange.sampled is None or exchange.reply is None or not exchange.call.is_delivered:
                continue
            messages = exchange.call.query.messages
            episode.messages = episode.messages or messages
            if exchange.prompt[: len(episode.tokens) - context] != episode.tokens[context:]:
                context = len(episode.tokens)
            episode.tokens[context:] = exchange.prompt
            start = len(episode.tokens)
            exchange.sampled.append_to(episode)
            episode.turns.append(exchange.reply.as_turn(context, start, len(episode.tokens), as_text(messages)))
            episode.turns[-1].shared = exchange.shared
            episode.turns[-1].versions = exchange.sampled.first_and_last_versions

    def _continued_by(self, query: Query) -> Exchange | None:
        """Return the exchange that the query continues: the longest, and of those the latest."""
        for conversation in reversed(_hashes(query.messages)):
            candidates = self._by_conversation.get(conversation, [])
            for exchange in sorted(candidates, key=lambda exchange: -exchange.number):
                if _is_continued(exchange, query):
                    return exchange
        return None

    def _add_sequence(self, tokens: list[int]) -> int:
        """Record a sequence, and return the longest start that it shares with an earlier one.

        The sequences are sorted, so only its two neighbours need comparing.
        """
        new = array("q", tokens).tobytes()
        place = bisect_left(self._sequences, new)
        neighbours = self._sequences[max(place - 1, 0) : place + 1]
        is_continuation = place > 0 and new.startswith(neighbours[0])
        self._sequences[place - is_continuation : place] = [new]
        overlaps = (common_prefix(np.frombuffer(old, np.int64), np.frombuffer(new, np.int64)) for old in neighbours)
        return max(overlaps, default=0)

    def _note_results(self, messages: Messages) -> None:
        """Record what the agent says that its tools returned. Their time is the time until it calls again."""
        for message in messages:
            if message["role"] == "tool" and (awaited := self._awaited.pop(str(message.get("tool_call_id")), None)):
                call, since = awaited
                call.result = message["content"]
                call.seconds = time.perf_counter() - since


def _hashes(messages: Messages) -> list[int]:
    """Return a hash of the texts in each start of the conversation, from the empty one to the whole."""
    return list(accumulate((hash(message["content"].strip()) for message in messages), initial=0))


def _is_continued(exchange: Exchange, query: Query) -> bool:
    before = exchange.call.query
    count = len(before.messages)
    return (
        exchange.reply is not None
        and exchange.call.is_delivered
        and len(query.messages) > count + 1
        and _says_the_same(query.messages[count], exchange.reply, exchange.sampled_content)
        and query.tools == before.tools
        and query.messages[:count] == before.messages
    )


def _says_the_same(message: Message, reply: Reply, content: str) -> bool:
    """Whether a message repeats a reply. It may leave out the reasoning, as most clients do, but not change it."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    made = [{"name": call.name, "arguments": call.arguments} for call in reply.calls if call.failure != "malformed"]
    return (
        message["role"] == "assistant"
        and message["content"].strip() == content
        and functions == made
        and message.get("reasoning_content", reply.thought or "").strip() == (reply.thought or "")
    )


def _for_the_template(message: Message) -> Message:
    """Copy the reasoning to each key that a template may read. gpt-oss refuses `thinking` beside text and a call."""
    if "reasoning_content" not in message:
        return message
    has_both = message["content"] and message.get("tool_calls")
    return message | dict.fromkeys(
        ["reasoning"] if has_both else ["reasoning", "thinking"], message["reasoning_content"]
    )
