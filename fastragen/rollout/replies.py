"""Sample one reply, in as many of its format's stages as it takes."""

import hashlib
import math
import random
from array import array
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fastragen.engines.protocol import Completion, Conversation, Request, Sampling
from fastragen.episode import PROMPT_END, Episode, TokenSet, Turn
from fastragen.model.costs import Costs
from fastragen.rollout.formats.grammar import Grammar, Guide
from fastragen.rollout.formats.protocol import Brief, ReplyFormat, Tokens

_RECALLED_TOKENS = 2**15
_RECALLED_PROMPT_END = 8


@dataclass
class Sampled:
    tokens: list[int] = field(default_factory=list)  # with any that the format wrote between its stages
    positions: list[int] = field(default_factory=list)  # of the sampled ones among them
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    sets: dict[int, TokenSet] = field(default_factory=dict)  # by position, as an episode's `token_sets`
    grammar_error: str | None = None  # why its grammar had to end it early
    is_cut_off: bool = False
    is_out_of_context: bool = False

    @property
    def first_and_last_versions(self) -> list[int]:
        return [self.versions[0], self.versions[-1]]

    def append_to(self, episode: Episode) -> None:
        episode.sampled += [len(episode.tokens) + position for position in self.positions]
        episode.token_sets |= {len(episode.tokens) + position: own for position, own in self.sets.items()}
        episode.tokens += self.tokens
        episode.logprobs += self.logprobs
        episode.token_versions += self.versions
        episode.cut_off += [len(episode.tokens)] if self.is_cut_off else []
        episode.out_of_context |= self.is_out_of_context


class _Order(NamedTuple):
    """How a reply was asked for."""

    max_tokens: int | None
    is_complete: Callable[[Tokens, Tokens], bool] | None
    grammar: Grammar | None
    seeds: list[int]  # of the stages that it has taken


class Sampler:
    """Samples one episode's replies, which depend on its seed and on nothing else that is being played."""

    def __init__(
        self, reply_format: ReplyFormat, sampling: Sampling, seed: int, group: int, context: int, costs: Costs
    ) -> None:
        self.reply_format = reply_format
        self.sampling = sampling
        self.context = context
        self.costs = costs
        self._conversation = Conversation(group)
        self._seed = seed
        self._rng = random.Random(seed)
        self._times_asked: Counter[str] = Counter()
        self._orders: dict[tuple[int, int], _Order] = {}  # by the prompt's length and a hash of the reply

    def reply(
        self,
        prompt: list[int],
        max_tokens: int | None = None,
        is_complete: Callable[[Tokens, Tokens], bool] | None = None,
        grammar: Grammar | None = None,
    ) -> Generator[Request, Completion, Sampled]:
        """Sample a reply.

        `max_tokens` can only lower the format's limit. `is_complete` takes the place of the format's.
        """
        order = _Order(max_tokens, is_complete, grammar, [])
        reply = yield from self._sample(prompt, order, self._conversation)
        self._orders[len(prompt), hash(tuple(reply.tokens))] = order
        return reply

    def reply_again(self, episode: Episode, turn: Turn) -> Generator[Request, Completion, Episode]:
        """Return an episode of this turn alone, as the present weights sample it from the same random numbers."""
        prompt = episode.tokens[turn.context : turn.start]
        order = self._orders[len(prompt), hash(tuple(episode.tokens[turn.start : turn.end]))]
        sampled = yield from self._sample(prompt, order, conversation := Conversation(episode.group))
        conversation.is_over = True
        again = Episode(episode.group, episode.seed, list(prompt), task=episode.task)
        sampled.append_to(again)
        reply = self.reply_format.parse(prompt[-PROMPT_END:], sampled.tokens, Brief(tools=episode.tools))
        again.turns.append(reply.as_turn(0, len(prompt), len(again.tokens), turn.observation))
        return again

    def _sample(
        self, prompt: list[int], order: _Order, conversation: Conversation
    ) -> Generator[Request, Completion, Sampled]:
        max_tokens, is_complete, grammar, seeds = order
        reply_format = self.reply_format
        reply = Sampled()
        guide = None if grammar is None else Guide(grammar)
        guided_from = 0
        for number, stage in enumerate(reply_format.stages):
            wanted = min(
                stage.max_tokens, stage.max_tokens if max_tokens is None else max_tokens - len(reply.positions)
            )
            limit = min(wanted, self.context - len(prompt) - len(reply.tokens))
            whole = prompt + reply.tokens
            has_ended = partial(is_complete or reply_format.is_complete, list(reply.tokens))
            if number == len(seeds):
                seeds.append(self._seed_for(whole))
            allowed = None if guide is None else partial(guide.allowed, reply.tokens[guided_from:])
            ends = reply_format.end_tokens
            completion = yield Request(
                whole, limit, self.sampling, seeds[number], ends, has_ended, conversation, allowed=allowed
            )
            self.costs.count(represented=len(whole) + len(completion.tokens) - 1)
            reply.positions += range(len(reply.tokens), len(reply.tokens) + len(completion.tokens))
            reply.sets |= {len(reply.tokens) + offset: own for offset, own in completion.sets.items()}
            reply.grammar_error = None if guide is None else guide.error
            reply.tokens += completion.tokens
            reply.logprobs += completion.logprobs
            reply.versions += completion.versions
            reply.is_cut_off = completion.reason == "length"
            reply.is_out_of_context = reply.is_cut_off and limit < wanted
            if not reply.is_cut_off or reply.is_out_of_context or len(reply.positions) == max_tokens:
                break
            if stage.continue_with is not None:
                added = stage.continue_with(prompt[-PROMPT_END:], reply.tokens)
                if len(prompt) + len(reply.tokens) + len(added) >= self.context:
                    reply.is_out_of_context = True
                    break
                reply.tokens += added
                if grammar is not None and added:  # they close the reasoning, perhaps in the middle of a character
                    guide, guided_from = Guide(grammar, is_after_reasoning=True), len(reply.tokens)
        return reply

    def end_conversation(self) -> None:
        """Let the engine forget the requests so far, since no later prompt will go on from them."""
        self._conversation.is_over = True
        self._conversation = Conversation(self._conversation.group)

    def _seed_for(self, prompt: list[int]) -> int:
        """Return a request's seed. The chat format's follows from the prompt, as parallel calls come in any order."""
        if self.reply_format.name == "tags":
            return self._rng.getrandbits(63)
        digest = hashlib.sha256(array("q", prompt)).hexdigest()
        self._times_asked[digest] += 1
        return random.Random(f"{self._seed}/{digest}/{self._times_asked[digest]}").getrandbits(63)


def replies_to_draft_from(episodes: list[Episode]) -> list[list[int]]:
    """Return an even sample of a step's replies, each behind the end of its prompt.

    A checkpoint holds them, since other drafts would round a resumed run's log-probs differently.
    """
    every = max(1, math.ceil(sum(len(episode.sampled) for episode in episodes) / _RECALLED_TOKENS))
    return [
        episode.tokens[max(0, turn.start - _RECALLED_PROMPT_END) : turn.end]
        for episode in episodes[::every]
        for turn in episode.turns
    ]
