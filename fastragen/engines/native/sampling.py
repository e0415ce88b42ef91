"""A request while it runs, and how its tokens are drawn from logits."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastragen.engines.protocol import Reason, Request, Sampling, finish_reason
from fastragen.engines.restriction import Restriction, truncated
from fastragen.episode import TokenSet
from fastragen.errors import RunError
from fastragen_kernels.devices import upload
from fastragen_kernels.tree import Indices

_BLOCK = 128

# [5, draws]: the row of the logits, a number in [0, 1), the temperature, top-p, and top-k or 0.
Draws = NDArray[np.float64]


@dataclass(eq=False, slots=True)
class Running:
    key: int
    request: Request
    tokens: list[int] = field(default_factory=list)  # those that it has sampled
    logprobs: list[float] = field(default_factory=list)
    sets: dict[int, TokenSet] = field(default_factory=dict)
    reason: Reason | None = None  # once it has finished
    learned: int = 0  # how many of its tokens the drafter has seen
    settings: tuple[float, float, int] = field(init=False)  # of its sampling, as `Draws` has them
    _uniforms: list[float] = field(default_factory=list)
    _rng: random.Random = field(init=False)

    def __post_init__(self) -> None:
        sampling = self.request.sampling
        self.settings = sampling.temperature, sampling.top_p, sampling.top_k or 0
        self._rng = random.Random(self.request.seed)
        self.tokens += self.request.begun.tokens
        self.logprobs += self.request.begun.logprobs
        self.sets |= self.request.begun.sets

    def uniform(self, number: int) -> float:
        """Return the random number for one of its reply's tokens. Asking uses none up, so drafts cannot shift them."""
        while len(self._uniforms) <= number:
            self._uniforms.append(self._rng.random())
        return self._uniforms[number]

    def allowed_after(self, guessed: Sequence[int] = ()) -> TokenSet | None:
        """Return what its grammar allows behind its tokens, and then these."""
        return None if self.request.allowed is None else self.request.allowed([*self.tokens, *guessed])

    def take(self, token: int, logprob: float, drawn_from: TokenSet | None = None) -> None:
        if drawn_from is not None:
            self.sets[len(self.tokens)] = drawn_from
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.reason = finish_reason(self.request, self.tokens)


def draws_for(sequences: Sequence[Running], numbers: Sequence[int], rows: Sequence[int] | Indices) -> Draws:
    """Describe drawing each sequence's token of that number, from that row of logits."""
    draws = np.empty((5, len(sequences)))
    draws[0] = rows
    draws[1] = list(map(Running.uniform, sequences, numbers))
    settings = [sequence.settings for sequence in sequences]
    draws[2:] = np.array(settings[:1] if settings.count(settings[0]) == len(settings) else settings).T
    return draws


def check_finite(logprobs: Sequence[float] | NDArray[np.float64]) -> None:
    if not np.isfinite(np.asarray(logprobs)).all():
        raise RunError("The model's logits are not finite. If training has diverged, lower train.lr.")


def draw_tokens(logits: Tensor, draws: Draws, has_kernel: bool) -> Tensor:
    """Return float64 [draws, 2]: each token and its log-prob. On a GPU nothing here waits for the device."""
    if has_kernel:
        from fastragen_kernels.decoding.sampling import sample_tokens

        return sample_tokens(logits, upload(draws, logits.device))
    drawn = logits.new_empty(draws.shape[1], 2, dtype=torch.float64)
    for temperature, top_p, top_k in set(zip(*draws[2:].tolist(), strict=True)):
        own = np.flatnonzero(np.equal(draws[2:].T, (temperature, top_p, top_k)).all(1))
        rows, uniforms, places = (upload(x, logits.device) for x in (draws[0, own].astype(int), draws[1, own], own))
        tokens, logprobs = sample(logits, rows, uniforms, Sampling(temperature, top_p, int(top_k) or None))
        drawn[places] = torch.stack([tokens.double(), logprobs.double()], 1)
    return drawn


class RestrictedDraws:
    """A pass's draws, of which some are from fewer tokens. `sequences` has each draw's."""

    def __init__(self, sequences: list[Running], find_allowed: Callable[[], list[TokenSet | None]]) -> None:
        """`find_allowed` is called once the model's pass is launched, so that a GPU works while the grammars do."""
        self._samplings = [sequence.request.sampling for sequence in sequences]
        self._find_allowed = find_allowed

    def draw(self, logits: Tensor, draws: Draws, has_kernel: bool) -> Tensor:
        """Do as `draw_tokens` does. This overwrites `logits` and `draws`."""
        own_rows = np.arange(draws.shape[1])
        if len(logits) != len(own_rows) or (draws[0] != own_rows).any():
            logits = logits.index_select(0, upload(draws[0].astype(np.int64), logits.device))
            draws[0] = own_rows
        self.restriction = Restriction(logits, self._find_allowed(), self._samplings, has_kernel)
        draws[3:, self.restriction.is_truncated] = [[1], [0]]
        return draw_tokens(logits, draws, has_kernel)


def sample(logits: Tensor, rows: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Sample a token from each of these `rows` of logits, given a number in [0, 1). Return them and their log-probs.

    Inverting the CDF takes one random number for each token, so every request can have a generator of its own.
    Broken logits are not an error here: their log-prob is NaN.
    """
    if sampling.temperature == 0:
        peaks, tokens = logits.max(1)
        return tokens[rows], (peaks - peaks)[rows]  # 0, or NaN
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    probs = truncated(logits, sampling).softmax(1)
    if spare := -probs.shape[1] % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, spare))
    # A block first, and then a token in it: a running sum over the whole vocabulary would cost more than the softmax.
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block, within = _invert(blocks.sum(2)[rows], uniforms[:, None])
    tokens = (block * _BLOCK + _invert(blocks[rows, block[:, 0]], within)[0])[:, 0]
    return tokens, probs[rows, tokens].log()


def _invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column that each draw falls in, and how far into it, which is again uniform."""
    cdf = masses.cumsum(1, dtype=torch.float64)
    point = uniforms * cdf[:, -1:]
    column = torch.searchsorted(cdf, point, right=True).clamp(max=cdf.shape[1] - 1)  # NaN sorts past the end
    return column, (1 - (cdf.gather(1, column) - point) / masses.gather(1, column)).clamp(0, 1 - 2**-53)
