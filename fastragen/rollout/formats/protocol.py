"""What the driver needs from a reply format: the prompts, when a reply stops, and how to read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fastragen.data.messages import Observation
from fastragen.episode import ToolCall, Turn
from fastragen.rollout.formats.template import ChatTemplate

Tokens = Sequence[int]


@dataclass(frozen=True)
class Brief:
    """What stays the same throughout an episode: its instruction, its limit on actions and its tools."""

    instruction: str = ""
    max_actions: int = 1
    tools: Sequence[dict[str, Any]] = ()  # their schemas


@dataclass(frozen=True)
class Stage:
    """One request to the engine. A reply goes on to its next stage only if it was cut off at `max_tokens`."""

    max_tokens: int
    # Given the prompt's end and the reply so far, the tokens to append after such a cut. They carry no loss.
    continue_with: Callable[[Tokens, Tokens], list[int]] | None = None


@dataclass(frozen=True)
class Reply:
    """A reply as its format reads it. `Turn` describes the fields."""

    text: str
    reasoning_end: int  # in tokens, from the reply's start
    actions: list[str]
    reasoning_offset: int = 0
    thought: str | None = None
    content: str | None = None
    calls: list[ToolCall] = field(default_factory=list)

    def as_turn(self, context: int, start: int, end: int, observation: str) -> Turn:
        return Turn(
            start=start,
            reasoning_end=start + self.reasoning_end,
            end=end,
            observation=observation,
            reply=self.text,
            actions=self.actions,
            context=context,
            reasoning_offset=self.reasoning_offset,
            thought=self.thought,
            content=self.content,
            calls=self.calls,
        )


@dataclass(frozen=True)
class Draft:
    """What a reply is to say, in no particular format."""

    reasoning: str
    actions: Sequence[str]
    calls: Sequence[ToolCall] = ()


class ReplyFormat(Protocol):
    name: str
    end_tokens: frozenset[int]  # each of these ends a reply
    stages: list[Stage]
    supplied_start: str  # what the prompt has written of each reply, and a reward function will look for
    keeps_reasoning_apart: bool  # from a message's content, when it is given to a reward function

    @property
    def template(self) -> ChatTemplate: ...

    def first_prompt(self, brief: Brief, observation: Observation) -> list[int]:
        """The tokens that open a conversation, up to where the model takes over."""

    def next_prompt(self, last_token: int, observation: Observation) -> list[int]:
        """The tokens between a reply that ended in `last_token` and the next reply."""

    def is_complete(self, earlier: Tokens, sampled: Tokens) -> bool:
        """Whether a reply is finished without an end token. `earlier` holds its tokens from earlier stages."""

    def parse(self, prompt_end: Tokens, tokens: Tokens, brief: Brief) -> Reply: ...

    def write(self, prompt_end: Tokens, draft: Draft) -> list[int]:
        """The tokens of a reply that says this, up to where sampling would stop."""

    def read_message(self, text: str) -> tuple[str, str]:
        """Split an assistant's message, in this format or in plain text, into its reasoning and its answer."""

    def explain_no_answers(self, turns: list[Turn], replies: list[list[int]]) -> str | None:
        """If none of these turns has given its task an answer, say why, and what to change."""

    def add_end_tokens(self, tokens: set[int]) -> None: ...
