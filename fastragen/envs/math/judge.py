"""Decide whether a reply's answer is the expected result.

`final_answer` finds the answer. It is respelled (`spelling`), split (`tokens`) and read into groups (`shapes`).
Shapes are compared here, equations and intervals in `relations`, and single values in `values`.
"""

import re
import threading
from collections.abc import Sequence
from functools import lru_cache

import sympy

from fastragen.envs.math.final_answer import Answer, final_answer
from fastragen.envs.math.latex import variable_name
from fastragen.envs.math.numeric import LONGEST_ANSWER, too_long
from fastragen.envs.math.relations import (
    are_multiples,
    conclusion,
    is_definition,
    same_region,
    stated_value,
    without_asked_side,
)
from fastragen.envs.math.shapes import (
    ELLIPSIS,
    INTERSECTION,
    LIST,
    MATRIX,
    SET,
    UNION,
    Group,
    Shape,
    is_variable,
    read_shape,
    values_in,
)
from fastragen.envs.math.spelling import respell
from fastragen.envs.math.tokens import Unreadable, is_word, tokenize
from fastragen.envs.math.values import Value, constant, same_value

# sympy keeps its working precision in a global, and math-verify's parser its tables, so threads take turns.
_judging = threading.Lock()


def is_right(expected: str, reply: str, question: str = "") -> bool:
    """Whether a reply's final answer is the expected result."""
    if reply.strip() == expected:
        return True
    with _judging:
        result = _read_expected(expected)
    # A result that is a list may also come as a box for each item, with words between them.
    counts = {1, len(result.items)} if isinstance(result, Group) and result.is_collection else {1}
    answers = [final_answer(reply, question, count) for count in counts]
    readings = dict.fromkeys(reading for answer in answers for reading in _readings(answer, expected) if reading)
    return any(_same_answer(expected, reading, question) for reading in readings)


def _readings(answer: Answer, expected: str) -> list[str]:
    """Return the ways to read one answer.

    Words may cut off a formula's start, as in "20% of 50 = 10", so among words its last side is read alone too.
    """
    if answer.value in ("", answer.statement):
        return [answer.statement]
    # A reply gets one guess at a number. Read both ways, "24: 3" would be right for 3, and as a ratio also for 8.
    is_settled = _is_number(expected) and _is_number(answer.value.rpartition("=")[2])
    readings = [answer.value] if is_settled else [answer.value, answer.statement]
    is_one_formula = re.search(r", |;|,\D*=|\b(?:and|or)\b|[<>!]=", answer.value[:LONGEST_ANSWER]) is None
    if is_one_formula and len(answer.value) <= LONGEST_ANSWER:
        return [answer.value.rpartition("=")[2].strip(), *readings]
    return readings


def _is_number(text: str) -> bool:
    with _judging:
        shape = _read(text, frozenset())
        return isinstance(shape, Value) and constant(shape) is not None


def _same_answer(expected: str, stated: str, question: str) -> bool:
    """Compare one reading of an answer with the result. Either may be a choice with its value, as in "(B) 12".

    A text that is too long to compare is right only if it is written exactly as expected.
    """
    if stated == expected or len(stated) > LONGEST_ANSWER:
        return stated == expected
    expected_choice = None if len(expected) > LONGEST_ANSWER else _split_choice(expected)
    stated_choice = _split_choice(stated)
    if expected_choice and stated_choice:
        return all(map(_states, expected_choice, stated_choice))
    if stated_choice:
        letter, value = stated_choice
        is_letter = _is_text(expected) and len(_as_text(expected) or "") == 1
        return _states(expected, letter if is_letter else value)
    readings = dict.fromkeys([stated, without_asked_side(stated, question)])
    return any(_states(result, reading) for result in expected_choice or [expected] for reading in readings)


def _states(expected: str, stated: str) -> bool:
    """Compare two texts as words if the expected one is words, and otherwise as mathematics."""
    if _is_text(expected):
        return _as_text(expected) == _as_text(stated)
    with _judging:
        result = _read_expected(expected)
        if isinstance(result, Group) and re.fullmatch(rf"\d+(?:,\d+){{{len(result.items) - 1}}}", stated):
            stated = stated.replace(",", ", ")  # 30,150 is two numbers where two are expected
        answer = _read(stated, _variables(result))
        return _same(result, answer) or same_region(result, answer)


def _is_text(result: str) -> bool:
    """Whether a result is words or a choice. As products of letters, "east" would equal "seat", and ABC CAB."""
    text = None if len(result) > LONGEST_ANSWER else _as_text(result)
    if text is None:
        return False
    if len(text) == 1:
        return re.search(r"\\text|\(|^[A-E]$", result) is not None
    if re.search(r"\b(?:and|or)\b", text):
        return False
    letters = re.findall(r"[^\W\d_]+", re.sub(r"\\[a-z]+", "", result))
    if "\\text" in result or text == "no" or (len(letters) == 1 and letters[0].isupper()):
        return True
    return any(is_word(word.lower(), frozenset()) for word in letters)


