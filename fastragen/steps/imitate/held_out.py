"""Find the demonstrations that ask a validation question, whatever layout or wrapping their data gives it."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from fastragen.config.schema import Config
from fastragen.data.cells import is_blank
from fastragen.data.images.pictures import PLACE, Picture, pixel_keys
from fastragen.data.messages import Messages, as_messages, pictures_of
from fastragen.data.rows import Row
from fastragen.envs.adapters.trl import TrlEnvironment
from fastragen.envs.agent import Agent
from fastragen.envs.task.protocol import LoadedTask
from fastragen.envs.task.row_questions import QUESTION_NAMES, listing
from fastragen.envs.task.splits import Question, Split, normalized
from fastragen.rollout.instance import TaskInstance

Words = tuple[str, ...]

# A word, a number or a sign. Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+(?:[.,]\d+)*|\S")
_STOPS = (".", "?", "!", ":")
# The fewest words that are looked for within a longer text: of a whole question, of its sentences, and of any part.
_FEWEST_WORDS = 2
_FEWEST_OF_A_SENTENCE = 4
_FEWEST_OF_A_PART = 8
_INDEXED_WORDS = 6
_SEEDS_COMPARED = 8
_USUAL_FAMILY = "original_question"


class Shown(NamedTuple):
    """What a demonstration shows the model."""

    messages: Messages
    row: Row
    seed: int | None = None  # of an episode that a run has played


def asking_held_out(shown: Sequence[Shown], tasks: Iterable[LoadedTask], config: Config) -> set[int]:
    """Return the numbers of the demonstrations that ask what a task is validated on, now or in later RL."""
    found: set[int] = set()
    for task in tasks:
        trained: set[int] = set()
        if task.data_split is not None:
            held_out, trained = _DataSet(task.data_split).sort(shown)
            found |= held_out
        elif not issubclass(task.kind, Agent) and not task.blocking:
            found |= _among_generated(shown, task, config)
        # An episode's text need not show what such a task gave it, but only validation has seeds as low as these.
        if task.data_split is None or issubclass(task.kind, Agent | TrlEnvironment):
            seeds = set(range(config.eval.episodes))
            found |= {number for number, own in enumerate(shown) if own.seed in seeds} - trained
    return found


class _DataSet:
    """A task's questions, to be recognized in demonstrations."""

    def __init__(self, split: Split[Any]) -> None:
        self._split = split
        self._trained = {_words(question.wordings[0]) for question in split.trained}
        self._held_out = [(_words(question.wordings[0]), question) for question in split.held_out]
        self._families = {normalized(question.family) for question in split.held_out if question.family}
        texts = {words for words, _ in self._held_out}
        # A family may be the question that its rows rephrase.
        originals = {words for words in map(_words, self._families) if len(words) >= _FEWEST_OF_A_PART}
        # These texts give a demonstration away whatever its images are.
        self._telling = (texts | _cores(texts) | originals) - self._trained
        self._telling |= {words for words, question in self._held_out if not question.pictures}
        self._telling -= {()}
        self._phrases = _Phrases(self._telling | self._trained)
        self._columns = {columns for question in split.held_out for columns in question.columns}
        self._question_columns = [split.question_column] if split.question_column else QUESTION_NAMES

    def sort(self, shown: Sequence[Shown]) -> tuple[set[int], set[int]]:
        """Return the numbers of the demonstrations that ask a held-out question, and of those that ask another."""
        held_out = set()
        trained = set()
        by_question = defaultdict(list)
        pixels = pixel_keys(picture for own in shown for picture in pictures_of(own.messages))
        for number, own in enumerate(shown):
            pictures = pictures_of(own.messages)
            texts = [_words(message["content"]) for message in own.messages]
            found = {*texts, *self._phrases.longest_within(tuple(word for text in texts for word in text))}
            # Its row may name its question, however the messages word it, as when one file serves both commands.
            found |= {_words(listing(own.row, columns, [])) for columns in self._columns}
            found |= {_words(str(own.row.cells[name])) for name in self._question_columns if own.row.has(name)}
            images = {pixels[picture] for picture in pictures}
            if not found.isdisjoint(self._telling) or self._is_of_a_family(own) or self._shows_one(images, found):
                held_out.add(number)
            elif not found.isdisjoint(self._trained):
                trained.add(number)
            else:
                by_question[_words(_first_question(own.messages))].append(number)
        held_out.update(*(by_question[words] for words in self._only_in_held_out(by_question)))
        return held_out, trained

    def _is_of_a_family(self, shown: Shown) -> bool:
        """Whether the row names a held-out family, or asks what one is named by, or rephrases a held-out question."""
        family = shown.row.cells.get(self._split.family_column or _USUAL_FAMILY)
        if is_blank(family):
            return normalized(_first_question(shown.messages)) in self._families
        return normalized(str(family)) in self._families or _words(str(family)) in self._telling

    def _shows_one(self, images: set[str], found: set[Words]) -> bool:
        """Whether these are a held-out question's images, and either come with its words or are never trained on."""
        asked = (pair for image in images for pair in self._by_image.get(image, ()))
        return any(own <= images and (words in found or own - self._trained_images) for words, own in asked)

    def _only_in_held_out(self, questions: Iterable[Words]) -> set[Words]:
        """Return the questions that only held-out ones contain, as when a task adds an instruction to each."""
        phrases = _Phrases(questions)
        phrases = _Phrases(inside := {phrase for words, _ in self._held_out for _, phrase in phrases.within(words)})
        return inside - {phrase for words in self._trained for _, phrase in phrases.within(words)}

    @cached_property
    def _by_image(self) -> dict[str, list[tuple[Words, set[str]]]]:
        pixels = pixel_keys(_pictures_of(self._split.held_out))
        by_image = defaultdict(list)
        for words, question in self._held_out:
            if question.pictures:
                by_image[pixels[question.pictures[0]]].append((words, {pixels[own] for own in question.pictures}))
        return by_image

    @cached_property
    def _trained_images(self) -> set[str]:
        return set(pixel_keys(_pictures_of(self._split.trained)).values())


