"""Run a model that shares prefixes: admit sequences to the cache and to lanes, launch passes, and take in their tokens.

Under CUDA graphs a step launches its pass before it reads the last one's tokens, so the device never waits for Python.
A sequence that turns out to have ended has then had one token too many computed. A step with drafts does wait, since
they are guessed from the newest tokens. A grammar needs those only for the draws, and reads them during the pass.
"""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastragen.engines.native.cache import Node, PrefixCache
from fastragen.engines.native.decoding import Decoding, Rows
from fastragen.engines.native.drafts import Drafter
from fastragen.engines.native.lanes import Lane
from fastragen.engines.native.passes import Passes
from fastragen.engines.native.prefill import Chunk, Segment
from fastragen.engines.native.sampling import Draws, RestrictedDraws, Running, check_finite, draws_for
from fastragen.episode import TokenSet
from fastragen.vision.inputs import lags_along
from fastragen_kernels.decoding.runs import spread
from fastragen_kernels.tree import Indices

_LONGEST_WAIT = 16  # decoding steps
# Many templates end a prompt in an opened reasoning, which they leave out of later turns. So a recurrent state is kept
# this many tokens before a prompt's end.
_PROMPT_TAIL = 8
_HEADROOM = 16  # free slots for each lane, without which a newcomer would soon have to be set back


class _Launched(NamedTuple):
    """A pass whose tokens the host has not read. They come by lane, then by member, and then one for each row."""

    lanes: list[Lane]
    counts: list[int]  # of each lane's tokens
    drafts: list[list[int]] | None  # of the first lanes
    drawn: Tensor  # on the device
    on_host: Tensor
    has_arrived: torch.cuda.Event | None
    restricted: RestrictedDraws | None

    def arrived(self) -> np.ndarray:
        if self.has_arrived is not None:
            self.has_arrived.synchronize()  # the only time in a step that the host waits for the device
        return self.on_host.numpy()

    def places(self) -> dict[Lane, int]:
        """Return where each lane's first token is."""
        return dict(zip(self.lanes, accumulate(self.counts, initial=0), strict=False))


