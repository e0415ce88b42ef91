"""The record that flows from the rollout to the update."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

ROLLOUTS_VERSION = 1  # of an episode as it is saved
DECIMALS = 9  # returns are rounded, so that the order of equal rewards cannot look like variance
AGENT_ERROR = "agent_error"  # the note that holds the traceback of an agent that forfeited its episode
PROMPT_END = 32  # how many of a prompt's last tokens can bear on how its reply is read

TokenSet = bytes  # some tokens of the vocabulary; see model/token_sets.py


@dataclass
class ToolCall:
    name: str  # empty if the call could not be read
    arguments: dict[str, Any]
    result: str = ""  # as the model is shown it
    failure: Literal["malformed", "unknown", "error", "not_run"] | None = None
    seconds: float = 0.0

    def as_result(self) -> dict[str, Any]:
        """Return the chat message that answers this call."""
        return {"role": "tool", "name": self.name or "unknown", "content": self.result}


@dataclass
class Turn:
    """One reply. Positions index the episode's tokens."""

    start: int  # the first token after the prompt
    reasoning_end: int  # the first token that is not wholly reasoning
    end: int
    observation: str  # what the model was replying to
    reply: str
    actions: list[str] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # one for each action taken, then any penalty
    invalid: bool = False
    context: int = 0  # the first token that the model could see
    # How many steps the weights had finished at its first and its last sampled token. A demonstration has none.
    versions: list[int] | None = None
    # The rest is set in the chat format only.
    reasoning_offset: int = 0  # how many of the reply's tokens come before its reasoning, such as a marker
    thought: str | None = None  # the text between the markers of reasoning, if the reply has those
    content: str | None = None  # the text outside those markers and the calls
    calls: list[ToolCall] = field(default_factory=list)
    shared: int | None = None  # for an agent's call: the tokens of its prompt that an earlier call of the episode had

    @property
    def reasoning_start(self) -> int:
        return self.start + self.reasoning_offset


@dataclass
class Episode:
    """One play of a task, as token ids.

    Tokens are only ever appended, so every turn is trained on exactly the context that it was sampled in. When old
    turns leave the context, the whole new prompt is appended, and starts a sequence of its own.
    """

    group: int
    seed: int  # of the task; the same throughout a group
    tokens: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)  # positions of the tokens that the model chose: these carry loss
    logprobs: list[float] = field(default_factory=list)  # the engine's, one for each sampled token
    turns: list[Turn] = field(default_factory=list)
    # As a turn's `versions`, for each sampled token. It is not saved, and is empty if the episode was not played.
    token_versions: list[int] = field(default_factory=list, kw_only=True)
    # By position, the set that a token was drawn from, if that was not the whole vocabulary. It is not saved.
    token_sets: dict[int, TokenSet] = field(default_factory=dict, kw_only=True)
    success: bool = False  # never for an episode with an error or a forfeit
    forfeit: Literal["no_answer", "agent_failed"] | None = None  # why nothing could judge what the model did
    unjudged: bool = False  # none of the reward functions that decide success applied to it
    unrewarded: bool = False  # its task gave it no reward, so only a teacher trains it
    out_of_context: bool = False
    error: str | None = None  # set if the environment failed or hung; the episode is then left out
    task: str = ""  # its label in a mixture
    kept: bool = False  # by the filter
    pilot: bool = False  # screening played it to see whether its group is worth completing
    engine: int = 0  # the rank that played it
    logprob_gap: float | None = None  # between the engine and the trainer, if that has scored tokens of its own weights
    metrics: dict[str, float] = field(default_factory=dict)  # the latest that the task gave in info["metrics"]
    rewards: dict[str, float] = field(default_factory=dict)  # of each function in env.reward, without its weight
    notes: dict[str, str] = field(default_factory=dict)  # any text that those functions logged
    format: str = "tags"
    messages: list[dict[str, Any]] = field(default_factory=list)  # of the first prompt, in the chat format
    tools: list[dict[str, Any]] = field(default_factory=list)  # their schemas
    cut_off: list[int] = field(default_factory=list)  # the `end` of each turn that ran into a limit on its length

    @property
    def total_reward(self) -> float:
        return round(math.fsum(reward for turn in self.turns for reward in turn.rewards), DECIMALS)

    def reward_from(self, name: str | None) -> float:
        """One reward function's value, without its weight, or with None the whole return. No value counts as 0."""
        return self.total_reward if name is None else round(self.rewards.get(name, 0.0), DECIMALS)

    @property
    def usable(self) -> bool:
        return self.error is None and bool(self.sampled)

    def stale_tokens(self, version: int) -> int:
        """How many of its tokens were sampled by weights other than these."""
        return len(self.token_versions) - self.token_versions.count(version)

    def sequences(self) -> list[tuple[list[int], list[int]]]:
        """Each run of tokens that the model saw as one, with the sampled positions in it."""
        bounds = sorted({0, *(turn.context for turn in self.turns), len(self.tokens)})
        return [(self.tokens[a:b], [i - a for i in self._sampled_between(a, b)]) for a, b in pairwise(bounds)]

    def turn_spans(self) -> list[tuple[int, float]]:
        """Each turn's count of sampled tokens, and its reward."""
        return [(len(self._sampled_between(turn.start, turn.end)), math.fsum(turn.rewards)) for turn in self.turns]

    def clear(self) -> None:
        """Forget what was played, so that the same task can be played again."""
        vars(self).update(vars(Episode(self.group, self.seed, task=self.task, pilot=self.pilot, engine=self.engine)))

    def append_sampled(self, tokens: list[int], logprobs: list[float]) -> None:
        self.sampled += range(len(self.tokens), len(self.tokens) + len(tokens))
        self.tokens += tokens
        self.logprobs += logprobs

    def prompt_end(self, start: int) -> list[int]:
        """Return the last tokens before a reply, which show whether the prompt has opened its reasoning."""
        return self.tokens[max(start - PROMPT_END, 0) : start]

    def _sampled_between(self, start: int, end: int) -> list[int]:
        return self.sampled[bisect_left(self.sampled, start) : bisect_left(self.sampled, end)]


Pick = tuple[Episode, Turn]


def has_images(tokens: Iterable[int]) -> bool:
    """Whether any of these tokens is a part of an image. Only those have negative ids."""
    return min(tokens, default=0) < 0


def by_group(episodes: list[Episode]) -> dict[int, list[Episode]]:
    members = defaultdict(list)
    for episode in episodes:
        members[episode.group].append(episode)
    return members


def varied_groups(episodes: list[Episode], reward: str | None = None) -> list[int]:
    """The groups whose returns, or values of one `reward`, are not all equal."""
    return [group for group, own in by_group(episodes).items() if len({e.reward_from(reward) for e in own}) > 1]
