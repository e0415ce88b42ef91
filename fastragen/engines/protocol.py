"""What a rollout needs from an inference engine: token ids in, token ids and log-probs out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Literal, Protocol

from fastragen.episode import TokenSet

Reason = Literal["end_token", "complete", "length"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    is_trained_on: bool = False

    @property
    def keeps_sets(self) -> bool:
        """Whether the trainer will need the tokens that top-k and top-p have left."""
        return self.is_trained_on and (self.top_p < 1 or self.top_k is not None)


@dataclass(eq=False)
class Conversation:
    """Requests whose prompts may go on from each other's replies. Until it is over, they are worth keeping cached.

    Once it is over, any that is still running ends at its next token.
    """

    group: int = 0  # of its episode. A group's replies tend to be alike.
    is_over: bool = False


@dataclass(frozen=True)
class Begun:
    """The start of a reply that was broken off, with the log-probs and the sets that it was sampled with."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sets: dict[int, TokenSet] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    seed: int  # fixes the draws, whatever else is in the batch
    end_tokens: frozenset[int]
    is_complete: Callable[[Sequence[int]], bool]  # asked after each token, with all that were sampled so far
    conversation: Conversation = field(default_factory=Conversation)
    begun: Begun = Begun()  # the reply goes on from here, and its completion starts with this
    # The tokens that may follow these of the reply, or None for any. It may also be asked about wrong drafts.
    allowed: Callable[[Sequence[int]], TokenSet | None] | None = None

    @property
    def is_restricted(self) -> bool:
        return self.allowed is not None or self.sampling.keeps_sets


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the token that ended it
    logprobs: list[float]  # under the distribution that was sampled from
    reason: Reason
    versions: list[int] = field(default_factory=list)  # of the weights, for each token; engines leave it empty
    sets: dict[int, TokenSet] = field(default_factory=dict)  # by a token's number, if it was drawn from fewer than all


class Engine(Protocol):
    @property
    def tokens_computed(self) -> int:
        """So far; not those that it found in its cache."""

    def loaded(self) -> AbstractContextManager[None]:
        """Inside, the engine holds the trainer's weights, which must not change. Nested blocks share one sync."""

    def awake(self) -> AbstractContextManager[None]:
        """Inside, the engine is `loaded` and takes requests. Nothing cached outlives the block."""

    def recall(self, replies: Sequence[list[int]]) -> None:
        """Take some earlier replies to draft from, in the blocks that follow. They do not change what is sampled."""

    def submit(self, key: int, request: Request) -> None: ...

    def step(self) -> list[tuple[int, Completion]]:
        """Advance every request by about a token, or by more with drafts, and return those that finished."""

    def unfinished(self) -> dict[int, Begun]:
        """Return what the other requests have sampled so far. They end with the `awake` block."""


class Reentrant:
    """A context that can be nested. Only the outermost block enters and leaves the one that it wraps."""

    def __init__(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._context = context
        self._is_entered = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if self._is_entered:
            yield
            return
        self._is_entered = True
        try:
            with self._context():
                yield
        finally:
            self._is_entered = False


def finish_reason(request: Request, tokens: list[int]) -> Reason | None:
    if tokens[-1] in request.end_tokens:
        return "end_token"
    if request.conversation.is_over or request.is_complete(tokens):
        return "complete"
    return "length" if len(tokens) >= request.max_tokens else None
