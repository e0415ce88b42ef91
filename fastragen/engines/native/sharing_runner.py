"""Run a model that shares prefixes: each step computes only the tokens that are not in the prefix cache."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from fastragen.engines.native.cache import SCRATCH_ROW, PrefixCache
from fastragen.engines.native.graphs import DecodeGraphs
from fastragen.engines.native.passes import Chunk, DecodeLayout, PrefillLayout, Segment, chunks_of, decoding_inputs
from fastragen.engines.native.sampling import Advanced, Running
from fastragen.model.decoder import Decoder, Inputs
from fastragen.model.devices import upload
from fastragen.model.forest import Indices, sorted_overlaps
from fastragen.vision.inputs import Features, inputs_of
from fastragen_kernels.devices import uses_triton

_LONGEST_WAIT = 16  # decoding steps
# Many templates end a prompt in an opened reasoning, which they leave out of later turns. So a recurrent state is kept
# this many tokens before a prompt's end.
_PROMPT_TAIL = 8


class SharingRunner:
    def __init__(
        self,
        decoder: Decoder,
        cache: PrefixCache,
        token_budget: int,
        backend: str,
        cuda_graphs: bool,
        features: Features | None,
    ) -> None:
        self._decoder = decoder
        self._token_budget = token_budget
        self._backend = backend
        self._features = features
        self.cache = cache
        self._graphs = DecodeGraphs(decoder, self.cache) if cuda_graphs else None
        self._steps_waited = 0

    def clear(self) -> None:
        self._steps_waited = 0
        self.cache.clear()

    def advance(self, running: list[Running]) -> Advanced:
        sequences = self._admitted(running)
        for sequence in running:
            sequence.path = self.cache.match(sequence.path, sequence.tokens)
        # Counting the distinct ones takes a sort, which most steps can do without.
        if not self.cache.has_room(sum(len(sequence.tokens) - len(sequence.path) for sequence in sequences)):
            self.cache.make_room(_missing_tokens(sequences), (sequence.path for sequence in running))

        # The decoding kernels take sequences with one new token. Without them, those are a prefill like any other.
        has_kernel = self._graphs is not None or uses_triton(self._backend, self._decoder.device)
        # Newcomers get their slots first and run first, so they never read a key that decoding has yet to write.
        prompts = self._reserve_slots([s for s in sequences if not (has_kernel and s.logprobs)])
        decoding = self._reserve_slots([s for s in sequences if has_kernel and s.logprobs])
        chunks = list(chunks_of(prompts, self._token_budget, self._decoder.device)) if prompts else []
        unwritten = self._reserve_states(sequences, prompts + decoding, chunks) if self._decoder.has_states else set()
        parts = []
        last_slots = []
        for chunk in chunks:
            parts.append(self._prefill(chunk, unwritten))
            last_slots += chunk.slots[chunk.last_rows].tolist()
        if decoding:
            parts.append(self._decode(decoding, unwritten))
            last_slots += [segment.path[-1] for segment in decoding]
        rows = {slot: row for row, slot in enumerate(last_slots)}
        computed = sum(len(chunk.tokens) for chunk in chunks) + len(decoding)
        return Advanced(sequences, torch.cat(parts), [rows[sequence.path[-1]] for sequence in sequences], computed)

    def finish(self, sequence: Running) -> None:
        """Keep the states that its episode's next turn may go on from."""
        self.cache.states.remember([*_before_prompt_tail(sequence), int(sequence.path[-1])])

    def _admitted(self, running: list[Running]) -> list[Running]:
        """Return the sequences that take part in this step.

        A prefill takes as long as several steps of a graph, so new requests wait a little and share one.
        """
        started = [sequence for sequence in running if sequence.logprobs]
        waits = self._graphs is not None and len(running) > len(started) > len(running) // 2
        self._steps_waited = (self._steps_waited + 1) % _LONGEST_WAIT if waits else 0
        return started if self._steps_waited else running

    def _reserve_slots(self, sequences: list[Running]) -> list[Segment]:
        """Give slots to the tokens that are not cached. Returns what must run, once for equal sequences."""
        segments: dict[int, Segment] = {}
        for sequence in sequences:
            cached = self.cache.match(sequence.path, sequence.tokens)
            sequence.path = self.cache.insert(cached, sequence.tokens)
            # Hidden states are not cached, so the last token always runs.
            known = min(len(cached), len(sequence.tokens) - 1)
            start = self.cache.states.covered(cached[:known]) if self._decoder.has_states else known
            segment = Segment(sequence.tokens[start:], sequence.path, known, sequence.lags)
            segments.setdefault(int(sequence.path[-1]), segment)
        return list(segments.values())

    def _reserve_states(self, sequences: list[Running], segments: list[Segment], chunks: list[Chunk]) -> set[int]:
        """Give rows to the states that this step has to write, and return their slots."""
        sources = [int(segment.path[segment.start - 1]) for segment in segments if segment.start]
        # Where one prompt leaves another, as after a system prompt, more are likely to.
        forks = [int(segment.path[segment.known - 1]) for segment in segments if segment.known > segment.start]
        tails = [slot for sequence in sequences for slot in _before_prompt_tail(sequence)]
        computed = np.concatenate([segment.path[segment.start :] for segment in segments])
        between_chunks = [chunk.parent_slots[chunk.parent_rows < 0] for chunk in chunks]
        optional = np.intersect1d(np.concatenate([np.array(tails, np.int64), *between_chunks]), computed)
        ends = [int(segment.path[-1]) for segment in segments]
        states = self.cache.states
        unwritten = states.add(chain(ends, forks, optional.tolist()), {*sources, *tails}, len(sequences))
        states.remember(forks)
        return unwritten

    def _prefill(self, chunk: Chunk, unwritten: set[int]) -> Tensor:
        """Run a chunk, outside a graph. Returns the hidden states of its last rows."""
        layout = PrefillLayout(self.cache, chunk, unwritten, self._backend, self._decoder.flash)
        starts = chunk.visibility.query_depths - chunk.lags
        device = self._decoder.device
        if self._features is not None and (chunk.tokens < 0).any():
            inputs = inputs_of(chunk.tokens, starts, self._features, device)
        else:
            inputs = Inputs(upload(chunk.tokens, device), upload(starts, device))
        last = upload(chunk.last_rows, device)
        return self._decoder.hidden_states(inputs, layout, last if len(last) < len(starts) else None)[last]

    def _decode(self, segments: list[Segment], unwritten: set[int]) -> Tensor:
        """Run segments of one token through the decoding kernels. Returns their hidden states."""
        paths = [segment.path for segment in segments]
        states = self._state_rows(paths, unwritten) if self._decoder.has_states else [(0, 0)] * len(paths)
        slots, rows = decoding_inputs(segments, states)
        if self._graphs is not None:
            return self._graphs.forward(slots, rows)
        inputs = upload(rows, self._decoder.device)
        layout = DecodeLayout(self.cache, upload(slots, self._decoder.device), *inputs[2:])
        return self._decoder.hidden_states(Inputs(*inputs[:2]), layout)

    def _state_rows(self, paths: list[Indices], unwritten: set[int]) -> list[tuple[int, int]]:
        """The rows that each decoded token reads and writes. A state that exists may be read meanwhile, so it stays."""
        row = self.cache.states.row
        return [(row(path[-2]), row(path[-1]) if path[-1] in unwritten else SCRATCH_ROW) for path in paths]


def _before_prompt_tail(sequence: Running) -> list[int]:
    """The slot before the last few tokens of its prompt, if that is long enough."""
    length = len(sequence.request.prompt) - _PROMPT_TAIL
    return [int(sequence.path[length - 1])] if length > 0 else []


def _missing_tokens(sequences: list[Running]) -> int:
    """Count the distinct tokens that are not cached. What several prompts begin with needs its slots only once."""
    # Each tail starts with the slot that it hangs from, so that two overlap only if they continue the same path.
    tails = {
        index: np.array([sequence.path[-1] if len(sequence.path) else -1, *sequence.tokens[len(sequence.path) :]])
        for index, sequence in enumerate(sequences)
    }
    return sum(len(tails[index]) - max(shared, 1) for index, shared in sorted_overlaps(tails))
