"""Find the answer in a reply or a worked solution: the last box, else an answer tag or line, else the last value.

A reply may be of any length, so every pattern here takes time in proportion to the text.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from fastragen.envs.math.tokens import SCALES, is_short_word, is_word
from fastragen.envs.math.units import unit_named

_END_OF_REASONING = re.compile(r"(?<!`)</think>|</think>(?!`)")  # between backticks, the tag is only mentioned
_BOX_OR_BRACE = re.compile(
    r"(?P<box>\\?(?:boxed|fbox|framebox)\s*\{)|\\boxed\s*(?P<bare>-?\d+(?:[.,/]\d+)*|(?<= )[A-Za-z]\b|\\[a-z][^\s$]*)|"
    r"\\[\\{}]|[{}]"
)
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.S | re.I)
_PLACEHOLDER = re.compile(r"[\s.?_]*|\\phantom\{[^{}]*\}|\W*(?:text\{)?(?:your )?(?:final )?answer(?: here)?\W*", re.I)
_BETWEEN_ITEMS = re.compile(r"(?:[\s$,;.{}*-]|\\[()\[\] ,;]|\\text|\\q?quad|\band\b|\bor\b|\b[a-z](?:_\S+)? ?=)*+")
_LONGEST_JOIN = 40

_ANSWER_LINE = re.compile(
    r"\banswer(?: is(?: about| approximately| therefore)?\b:?| ?:)|(?:^|\bfinal )answer$", re.I | re.M
)
_SENTENCE_END = re.compile(r"(?<!\.)\.(?:\$|\\[\])])*+\s|[?。]|(?<!\\\\)(?<!matrix\})\n(?!\\end)")
_DECORATION = re.compile(
    r"(?P<kept>(?<=[\w)])\*\*(?=[\w(-])| \*\* )|"  # a power, as Python writes it
    r"\*\*|__|[`\"]|(?<=\n)[-*•] |[\u2600-\u27bf\U0001f300-\U0001faff]|"  # Markdown and emoji
    r"<\|\w+\|>|"  # a special token, such as GLM's <|begin_of_box|>
    r"(?i:</?answer>)|\\(?:begin|end)\{(?:align|equation)[a-z*]*\}|&(?==)"
)
_TEXT_COMMAND = re.compile(r"\\(?:text[a-z]{0,6}|mbox) ?\{([^{}]*)\}")
_WORD = re.compile(
    r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|"  # LaTeX's commands are matched so that their names are passed over
    r"(?<! ): |<<|>>|[-=]>|[→⇒]|(?<!\S)[aAI] (?=[$\d]|[A-Za-z]{2})|"  # these part two values as a word does
    r"[A-Za-zÀ-ÖØ-öø-ɏ]+(?:['\u2019](?:s|t|re|ve|ll)\b)?|[\u0400-\u1fff\u3000-\ud7ff\uff0c\uff1a]+"  # not Greek letters
)
_PART_OF_VALUES = {*SCALES, "mod", "negative", "Negative", "minus", "Minus", "plus", "times", "math", "and", "or"}
_HAS_VALUE = re.compile(r"[\d=π∞½⅓¼¾]|\\(?:pi|infty|[dt]?frac|sqrt)")
_DENIALS = ("not", "n't", "n\u2019t", "except", "than")


class Answer(NamedTuple):
    statement: str  # all that a box, a tag or the answer's sentence holds
    value: str = ""  # the part of it that is mathematics, if there are words too
    is_marked: bool = True  # False if it is only the last value


class _Span(NamedTuple):
    start: int
    end: int
    content: slice


def final_answer(reply: str, question: str = "", items: int = 1) -> Answer:
    """Return a reply's answer, which is empty if it has none. `items` is how many boxes to take at least."""
    reply = _END_OF_REASONING.split(reply)[-1].strip()
    boxes, has_open_box = _boxes(reply)
    if reply.startswith("<think>") or (has_open_box and not boxes):  # it was cut off
        return Answer("")
    if boxes:
        last = boxes[-1]
        rest = reply[last.end :]
        # A box that repeats the question's, such as an example of the format, gives way to an answer after it.
        if reply[last.start : last.end] in question and (later := _without_box(rest)).is_marked:
            return later
        content = _last_items(reply, boxes, items)
        values = list(_values(content))
        return Answer(content, values[0] if len(values) == 1 else "")
    return _without_box(reply)


def count_words(text: str) -> int:
    r"""Count a text's words, other than those in LaTeX's commands such as \text{}."""
    return sum(map(_is_prose, _WORD.findall(_TEXT_COMMAND.sub(" ", text))))


def _boxes(text: str) -> tuple[list[_Span], bool]:
    """Return the outermost boxes that are closed and filled in, and whether any box is left open."""
    boxes: list[_Span] = []
    openings: list[re.Match[str]] = []
    for mark in _BOX_OR_BRACE.finditer(text):
        if mark["bare"]:
            boxes.append(_Span(mark.start(), mark.end(), slice(*mark.span("bare"))))
        elif mark["box"] or mark[0] == "{":
            openings.append(mark)
        elif mark[0] == "}" and openings and (opening := openings.pop())["box"]:
            while boxes and boxes[-1].start > opening.start():
                boxes.pop()
            boxes.append(_Span(opening.start(), mark.end(), slice(opening.end(), mark.start())))
    return _filled_in(text, boxes), any(opening["box"] for opening in openings)


def _filled_in(text: str, spans: list[_Span]) -> list[_Span]:
    return [span for span in spans if not _PLACEHOLDER.fullmatch(text[span.content])]