class SharingRunner:
    def __init__(self, passes: Passes, drafter: Drafter) -> None:
        self.passes = passes
        self.drafter = drafter
        self.cache: PrefixCache = passes.cache
        self.tokens_computed = 0
        self._lanes = passes.lanes
        self._has_states = passes.decoder.has_states
        self._launches_ahead = passes.graphs is not None
        self.clear()

    def clear(self) -> None:
        self._waiting: deque[Running] = deque()
        self._unfinished = 0
        self._restricted = 0  # of those
        self._launched: _Launched | None = None
        self._steps_waited = 0
        self._is_full = False  # until a lane closes
        self._lanes.clear()
        self.cache.clear()
        self.drafter.clear()

    def submit(self, sequence: Running) -> None:
        self._waiting.append(sequence)
        self._unfinished += 1
        self._restricted += sequence.request.is_restricted
        self._lanes.reserve(self._unfinished, len(sequence.request.prompt) + sequence.request.max_tokens)

    def step(self) -> list[Running]:
        """Return the sequences that have been found to be finished."""
        finished = []
        self.drafter.reconsider(self._lanes.open)
        earlier, self._launched = self._launched, None
        if earlier is not None and (earlier.drafts or self.drafter.is_drafting or not self._has_room()):
            finished = self._read(earlier)
            earlier = None
        while not self._has_room():
            self._set_back(min(self._lanes.open, key=lambda lane: lane.length))
        launched = self._launch(earlier)
        if self._launches_ahead:
            self._launched, launched = launched, earlier
        return finished if launched is None else finished + self._read(launched)

    def _nodes_in_use(self) -> Iterator[Node]:
        return (lane.node for lane in self._lanes.open)

    def _has_room(self) -> bool:
        """Make room in the cache for a decoding pass, if its limit allows. A lane that is alone always gets it."""
        lanes = len(self._lanes.open)
        rows = lanes * (1 + self.drafter.most * self.drafter.is_drafting)
        return self.cache.make_room(rows, self._nodes_in_use(), at_any_cost=lanes == 1)

    def _set_back(self, lane: Lane) -> None:
        """Have a lane's sequences wait for room. They compute again whatever is evicted meanwhile."""
        members = lane.members
        self._waiting.extendleft(reversed(members))
        self._hold(members, self._close(lane, members[0]))
        self._is_full = True

    def _launch(self, earlier: _Launched | None) -> _Launched | None:
        """Launch the open lanes' newest tokens, which may be among the `earlier` pass's, and any newcomers' prompts."""
        lanes = list(self._lanes.open)
        drafts = self.drafter.draft(lanes) if self.drafter.is_drafting else None
        if earlier is not None:  # a lane whose unread token is its last needs no further row
            counts = [0 if lane.length == lane.longest else 1 for lane in lanes]
        else:
            counts = [1] * len(lanes) if drafts is None else [1 + len(own) for own in drafts]
        decoding = self._lengthen(lanes, counts, drafts, earlier) if any(counts) else None
        newcomers, segments = self._admit()
        if decoding is None and not newcomers:
            return None
        chunks = self.passes.chunks_of(segments)
        unwritten = self._reserve_states(decoding, segments, chunks) if self._has_states else set()
        decoded = sum(counts)
        self.tokens_computed += decoded + sum(len(chunk.tokens) for chunk in chunks)

        ends = {slot: row for row, slot in enumerate(chain(*(c.slots[c.last_rows].tolist() for c in chunks)), decoded)}
        first_rows = [*accumulate(counts, initial=0)][:-1] + [ends[lane.node.slots[-1]] for lane in newcomers]
        lanes += newcomers
        counts += [1] * len(newcomers)
        draws = _draws(lanes, counts, first_rows)
        restricted = _restricted_draws(lanes, counts, drafts, earlier) if self._restricted else None
        unread = None if earlier is None else earlier.drawn
        drawn = self.passes.run(decoding, chunks, unwritten, draws, unread, restricted)
        on_host = drawn.to("cpu", non_blocking=True)
        has_arrived = torch.cuda.current_stream().record_event() if drawn.is_cuda else None
        return _Launched(lanes, counts, drafts, drawn, on_host, has_arrived, restricted)

    def _lengthen(
        self, lanes: list[Lane], counts: list[int], drafts: list[list[int]] | None, earlier: _Launched | None
    ) -> Decoding:
        """Give slots to each lane's newest token and its drafts."""
        if earlier is not None:
            places = earlier.places()
            tokens = [places[lane] for lane, count in zip(lanes, counts, strict=True) if count]
        elif drafts is None:
            tokens = [lane.members[0].tokens[-1] for lane in lanes]
        else:
            tokens = [t for lane, own in zip(lanes, drafts, strict=True) for t in (lane.members[0].tokens[-1], *own)]
        batch, lags = self._lanes.lengthen(counts)
        owners, numbers = spread(batch.queries)
        depths = (batch.lengths - batch.queries)[owners] + numbers
        cells = batch.starts[owners] + depths
        self._lanes.table[cells] = slots = self.cache.take(len(cells))
        rows = np.zeros((len(Rows._fields), len(cells)), np.int64)
        rows[:5] = tokens, depths - lags[owners], depths, slots, cells
        return Decoding(batch, rows)

    def _admit(self) -> tuple[list[Lane], list[Segment]]:
        """Open lanes for the waiting sequences that there is room for. Return them, and what has to be prefilled."""
        # A prefill takes as long as several steps of a graph, so new requests wait a little and share one.
        waits = self._launches_ahead and 0 < len(self._waiting) < len(self._lanes.open)
        self._steps_waited = (self._steps_waited + 1) % _LONGEST_WAIT if waits else 0
        lanes: list[Lane] = []
        segments: dict[Node, Segment] = {}
        equals: dict[Node, Lane] = {}
        while self._waiting and not self._steps_waited and not (self._is_full and self._lanes.open):
            sequence = self._waiting[0]
            tokens = np.array(sequence.request.prompt + sequence.tokens)
            cached = self.cache.match(self.cache.root, tokens)
            needed = len(tokens) - cached.depth + _HEADROOM * len(self._lanes.open)
            self._is_full = not self.cache.make_room(
                needed, chain([cached], self._nodes_in_use()), not self._lanes.open
            )
            if self._is_full:
                break
            self._waiting.popleft()
            self.drafter.note_prompt(sequence, cached.depth)
            self.cache.states.holds.pop(sequence.request.conversation, None)
            node = self.cache.add(cached, tokens[cached.depth :], self.cache.take(len(tokens) - cached.depth))
            if node not in segments:
                segments[node] = self._segment(tokens, self.cache.path(node), cached.depth)
            # Equal sequences part when their tokens differ, which a pass that is launched ahead could not know.
            if node in equals and not self._launches_ahead and _are_equal(equals[node].members[0], sequence):
                equals[node].members.append(sequence)
            else:
                equals[node] = self._lanes.add([sequence], node, segments[node].path, int(segments[node].all_lags[-1]))
                lanes.append(equals[node])
        return lanes, list(segments.values())

    def _segment(self, tokens: Indices, path: Indices, cached: int) -> Segment:
        known = min(cached, len(tokens) - 1)  # hidden states are not cached, so the last token always runs
        start = self.cache.states.covered(path[:known]) if self._has_states else known
        return Segment(tokens[start:], path, known, lags_along(tokens) if tokens.min() < 0 else np.zeros(1, np.int64))

    def _reserve_states(self, decoding: Decoding | None, segments: list[Segment], chunks: list[Chunk]) -> set[int]:
        """Give rows to the states that this step has to write, and return their slots."""
        lanes = self._lanes.open
        before = [] if decoding is None else self._lanes.table[decoding.cells - 1].tolist()
        sources = [int(segment.path[segment.start - 1]) for segment in segments if segment.start]
        # Where one prompt leaves another, as after a system prompt, more are likely to.
        forks = [int(segment.path[segment.known - 1]) for segment in segments if segment.known > segment.start]
        tails = [slot for lane in lanes for slot in _before_prompt_tail(lane.members[0], self._lanes.path(lane))]
        optional = []
        if segments:
            computed = np.concatenate([segment.path[segment.start :] for segment in segments])
            between_chunks = [chunk.parent_slots[chunk.parent_rows < 0] for chunk in chunks]
            optional = np.intersect1d(np.concatenate([np.array(tails, np.int64), *between_chunks]), computed).tolist()
        ends = [int(self._lanes.path(lane)[-1]) for lane in lanes]
        states = self.cache.states
        sequences = sum(len(lane.members) for lane in lanes)
        unwritten = states.add(chain(ends, forks, optional), {*before, *sources, *tails}, sequences)
        states.remember(forks)
        if decoding is not None:
            decoding.set_states(list(map(states.row, before)), list(map(states.row, decoding.slots.tolist())))
        return unwritten

    def _read(self, launched: _Launched) -> list[Running]:
        """Give each sequence its tokens, up to one that ends it or differs from its draft. Return those that end."""
        drawn = launched.arrived()
        restriction = None if launched.restricted is None else launched.restricted.restriction
        check_finite(drawn[:, 1])
        tokens, logprobs = drawn[:, 0].astype(np.int64).tolist(), drawn[:, 1].tolist()
        drafts = dict(zip(launched.lanes, launched.drafts or (), strict=False))
        finished = []
        at = 0
        for lane, count in zip(launched.lanes, launched.counts, strict=True):
            members = lane.members
            if not members:  # it closed after this pass was launched
                at += count
                continue
            for member in members:
                member.take(tokens[at], logprobs[at], restriction.set_for(at) if restriction else None)
                row = 1
                while row < count and not member.reason and member.tokens[-1] == drafts[lane][row - 1]:
                    drawn_from = restriction.set_for(at + row) if restriction else None
                    member.take(tokens[at + row], logprobs[at + row], drawn_from)
                    row += 1
                at += count
            if member.reason or count > 1 or len(members) > 1:
                finished += self._settle(lane, count)
        self._unfinished -= len(finished)
        self._restricted -= sum(sequence.request.is_restricted for sequence in finished)
        return finished

    def _settle(self, lane: Lane, count: int) -> list[Running]:
        """Drop a lane's rejected drafts, or close it if its members have ended or parted. Return those that ended."""
        alike: dict[tuple[int, ...], list[Running]] = {}
        for member in lane.members:
            alike.setdefault((len(member.tokens), *member.tokens[-count:]), []).append(member)
        if len(alike) == 1 and not any(member.reason for member in lane.members):
            self._shorten(lane, lane.members[0])
            return []
        members, start = lane.members, lane.node
        self._close(lane, max(members, key=lambda member: len(member.tokens)))
        for equals in alike.values():
            node = self.cache.match(start, _tokens_after(start, equals[0]))
            self._hold([member for member in equals if member.reason], node)
            if going_on := [member for member in equals if not member.reason]:
                self._lanes.add(going_on, node, self.cache.path(node), lane.lag)
            self.drafter.note_reply(equals)
        return [member for member in members if member.reason]

    def _shorten(self, lane: Lane, member: Running) -> None:
        """Free the slots from the member's newest token on."""
        length = len(member.request.prompt) + len(member.tokens) - 1
        self.cache.free(self._lanes.path(lane)[length:])
        lane.length = length

    def _close(self, lane: Lane, member: Running) -> Node:
        """Move a lane's path, as far as this member has followed it, into the tree. Return the node where it ends."""
        self._shorten(lane, member)
        slots = self._lanes.path(lane)[lane.node.depth :].astype(np.int64)
        self._lanes.close(lane)
        self._is_full = False
        return self.cache.add(lane.node, _tokens_after(lane.node, member), slots)

    def _hold(self, members: list[Running], node: Node) -> None:
        """Keep what their conversations' next requests may go on from."""
        for member in members:
            conversation = member.request.conversation
            node.holders.add(conversation)
            if self._has_states:
                slots = [*_before_prompt_tail(member, self.cache.path(node)), int(node.slots[-1])]
                self.cache.states.remember(slots)
                self.cache.states.holds[conversation] = slots


