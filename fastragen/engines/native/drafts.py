"""Decide which tokens a step guesses ahead. The rule counts and never times, so a run repeats.

A draft is a further row of the step's pass. Each position is sampled with the sequence's own random number, and a draft
is accepted only where it equals that sample. So drafts change how many steps a reply takes, and not what it says.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from fastragen.engines.native.lanes import Lane
from fastragen.engines.native.ngrams import CONTEXT, Ngrams, Text, text_from
from fastragen.engines.native.sampling import Running

Drafts = int | Literal["auto"]

_MOST_AUTOMATIC_DRAFTS = 8
MOST_AUTOMATIC_ROWS = 256
# Steps without drafts, after they were found not to pay. A pause that follows another is twice as long.
_SHORTEST_PAUSE = 2
_LONGEST_PAUSE = 16
_NO_GROUP = -1


class Price(NamedTuple):
    """What a step costs beside its rows, in rows that take as long."""

    fixed: float  # reading the weights, and launching
    drafting: float  # guessing, and on a GPU standing idle while the host does


# A GPU reads a dense model's weights in the time that it computes about 250 rows. A CPU has far less arithmetic to
# spare. So has a mixture of experts, whose further rows visit further experts.
SPARE_ARITHMETIC = Price(fixed=250, drafting=75)
SCARCE_ARITHMETIC = Price(fixed=32, drafting=2)


def most_rows(lanes: int, drafts: Drafts) -> int:
    """Return the most tokens in a step of so many lanes."""
    if drafts == "auto":
        return max(lanes, min(MOST_AUTOMATIC_ROWS, lanes * (1 + _MOST_AUTOMATIC_DRAFTS)))
    return lanes * (1 + drafts)


class Drafter:
    def __init__(self, most: Drafts, price: Price) -> None:
        self._is_automatic = most == "auto"
        self.most = _MOST_AUTOMATIC_DRAFTS if most == "auto" else most
        self._price = price
        self.earlier_replies: Sequence[list[int]] = ()
        self.clear()

    def clear(self) -> None:
        self.is_drafting = bool(self.most)
        self._pause = self._steps_paused = 0
        self._ngrams: Ngrams | None = None
        # Learning waits until there is something to guess, since a large batch takes little longer than a small one.
        self._prompts: list[Text] = []
        self._replies: list[Text] = []

    def note_prompt(self, sequence: Running, known: int) -> None:
        """Take in a prompt, of which an earlier one had the first `known` tokens."""
        request = sequence.request
        if self.most and known < len(request.prompt):
            self._prompts.append(text_from(request.conversation.group, request.prompt, known))

    def note_reply(self, members: list[Running]) -> None:
        """Take in what these equal sequences have sampled since the last time."""
        if self.most and members[0].learned < len(members[0].tokens):
            self._replies.append(_reply_from(members[0], members[0].learned))
        for member in members:
            member.learned = len(member.tokens)

    def reconsider(self, lanes: list[Lane]) -> None:
        """At the end of a pause, see whether drafts would pay now. The lanes' newest tokens need not be known yet."""
        if self.most and not self.is_drafting:
            self._steps_paused += 1
            if self._steps_paused >= self._pause:
                self.draft(lanes)

    def draft(self, lanes: list[Lane]) -> list[list[int]] | None:
        """Return the tokens to try after each lane's newest, or None for a step without drafts."""
        if not lanes:
            return None
        count = len(lanes)
        # A row pays if its chance of a token is better than that of a share of a further step.
        least_chance = count / (count + self._price.fixed) if self._is_automatic else 0.0
        firsts = [lane.members[0] for lane in lanes]
        contexts = np.array([_reply_from(first, len(first.tokens)).tokens for first in firsts])
        groups = np.array([first.request.conversation.group for first in firsts])
        tokens, chances = self._learned(lanes).guess(contexts, groups, self.most, least_chance)
        room = np.array([lane.longest - lane.length - 1 for lane in lanes])
        ends = list(frozenset().union(*{first.request.end_tokens for first in firsts}))
        chances *= (np.arange(self.most) < room[:, None]) & ~np.isin(tokens, ends).cumsum(1).astype(bool)
        if self._is_automatic:
            chances.flat[np.argsort(-chances, None, "stable")[max(0, MOST_AUTOMATIC_ROWS - count) :]] = 0
            plain = self._price.fixed + count
            drafted = plain + self._price.drafting + np.count_nonzero(chances)
            self.is_drafting = (count + chances.sum()) / drafted > count / plain
            self._pause = 0 if self.is_drafting else min(max(2 * self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._steps_paused = 0
        if not (self.is_drafting and chances.any()):
            return None
        return [own[:kept] for own, kept in zip(tokens.tolist(), np.count_nonzero(chances, 1).tolist(), strict=True)]

    def _learned(self, lanes: list[Lane]) -> Ngrams:
        if self._ngrams is None:
            self._ngrams = Ngrams()
            self._ngrams.learn([text_from(_NO_GROUP, reply) for reply in self.earlier_replies])
        for lane in lanes:
            self.note_reply(lane.members)
        self._ngrams.learn(self._prompts)
        self._ngrams.learn(self._replies, were_sampled=True)
        self._prompts.clear()
        self._replies.clear()
        return self._ngrams


def _reply_from(sequence: Running, start: int) -> Text:
    group = sequence.request.conversation.group
    if start >= CONTEXT:
        return text_from(group, sequence.tokens, start)
    before = sequence.request.prompt[-CONTEXT:]
    return text_from(group, before + sequence.tokens, len(before) + start)