def _as_text(result: str) -> str | None:
    """Return a result that is only words, or a choice such as (C), in a form to compare. Otherwise None."""
    text = " ".join(re.sub(r"\\(?:text|style)\b|[{}]", "", respell(result)).split())
    text = re.sub(r"(?i)^(?:(?:it|(?:.*, |\w+ )?the .*) is |it's )?(?:option |choice )?", "", text).removesuffix(".")
    text = re.sub(r",? (?:because|since) .*", "", text)
    if choice := re.fullmatch(r"\(?([A-Za-z])\)?", text):
        return choice[1].casefold()
    return text.casefold() if re.fullmatch(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*", text) else None


def _split_choice(result: str) -> tuple[str, str] | None:
    """Return the letter and the value of a choice that gives both, as in "(B) 12" or "B. 12"."""
    both = re.fullmatch(r"(?:\\text ?\{ ?)?\(?([A-E])[).:](?: ?\} ?| )(?![+*/^]|- )(.+)", respell(result))
    if both is None or re.search(r"\b[A-E]\)|^(?:or|and)\b", both[2]):
        return None
    return both[1], both[2]


@lru_cache(maxsize=1024)
def _read_expected(result: str) -> Shape:
    return _read(result, None)


def _read(text: str, variables: frozenset[str] | None) -> Shape:
    if too_long(text):
        return Value(text)
    text = respell(text)
    try:
        return read_shape(tokenize(text), variables)
    except Unreadable:
        return Value(text)


def _variables(shape: Shape) -> frozenset[str]:
    """Return the letters that are variables or constants in a shape."""
    expressions = [value.expression for value in values_in(shape) if value.expression is not None]
    letters = {variable_name(symbol.name)[0] for expression in expressions for symbol in expression.free_symbols}
    if any(expression.has(sympy.I) for expression in expressions):
        letters.add("i")
    if any(expression.has(sympy.E, sympy.exp) for expression in expressions):
        letters.add("e")
    return frozenset(letters)


def _same(expected: Shape, given: Shape) -> bool:
    if isinstance(expected, Value) and isinstance(given, Value):
        return same_value(expected, given)
    if isinstance(expected, Group) and isinstance(given, Group) and _same_group(expected, given):
        return True
    # A value may be repeated in other forms, as in "1/2 or 0.5". Any other item would be a second guess.
    if isinstance(given, Group) and given.is_collection:
        return not _is_collection(expected) and all(_same(expected, item) for item in given.items)
    if isinstance(given, Group) and given.is_equation and not _is_equation(expected):
        side = stated_value(given)
        if side is not None and _same(expected, side):
            return True
    if isinstance(expected, Group) and expected.is_collection:
        return all(_same(item, given) for item in expected.items)
    if isinstance(expected, Group) and expected.is_equation and not _is_equation(given):
        side = conclusion(expected)
        return side is not None and is_definition(expected) and _same(side, given)
    return False


def _same_group(expected: Group, given: Group) -> bool:
    if expected.is_equation and given.is_equation:
        return _same_equation(expected, given)
    if len(expected.items) != len(given.items):
        return False
    kinds = {expected.kind, given.kind}
    if kinds <= {LIST, SET} and not _order_matters(expected, given):
        return _same_in_any_order(expected.items, given.items)
    if expected.kind == given.kind and expected.kind in (UNION, INTERSECTION, "≠"):
        return _same_in_any_order(expected.items, given.items)
    if kinds == {"<"} or kinds == {"≤"}:
        return _same_in_order(expected.items, given.items) or are_multiples(expected, given)
    # With two items, square brackets are an interval, and differ from round ones.
    sequences = {LIST, MATRIX, "()"} if len(given.items) == 2 and MATRIX not in kinds else {LIST, MATRIX, "()", "[]"}
    if len(kinds) == 1 or kinds <= sequences or kinds == {LIST, SET}:
        return _same_in_order(_by_name(expected), _by_name(given))
    return False


def _same_in_order(expected: Sequence[Shape], given: Sequence[Shape]) -> bool:
    return len(expected) == len(given) and all(map(_same, expected, given))


def _same_in_any_order(expected: Sequence[Shape], given: Sequence[Shape]) -> bool:
    unmatched = list(given)
    for item in expected:
        match = next((place for place, other in enumerate(unmatched) if _same(item, other)), None)
        if match is None:
            return False
        del unmatched[match]
    return True


def _order_matters(expected: Group, given: Group) -> bool:
    """Whether a list goes on by a rule, as in 1, 2, ..., or gives values to several variables, as in x=1, y=2."""
    if any(value.written == ELLIPSIS for value in values_in(expected)):
        return True
    return len(set(_names(expected))) > 1 and not _names(given)


def _names(group: Group) -> list[str]:
    """Return the variables to which a list gives values, or nothing if any item names none."""
    sides = [item.items[0] for item in group.items if isinstance(item, Group) and item.is_equation]
    names = [side.written for side in sides if isinstance(side, Value) and is_variable(side)]
    return names if group.kind == LIST and len(names) == len(group.items) else []


def _by_name(group: Group) -> Sequence[Shape]:
    """Order y=2, x=1 like the point (1, 2)."""
    names = _names(group)
    if not names:
        return group.items
    return [group.items[place] for place in sorted(range(len(names)), key=names.__getitem__)]


def _same_equation(expected: Group, given: Group) -> bool:
    if _same_in_order(expected.items, given.items):
        return True
    first = conclusion(expected)
    second = conclusion(given)
    if first is None or second is None:
        return False
    ends = Group("=", (expected.items[0], first))
    other_ends = Group("=", (given.items[0], second))
    return (
        _same_in_order(ends.items, other_ends.items)
        or _same_in_order(ends.items, other_ends.items[::-1])
        or are_multiples(ends, other_ends)
    )


def _is_collection(shape: Shape) -> bool:
    return isinstance(shape, Group) and shape.is_collection


def _is_equation(shape: Shape) -> bool:
    return isinstance(shape, Group) and shape.is_equation
