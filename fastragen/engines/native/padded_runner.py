"""Run a model that cannot share prefixes, in batches that start together.

No sequence can join transformers' cache once it is in use, so newcomers wait for the next batch.
"""

from collections.abc import Hashable

import numpy as np

from fastragen.engines.native.sampling import Advanced, Running
from fastragen.model.decoder import Decoder
from fastragen.model.devices import upload
from fastragen.model.hf.cached_batch import CachedBatch


class PaddedRunner:
    def __init__(self, decoder: Decoder, token_budget: int) -> None:
        self._decoder = decoder
        self._token_budget = token_budget
        self.clear()

    def clear(self) -> None:
        self._batch: CachedBatch | None = None
        self._rows: dict[Running, int] = {}

    def advance(self, running: list[Running]) -> Advanced:
        members = list(self._rows)
        if self._batch is None or not members or any(map(self._changes_rotation, members)):
            return self._start(running)
        self._batch.advance([self._rows[member] for member in members], [member.tokens[-1] for member in members])
        self._rows = {member: row for row, member in enumerate(members)}
        return Advanced(members, self._batch.hidden, list(self._rows.values()), len(members))

    def finish(self, sequence: Running) -> None:
        del self._rows[sequence]

    def _changes_rotation(self, sequence: Running) -> bool:
        """Whether its newest token makes its cached keys wrong."""
        length = len(sequence.tokens)
        return self._decoder.is_stretched(length) != self._decoder.is_stretched(length - 1)

    def _start(self, running: list[Running]) -> Advanced:
        """Batch the oldest sequence with as many others as suit it. Equal ones are computed once."""
        self.clear()
        prompts: dict[tuple[int, ...], int] = {}
        longest = 0
        for sequence in running[:1] if self._decoder.abilities.cache == "single prompts" else running:
            tokens = tuple(sequence.tokens)
            fits = not prompts or (len(prompts) + 1) * max(longest, len(tokens)) <= self._token_budget
            if tokens in prompts or (fits and self._kind(sequence) == self._kind(running[0])):
                self._rows[sequence] = prompts.setdefault(tokens, len(prompts))
                longest = max(longest, len(tokens))
        if self._decoder.abilities.cache is not None:
            self._batch = CachedBatch(self._decoder, list(prompts))
            hidden = self._batch.hidden
        else:
            depths = [np.arange(len(prompt)) for prompt in prompts]
            last_rows = upload(np.cumsum(list(map(len, prompts))) - 1, self._decoder.device)
            hidden = self._decoder.padded_states(np.concatenate(list(prompts)), np.concatenate(depths))[last_rows]
        return Advanced(list(self._rows), hidden, list(self._rows.values()), len(prompts) * longest)

    def _kind(self, sequence: Running) -> Hashable:
        abilities = self._decoder.abilities
        can_pad = abilities.can_pad if abilities.cache is None else abilities.cache == "any prompts"
        return self._decoder.is_stretched(len(sequence.tokens)) if can_pad else len(sequence.tokens)
