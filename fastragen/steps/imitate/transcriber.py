"""Write a conversation as the episode that a rollout would have recorded, had the model given those replies."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from fastragen.config.schema import RolloutConfig
from fastragen.data.messages import Observation, as_messages, as_text
from fastragen.episode import Episode
from fastragen.rollout.formats.protocol import Brief, Draft, Reply, ReplyFormat
from fastragen.rollout.prompts import next_prompt, note_opening
from fastragen.rollout.replies import Sampled
from fastragen_kernels.tree import common_prefix

logger = logging.getLogger(__name__)

# The tokens of a reply that carry loss. "words" leaves out the markers that close its reasoning and its answer.
Learnt = Literal["all", "words", "nothing"]


@dataclass
class Exchange:
    observation: Observation
    reply: Draft
    rewards: list[float] = field(default_factory=list)
    learnt: Learnt = "all"


@dataclass
class Conversation:
    reply_format: ReplyFormat
    brief: Brief
    exchanges: list[Exchange]
    task: str = ""  # its label in a mixture
    seed: int = 0
    success: bool = False


class Transcriber:
    def __init__(self, config: RolloutConfig, context: int) -> None:
        self.config = config
        self.context = context
        self._has_warned = False

    def episode(self, conversation: Conversation, group: int) -> Episode:
        """Return the episode, which ends before the first turn that does not fit in the context."""
        episode = Episode(group, conversation.seed, task=conversation.task, success=conversation.success)
        for exchange in conversation.exchanges:
            if not self._append(episode, exchange, conversation.reply_format, conversation.brief):
                episode.out_of_context = True
                break
        return episode

    def _append(self, episode: Episode, exchange: Exchange, reply_format: ReplyFormat, brief: Brief) -> bool:
        """Add a turn, and return whether it fits."""
        messages = as_messages(exchange.observation)
        texts = [brief.instruction, exchange.reply.reasoning, *(message["content"] for message in messages)]
        if any(reply_format.template.is_longer_than(text, self.context) for text in (*texts, *exchange.reply.actions)):
            return False
        if episode.turns:
            results = [message["content"] for message in messages if message["role"] == "tool"]
            for call, result in zip(episode.turns[-1].calls, results, strict=False):
                call.result = result
        else:
            note_opening(episode, reply_format, brief, exchange.observation)
        context_start, prompt = next_prompt(
            episode, reply_format, brief, exchange.observation, self.config.context_turns
        )
        start = len(episode.tokens) + len(prompt)
        episode.tokens += prompt
        tokens = reply_format.write(episode.prompt_end(start), exchange.reply)
        if start + len(tokens) - context_start > self.context:
            del episode.tokens[start - len(prompt) :]
            return False
        reply = reply_format.parse(episode.prompt_end(start), tokens, brief)
        learnt = _with_loss(exchange, tokens, reply, partial(reply_format.write, episode.prompt_end(start)))
        Sampled(tokens, learnt, [0.0] * len(learnt)).append_to(episode)
        episode.turns.append(reply.as_turn(context_start, start, len(episode.tokens), as_text(exchange.observation)))
        episode.turns[-1].rewards = exchange.rewards
        has_budget = reply_format.name == "tags" or reply.thought is not None
        if learnt:
            self._notice_if_too_long(len(tokens), reply.reasoning_end if has_budget else 0)
        return True

    def _notice_if_too_long(self, length: int, reasoning_length: int) -> None:
        budget = self.config.think_budget
        if not self._has_warned and (length > self.config.max_tokens or reasoning_length > (budget or length)):
            self._has_warned = True
            logger.warning(
                "A reply has %d tokens, %d of them reasoning. It is learnt whole, but a rollout would cut it off at "
                "rollout.max_tokens (%d)%s.",
                *(length, reasoning_length, self.config.max_tokens),
                "" if budget is None else f" or rollout.think_budget ({budget})",
            )


def _with_loss(exchange: Exchange, tokens: list[int], reply: Reply, write: Callable[[Draft], list[int]]) -> list[int]:
    """Return the positions in a reply's tokens that carry loss."""
    if exchange.learnt != "words":
        return list(range(len(tokens))) if exchange.learnt == "all" else []
    # The answer's tokens are those that another answer would not have.
    own, other = np.array(tokens), np.array(write(replace(exchange.reply, actions=["¿"], calls=())))
    start = common_prefix(own, other)
    end = len(tokens) - common_prefix(own[::-1], other[::-1])
    return sorted({*range(reply.reasoning_end), *range(start, end)})
