"""A request while it runs."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fastragen.model.forest import NOTHING, Indices
from fastragen.rollout.engines import Request


@dataclass(eq=False)
class Running:
    request: Request
    rng: random.Random
    tokens: list[int]
    lag: int = 0  # of the rotary positions after its prompt
    logprobs: list[float] = field(default_factory=list)
    path: Indices = field(default_factory=lambda: NOTHING)  # the slots of the tokens that are cached


class Advanced(NamedTuple):
    """The sequences that took part in a step, and what their next tokens are drawn from."""

    sequences: list[Running]
    hidden: Tensor  # the distinct last hidden states
    rows: list[int]  # each sequence's among those
    tokens_computed: int
