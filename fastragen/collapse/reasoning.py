"""Find the reasoning in another trainer's replies, and what a reasoning is scored behind."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastragen.data.positions import tokens_to_reach

Tokens = Sequence[int]
TAGS = ("<think>", "</think>")


class Reasonings(NamedTuple):
    opening: list[int]  # what the replies have before their reasoning, which counts as part of every prompt
    reasonings: list[list[int]]  # empty where a reply has none
    tagged: bool  # if not, these are the whole replies


def check_tags(tags: Sequence[str]) -> tuple[str, str]:
    if isinstance(tags, str) or len(tags) != 2 or not all(isinstance(tag, str) and tag for tag in tags):
        raise ValueError(f"tags must be two texts, such as {TAGS}, not {tags!r}")
    return tags[0], tags[1]


def is_opened(prompt: Tokens, decode: Callable[[Tokens], str], tags: tuple[str, str]) -> bool:
    return decode(prompt[-32:]).rstrip().endswith(tags[0])


def split_reasoning(
    prompts: Sequence[Tokens], replies: Sequence[Tokens], decode: Callable[[Tokens], str], tags: tuple[str, str]
) -> Reasonings:
    """Find the reasoning in each reply that opens with it, or whose prompt has opened it.

    A token that holds any of a tag is no part of the reasoning. If most replies have none, each counts whole.
    """
    opened = [is_opened(prompt, decode, tags) for prompt in prompts]
    spans = [_span(reply, decode, tags, is_open) for reply, is_open in zip(replies, opened, strict=True)]
    found = [(reply, span) for reply, span in zip(replies, spans, strict=True) if span is not None]
    if not found or 2 * len(found) < len(replies):
        return Reasonings([], [list(reply) for reply in replies], False)
    # The commonest, since a reply's own opening would give its prompt away.
    opening = Counter(tuple(reply[: span.start]) for reply, span in found).most_common(1)[0][0]
    reasonings = [[] if span is None else list(reply[span]) for reply, span in zip(replies, spans, strict=True)]
    return Reasonings(list(opening), reasonings, True)


def with_openings(
    prompts: Sequence[Tokens], openings: Sequence[Tokens | None], tasks: Sequence[str]
) -> list[list[int]]:
    """Return each prompt with what replies put before their reasoning, which is None for one that has no reasoning.

    It is the commonest opening behind prompts that end alike, since a reply's own would give its prompt away.
    """
    counts: dict[tuple[str, int], Counter[tuple[int, ...]]] = defaultdict(Counter)
    for prompt, opening, task in zip(prompts, openings, tasks, strict=True):
        if opening is not None:
            counts[task, prompt[-1]][tuple(opening)] += 1
    commonest = {key: own.most_common(1)[0][0] for key, own in counts.items()}
    return [[*prompt, *commonest.get((task, prompt[-1]), ())] for prompt, task in zip(prompts, tasks, strict=True)]


def _span(reply: Tokens, decode: Callable[[Tokens], str], tags: tuple[str, str], opened: bool) -> slice | None:
    text = decode(reply)
    if not opened and not text.lstrip().startswith(tags[0]):
        return None
    start = 0 if opened else text.index(tags[0]) + len(tags[0])
    closes = text.find(tags[1], start)
    end = len(reply) if closes < 0 else tokens_to_reach(text[: closes + 1], reply, decode) - 1
    return slice(tokens_to_reach(text[:start], reply, decode), end)
