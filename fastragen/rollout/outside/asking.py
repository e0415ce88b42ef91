"""Ask an outside model for an episode's replies, under the limits that a local model has."""

import random
import threading
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from fastragen.config.schema import RolloutConfig
from fastragen.data.messages import Message, Messages, Observation, as_text
from fastragen.engines.protocol import Sampling
from fastragen.episode import Episode
from fastragen.errors import ImageError
from fastragen.rollout.formats.protocol import Brief, Reply
from fastragen.rollout.outside.client import ChatClient, Filtered, Overflow, Said
from fastragen.rollout.outside.episodes import TextTurn
from fastragen.rollout.outside.formats import TextFormat, as_sent
from fastragen.rollout.prompts import note_opening
from fastragen.rollout.runtime.failures import Failure
from fastragen.rollout.runtime.waits import Inbox, Wait
from fastragen.rollout.summary import Notices


class Asked(NamedTuple):
    said: Said
    is_out_of_context: bool  # which has cut it off

    def append_to(self, episode: Episode, reply: Reply, observation: Observation) -> None:
        turn = reply.as_turn(0, 0, 0, as_text(observation))
        usage = None if self.said.usage is None else self.said.usage.model_dump()
        episode.turns.append(TextTurn(**vars(turn), is_cut_off=self.said.is_cut_off, usage=usage))
        episode.out_of_context |= self.is_out_of_context


class Asker:
    """Does for one episode of an outside model what a `Sampler` does for a local one."""

    def __init__(
        self,
        client: ChatClient,
        reply_format: TextFormat,
        config: RolloutConfig,
        sampling: Sampling,
        seed: int,
        notices: Notices,
    ) -> None:
        self.client = client
        self.reply_format = reply_format
        self.config = config
        self.notices = notices
        self._rng = random.Random(seed)
        self._history: list[tuple[Observation, Message]] = []
        options = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,  # even at 1, as a server's default may be the model's own
            "top_k": sampling.top_k,
            "chat_template_kwargs": config.template or None,
        }
        self._options = {name: value for name, value in options.items() if value is not None}

    def add_turn(
        self, episode: Episode, brief: Brief, observation: Observation
    ) -> Generator[Wait, Any, Failure | bool]:
        """Add the reply to an observation as a turn. Return False if the context has no room for one."""
        if not episode.turns:
            note_opening(episode, self.reply_format, brief, observation)
        window = self.config.context_turns
        shown = self._history[max(0, len(self._history) - window + 1) :] if window else self._history
        first, *later = [*(seen for seen, _ in shown), observation]
        messages = self.reply_format.opening(brief, first)
        for (_, own), following in zip(shown, later, strict=True):
            messages += [own, *self.reply_format.following(following)]
        asked = yield from self.ask(messages, brief.tools)
        if not isinstance(asked, Asked):
            return asked or False
        reply, message = self.reply_format.parse(asked.said, brief)
        asked.append_to(episode, reply, observation)
        self._history.append((observation, message))
        return True

    def ask(
        self,
        messages: Messages,
        tools: Sequence[dict[str, Any]],
        max_tokens: int | None = None,
        demands: dict[str, Any] | None = None,
    ) -> Generator[Wait, Any, Asked | Failure | None]:
        """Return a reply, or None if the messages fill the context.

        `max_tokens` can only lower the config's. `demands` are further options, about the reply's form.
        """
        limit = min(max_tokens or self.config.max_tokens, self.config.max_tokens)
        options = self._options | {"seed": self._rng.getrandbits(31)} | ({"tools": list(tools)} if tools else {})
        options |= demands or {}
        inbox = Inbox()

        def request() -> None:
            try:
                inbox.post(self._within_context(options | {"messages": as_sent(messages)}, limit))
            except Exception as error:
                inbox.post(error)

        threading.Thread(target=request, daemon=True).start()
        result = yield Wait(inbox, is_timed=False, cause="the model")  # rollout.env_timeout is for tasks
        if isinstance(result, Filtered | ImageError):
            return Failure(str(result))
        if isinstance(result, Exception):
            raise result
        if result is not None:
            self._give_notices(result.said, limit, bool(tools))
        return result

    def end_conversation(self) -> None:
        self._history = []

    def _within_context(self, options: dict[str, Any], limit: int) -> Asked | None:
        """Ask within both the server's context and `rollout.max_context`. Only a reply tells the prompt's length."""
        try:
            said = self.client.complete(options | {"max_tokens": limit})
        except Overflow:
            try:  # it may be only the limit that does not fit, and then the context is the lower one
                said = self.client.complete(options)
            except Overflow:
                return None
        if (usage := said.usage) is None:
            return Asked(said, is_out_of_context=False)
        if self.config.max_context is not None:
            room = self.config.max_context - usage.prompt_tokens
            if room <= 0:
                return None
            if room < min(limit, usage.completion_tokens):
                said = self.client.complete(options | {"max_tokens": room})
                return Asked(said, said.is_cut_off)
        return Asked(said, said.is_cut_off and usage.completion_tokens < limit)

    def _give_notices(self, said: Said, limit: int, has_tools: bool) -> None:
        say = self.notices.once_in_a_run
        if said.usage is None and self.config.max_context is not None:
            say("The server does not count tokens, so its own context applies, and not rollout.max_context.", "usage")
        if said.usage is not None and said.usage.completion_tokens > limit:
            say(f"The server gave a reply of {said.usage.completion_tokens} tokens, over the limit of {limit}.", "long")
        if has_tools and not said.calls and "<tool_call>" in said.content:
            say(
                "The server gave a tool call as text, which counts as an answer. Either the call is malformed, or the "
                "server needs a parser for this model's calls.",
                "unparsed",
            )