class _Phrases:
    """Texts, indexed by their first words, to be found within others."""

    def __init__(self, phrases: Iterable[Words]) -> None:
        self._phrases = set(phrases)
        self._lengths: dict[Words, set[int]] = defaultdict(set)
        for phrase in self._phrases:
            if len(phrase) >= _FEWEST_WORDS:
                self._lengths[phrase[:_INDEXED_WORDS]].add(len(phrase))
        self._sizes = set(map(len, self._lengths))

    def within(self, words: Words) -> Iterator[tuple[int, Words]]:
        """Yield each phrase that stands in the words, with its position."""
        for size in self._sizes:
            for position, start in enumerate(zip(*(words[skipped:] for skipped in range(size)), strict=False)):
                for length in self._lengths.get(start, ()):
                    if (phrase := words[position : position + length]) in self._phrases:
                        yield position, phrase

    def longest_within(self, words: Words) -> set[Words]:
        """Return the phrases that stand in the words, and not merely as a part of a longer one."""
        longest = set()
        covered = 0
        for position, phrase in sorted(self.within(words), key=lambda found: (found[0], -len(found[1]))):
            if position + len(phrase) > covered:
                longest.add(phrase)
                covered = position + len(phrase)
        return longest


def _among_generated(shown: Sequence[Shown], task: LoadedTask, config: Config) -> set[int]:
    """Compare with the first prompts of validation's seeds, if the task has other ones for training."""

    def prompt(seed: int, split: str) -> tuple[str, ...] | None:
        # A failure is for the rollout to report, where it costs only its episode.
        with suppress(Exception), closing(TaskInstance(task, seed, split, config.rollout.env_timeout)) as instance:
            return _first_prompt(as_messages(instance.opening))
        return None

    if any(prompt(seed, "train") == prompt(seed, "val") for seed in range(_SEEDS_COMPARED)):
        return set()
    held_out = {prompt(seed, "val") for seed in range(config.eval.episodes)}
    return {number for number, own in enumerate(shown) if _first_prompt(own.messages) in held_out}


def _first_prompt(messages: Messages) -> tuple[str, ...]:
    question = _first_question(messages)
    return normalized(question.replace(PLACE, " ")), *pixel_keys(pictures_of(question)).values()


def _first_question(messages: Messages) -> str:
    return next((message["content"] for message in messages if message["role"] == "user"), "")


def _words(text: str) -> Words:
    return tuple(map(sys.intern, _WORD.findall(text.replace(PLACE, " ").lower())))


def _cores(texts: set[Words]) -> set[Words]:
    """Return the texts without the words that all of them begin and end with, and without only such sentences."""

    def shared(places: Iterable[Words]) -> list[str]:
        return [words[0] for words in takewhile(lambda words: len(set(words)) == 1, places)]

    first = shared(zip(*texts, strict=False))
    last = shared(zip(*map(reversed, texts), strict=False))  # from the end
    start = max((place for place, word in enumerate(first, 1) if word in _STOPS), default=0)
    end = max((place for place, word in enumerate(last) if word in _STOPS), default=0)
    cuts = [(len(first), len(last), _FEWEST_OF_A_PART), (start, end, _FEWEST_OF_A_SENTENCE)]
    return {core for text in texts for a, b, fewest in cuts if len(core := text[a : len(text) - b]) >= fewest}


def _pictures_of(questions: Iterable[Question]) -> Iterator[Picture]:
    return (picture for question in questions for picture in question.pictures)