def _last_items(text: str, spans: list[_Span], fewest: int) -> str:
    """Return what the last box or tag holds, as a list with those directly before it, and of at least `fewest` items.

    So several guesses in a row are wrong for a single result.
    """
    names: dict[str, str] = {}  # the "x =" before each content, last first
    following = spans[-1]
    for span in reversed(spans):
        between = text[span.end : following.start]
        if len(names) >= fewest and (len(between) > _LONGEST_JOIN or not _BETWEEN_ITEMS.fullmatch(between)):
            break
        name = re.search(r"(?:^|[\s$(])([a-z] ?= ?)$", text[max(span.start - 5, 0) : span.start])
        names.setdefault(text[span.content].strip(), name[1] if name else "")
        following = span
    return ", ".join(name + content if len(names) > 1 else content for content, name in reversed(names.items()))


def _without_box(text: str) -> Answer:
    """Return the value that opens the last answer line, or else the last value. An answer tag hides all outside it."""
    tags = _filled_in(text, [_Span(*tag.span(), slice(*tag.span(1))) for tag in _TAG.finditer(text)])
    if tags:
        text = _last_items(text, tags, 1)
    parts = _ANSWER_LINE.split(_plain(text))  # each but the first follows "Answer:" or the like
    statement = value = ""
    for place in reversed(range(len(parts))):
        sentences = [piece.strip() for piece in _SENTENCE_END.split(parts[place]) if re.search(r"[\w∞∅{]", piece)]
        if not sentences:
            continue
        statement = statement or sentences[0 if place else -1]
        if place and not _opens_with_a_word(sentences[0]):
            value = next(_values(sentences[0]), "")
            break
        if value := next((values[-1] for piece in reversed(sentences) if (values := list(_values(piece)))), ""):
            break
    if value != text:  # in a sentence, it is no factorial
        value = value.removesuffix("!")
    return Answer(statement, value, is_marked=bool(tags) or len(parts) > 1)


def _plain(text: str) -> str:
    """Drop Markdown, and write GSM8K's #### as "Answer:" unless it begins a heading above the last line."""
    text = _DECORATION.sub(lambda mark: mark["kept"] or "", text)
    text = _TEXT_COMMAND.sub(lambda command: command[1] if "answer" in command[1].lower() else command[0], text)
    lines = [line for raw in text.splitlines() if (line := " ".join(raw.split()))]
    for place, line in enumerate(lines):
        before, marker, after = line.rstrip("# ").rpartition("####")
        if marker and (place == len(lines) - 1 or not _is_heading(after)):
            lines[place] = f"{before.rstrip('#')} Answer: {re.sub(r'^ ?<(.*)>$', lambda tag: tag[1], after)}"
        else:
            lines[place] = line.strip("# ")
    return "\n".join(lines)


def _is_heading(title: str) -> bool:
    """Whether what follows #### is like "Step 2" or "1. Apples", and unlike "18" or "18 apples"."""
    return count_words(title) > 0 and re.match(r" ?\$?-?[\d.,]*\d [a-z]", title) is None


def _opens_with_a_word(sentence: str) -> bool:
    first = _WORD.match(sentence)
    return first is not None and _is_prose(first[0])


def _values(sentence: str) -> Iterator[str]:
    """Yield each stretch of mathematics between words, with the words that directly follow it, as they may be its unit.

    Values that are joined by commas, "and" or "or" stay together. One that follows "not" or the like is left out.
    """
    text = re.sub(r"(?<!\\)\\[()\[\]]", " ", _TEXT_COMMAND.sub(r" \1 ", sentence))
    words = [word for word in _WORD.finditer(text) if _ends_a_value(word)]
    edges = [(0, 0), *(word.span() for word in words), (len(text), len(text))]
    for place, ((previous, start), (end, _)) in enumerate(pairwise(edges)):
        if not _HAS_VALUE.search(text, start, end) or text[previous:start].endswith(_DENIALS):
            continue
        for word in words[place : place + 3]:
            if text[end : word.start()].strip() or not re.search(r"[\w}$%)] {0,3}$", text[max(end - 4, 0) : end]):
                break
            if word[0].isascii() and word[0].isalpha() and is_word(word[0], frozenset()):
                end = word.end()
        yield _trimmed(text[start:end])


def _ends_a_value(word: re.Match[str]) -> bool:
    """Whether a word ends a value. A unit, a subscript, a word after "or" and a product such as 2at do not."""
    before = word.string[max(word.start() - 4, 0) : word.start()]
    after = word.string[word.end() : word.end() + 2].lstrip()
    is_unit = word[0] != "in" and unit_named(word[0]) and re.search(r"\d {0,3}$", before)
    is_term = re.search(r"(?:\d|[-+/] ?)$", before) or after.startswith(("+", "^"))
    is_product = is_term and is_short_word(word[0], frozenset())
    return _is_prose(word[0]) and not (is_unit or is_product or before.endswith((" or ", "_", "_{")))


def _is_prose(word: str) -> bool:
    if word.startswith("\\") or word in _PART_OF_VALUES:
        return False
    return not word.isalpha() or is_word(word, frozenset()) or is_short_word(word, frozenset())


def _trimmed(value: str) -> str:
    """Drop the punctuation, and the half of a bracket, that belong to the sentence around a value."""
    value = value.lstrip(" ,;:*)").removeprefix("and ").removeprefix("or ").removeprefix(". ")
    value = re.sub(r"(?<!\.)\.$", "", value.rstrip()).removesuffix(" and").rstrip(" ,;:(*/-\u2014")
    unclosed = sum(map(value.count, "([{")) - sum(map(value.count, ")]}"))
    if unclosed > 0:
        return value.removeprefix("(")
    return value[:-1] if unclosed and value.endswith((")", "}")) else value
