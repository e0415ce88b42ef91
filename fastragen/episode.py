"""The record that flows from the rollout to the update."""

import math
from dataclasses import dataclass, field


@dataclass
class Turn:
    """One reply. Positions index the episode's tokens."""

    start: int  # the first token after the prompt's <think>
    reasoning_end: int  # the first token that holds any of the tag that closes the reasoning
    end: int
    observation: str  # what the model was replying to
    reply: str
    actions: list[str] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # one for each action taken, then any penalty
    invalid: bool = False


@dataclass
class Episode:
    """Tokens are only ever appended, so every turn is trained on exactly the context it was sampled in."""

    group: int
    seed: int  # of the task; the same throughout a group
    tokens: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)  # positions of the tokens that the model chose: these carry loss
    logprobs: list[float] = field(default_factory=list)  # the engine's, one for each sampled token
    turns: list[Turn] = field(default_factory=list)
    success: bool = False
    out_of_context: bool = False
    error: str | None = None  # set if the environment failed or hung; the episode is then left out
    engine: int = 0  # the rank that played it
    logprob_gap: float | None = None  # between the engine and the trainer, if the trainer has scored it

    @property
    def total_reward(self) -> float:
        """Rounded, so that the order of equal rewards cannot look like variance."""
        return round(math.fsum(reward for turn in self.turns for reward in turn.rewards), 9)

    @property
    def usable(self) -> bool:
        return self.error is None and bool(self.sampled)

    def append_sampled(self, tokens: list[int], logprobs: list[float]) -> None:
        self.sampled += range(len(self.tokens), len(self.tokens) + len(tokens))
        self.tokens += tokens
        self.logprobs += logprobs
