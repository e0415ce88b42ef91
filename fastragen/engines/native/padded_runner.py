"""Run a model that cannot share prefixes, in batches that start together.

No sequence can join transformers' cache once it is in use, so newcomers wait for the next batch.
"""

from collections.abc import Hashable

import numpy as np
from torch import Tensor

from fastragen.engines.native.sampling import RestrictedDraws, Running, check_finite, draw_tokens, draws_for
from fastragen.model.decoder import Decoder
from fastragen.model.hf.cached_batch import CachedBatch
from fastragen_kernels.devices import upload


class PaddedRunner:
    def __init__(self, decoder: Decoder, token_budget: int) -> None:
        self._decoder = decoder
        self._token_budget = token_budget
        self.tokens_computed = 0
        self.clear()

    def clear(self) -> None:
        self._running: list[Running] = []
        self._batch: CachedBatch | None = None
        self._rows: dict[Running, int] = {}

    def submit(self, sequence: Running) -> None:
        self._running.append(sequence)

    def step(self) -> list[Running]:
        if not self._running:
            return []
        logits = self._decoder.logits(self._advance())
        members = list(self._rows)
        draws = draws_for(members, [len(member.tokens) for member in members], list(self._rows.values()))
        restricted = None
        if any(member.request.is_restricted for member in members):
            restricted = RestrictedDraws(members, lambda: [member.allowed_after() for member in members])
        drawn = (restricted.draw if restricted else draw_tokens)(logits, draws, False).tolist()
        check_finite([logprob for _, logprob in drawn])
        for at, (member, (token, logprob)) in enumerate(zip(members, drawn, strict=True)):
            member.take(int(token), logprob, restricted.restriction.set_for(at) if restricted else None)
        self._running = [sequence for sequence in self._running if not sequence.reason]
        self._rows = {member: row for member, row in self._rows.items() if not member.reason}
        return [member for member in members if member.reason]

    def _advance(self) -> Tensor:
        """Return the last hidden states of the batch, in which each member has its row."""
        members = list(self._rows)
        if self._batch is None or not members or any(map(self._changes_rotation, members)):
            return self._start(self._running)
        self._batch.advance([self._rows[member] for member in members], [member.tokens[-1] for member in members])
        self._rows = {member: row for row, member in enumerate(members)}
        self.tokens_computed += len(members)
        return self._batch.hidden

    def _changes_rotation(self, sequence: Running) -> bool:
        """Whether its newest token makes its cached keys wrong."""
        length = _length(sequence)
        return self._decoder.is_stretched(length) != self._decoder.is_stretched(length - 1)

    def _start(self, running: list[Running]) -> Tensor:
        """Batch the oldest sequence with as many others as suit it. Equal ones are computed once."""
        self._batch = None
        self._rows = {}
        prompts: dict[tuple[int, ...], int] = {}
        longest = 0
        for sequence in running[:1] if self._decoder.abilities.cache == "single prompts" else running:
            tokens = (*sequence.request.prompt, *sequence.tokens)
            fits = not prompts or (len(prompts) + 1) * max(longest, len(tokens)) <= self._token_budget
            if tokens in prompts or (fits and self._kind(sequence) == self._kind(running[0])):
                self._rows[sequence] = prompts.setdefault(tokens, len(prompts))
                longest = max(longest, len(tokens))
        self.tokens_computed += len(prompts) * longest
        if self._decoder.abilities.cache is not None:
            self._batch = CachedBatch(self._decoder, list(prompts))
            return self._batch.hidden
        depths = [np.arange(len(prompt)) for prompt in prompts]
        last_rows = upload(np.cumsum(list(map(len, prompts))) - 1, self._decoder.device)
        return self._decoder.padded_states(np.concatenate(list(prompts)), np.concatenate(depths))[last_rows]

    def _kind(self, sequence: Running) -> Hashable:
        abilities = self._decoder.abilities
        can_pad = abilities.can_pad if abilities.cache is None else abilities.cache == "any prompts"
        return self._decoder.is_stretched(_length(sequence)) if can_pad else _length(sequence)


def _length(sequence: Running) -> int:
    return len(sequence.request.prompt) + len(sequence.tokens)