def _draws(lanes: list[Lane], counts: list[int], first_rows: list[int]) -> Draws:
    """Each member of a lane draws from each of the lane's rows, which are its last tokens."""
    members, numbers, rows = [], [], []
    for lane, count, first_row in zip(lanes, counts, first_rows, strict=True):
        for member in lane.members:
            number = lane.length - len(member.request.prompt) - count
            row = 0
            while row < count:
                members.append(member)
                rows.append(first_row + row)
                row += 1
                numbers.append(number + row)
    return draws_for(members, numbers, rows)


def _restricted_draws(
    lanes: list[Lane], counts: list[int], drafts: list[list[int]] | None, earlier: _Launched | None
) -> RestrictedDraws:
    """Describe the same draws as `_draws`. Each follows its lane's unread token, if it has one, or earlier drafts."""
    draws = [
        (lane, member, row)
        for lane, count in zip(lanes, counts, strict=True)
        for member in lane.members
        for row in range(count)
    ]

    def find_allowed() -> list[TokenSet | None]:
        guessed = dict(zip(lanes, drafts or (), strict=False))
        if earlier is None or all(member.request.allowed is None for _, member, _ in draws):
            return [member.allowed_after(guessed.get(lane, [])[:row]) for lane, member, row in draws]
        tokens, places = earlier.arrived()[:, 0].astype(np.int64).tolist(), earlier.places()
        return [member.allowed_after([tokens[places[lane]]] if lane in places else []) for lane, member, _ in draws]

    return RestrictedDraws([member for _, member, _ in draws], find_allowed)


def _are_equal(first: Running, second: Running) -> bool:
    """Whether two sequences of the same tokens also have the same reply so far, and the same limit."""
    return (first.tokens, first.request.max_tokens) == (second.tokens, second.request.max_tokens)


def _tokens_after(node: Node, sequence: Running) -> Indices:
    """Return its tokens past a node that is no earlier than its prompt's end, without the newest."""
    return np.array(sequence.tokens[node.depth - len(sequence.request.prompt) : -1], np.int64)


def _before_prompt_tail(sequence: Running, path: np.ndarray) -> list[int]:
    """The slot before the last few tokens of its prompt, if that is long enough."""
    length = len(sequence.request.prompt) - _PROMPT_TAIL
    return [int(path[length - 1])] if length > 0 else []
