"""Read an answer as values in lists, tuples, intervals, sets, matrices and relations."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import sympy

from fastragen.envs.math.tokens import Token, flatten, split, written
from fastragen.envs.math.values import Value, constant, read_value

LIST = ","
SET = r"\{\}"
MATRIX = "matrix"
UNION = r"\cup"
INTERSECTION = r"\cap"
DIFFERENCE = r"\setminus"
ELLIPSIS = "..."

_RELATIONS = ("=", "∈", "≈", "≠", "<", "≤", ">", "≥")
_MATRIX_START = re.compile(r"\\begin\{(?:[pb]?matrix|smallmatrix|array)\}.*")
_CLOCK = re.compile(r"([01]?[0-9]|2[0-4]) : ([0-5][0-9])(?: ([apAP][mM]))?")


@dataclass(frozen=True)
class Group:
    """Values that belong together. `kind` is a constant above, a pair of brackets, ":" or the signs of a relation."""

    kind: str
    items: tuple["Shape", ...]

    @property
    def is_collection(self) -> bool:
        return self.kind in (LIST, SET) and bool(self.items)

    @property
    def is_equation(self) -> bool:
        return set(self.kind) <= {"=", "≈"}

    @property
    def is_inequality(self) -> bool:
        return set(self.kind) <= {"<", "≤"}


Shape = Value | Group


def read_shape(tokens: Sequence[Token], variables: frozenset[str] | None) -> Shape:
    """Read an answer. `variables` are those of the expected result, or None if this is it."""
    items = _read_items(tokens, variables)
    if len(items) == 1:
        return items[0]
    if items and all(isinstance(item, Group) and item.is_inequality for item in items):
        words = {token.text for token in tokens}
        if "or" in words:
            return Group(UNION, items)
        if "and" in words:
            return Group(INTERSECTION, items)
    return Group(LIST, items) if items else Value("")


def is_variable(shape: Shape) -> bool:
    return isinstance(shape, Value) and isinstance(shape.expression, sympy.Symbol)


def values_in(shape: Shape) -> Iterator[Value]:
    if isinstance(shape, Value):
        yield shape
    else:
        for item in shape.items:
            yield from values_in(item)


def _read_items(tokens: Sequence[Token], variables: frozenset[str] | None) -> tuple[Shape, ...]:
    rows = [row for row in split(tokens, ";") if row]
    if len(rows) > 1 and all(len(split(row, ",")) > 1 for row in rows):  # 1, 2; 3, 4 is two pairs
        return tuple(Group("()", _read_items(row, variables)) for row in rows)
    items: list[Shape] = []
    for part in split(tokens, (",", ";", "and", "or")):
        if len(part) > 1 and part[0].text == ELLIPSIS:  # 1, 2, ... n
            items.append(Value(ELLIPSIS))
            part = part[1:]
        if part:
            items += [_read_relation(signed, variables) for signed in _both_signs(part)]
    if tokens and tokens[-1].text in ("and", "or"):  # the promise of another guess
        items.append(Value(ELLIPSIS))
    return tuple(items)


def _both_signs(tokens: Sequence[Token]) -> list[Sequence[Token]]:
    """Write out the two values of an item with ±. Inside a set, it belongs to the set's own items."""
    if any(token.text == r"\{" for token in tokens) or not any(token.text in "±∓" for token in flatten(tokens)):
        return [tokens]
    return [_with_signs(tokens, {"±": "+", "∓": "-"}), _with_signs(tokens, {"±": "-", "∓": "+"})]


def _with_signs(tokens: Sequence[Token], signs: dict[str, str]) -> tuple[Token, ...]:
    return tuple(
        replace(token, text=signs.get(token.text, token.text), inside=_with_signs(token.inside, signs))
        for token in tokens
    )


def _read_relation(tokens: Sequence[Token], variables: frozenset[str] | None) -> Shape:
    if tokens[0].text in ("=", "≈") and len(tokens) > 1:
        tokens = tokens[1:]
    signs = "".join(token.text for token in tokens if token.text in _RELATIONS).replace("∈", "=")
    sides = tuple(_read_sets(side, variables) for side in split(tokens, _RELATIONS))
    if not signs:
        return sides[0]
    if signs == "=" and is_variable(sides[1]) and isinstance(sides[0], Value) and constant(sides[0]) is not None:
        return Group(signs, sides[::-1])  # 5 = x
    if set(signs) <= {">", "≥"}:
        return Group(signs[::-1].replace(">", "<").replace("≥", "≤"), sides[::-1])
    return Group(signs, sides)


def _read_sets(tokens: Sequence[Token], variables: frozenset[str] | None) -> Shape:
    for operator in (DIFFERENCE, UNION, INTERSECTION):
        parts = split(tokens, [operator])
        if len(parts) > 1:
            return Group(operator, tuple(_read_sets(part, variables) for part in parts))
    if tokens and _MATRIX_START.fullmatch(tokens[-1].text):
        return _read_matrix(tokens, variables)
    if len(tokens) == 1 and tokens[0].closing:
        return _read_bracket(tokens[0], variables)
    if any(token.text == ":" for token in tokens):
        return _read_time_or_ratio(tokens, variables)
    return read_value(tokens, variables)


def _read_bracket(bracket: Token, variables: frozenset[str] | None) -> Shape:
    kind = bracket.text + bracket.closing
    if kind not in ("()", "[]", "(]", "[)", "{}", SET):
        return read_value([bracket], variables)
    items = _read_items(bracket.inside, variables)
    if len(items) == 1 and kind in ("()", "[]", "{}"):
        return items[0]
    return Group(SET if kind == "{}" else kind, items)


def _read_matrix(tokens: Sequence[Token], variables: frozenset[str] | None) -> Shape:
    """Read a matrix, with any factor before it. A vector's items are its entries, and a matrix's its rows."""
    *factor, matrix = tokens
    if any(token.text in ("+", "-") for token in factor[1:]):
        return Value(written(tokens))
    rows = []
    for row in filter(None, split(matrix.inside, ["\\\\"])):
        entries = split(row, "&")
        if factor:
            entries = [[*factor, Token("{", inside=tuple(entry), closing="}")] for entry in entries]
        values = tuple(read_value(entry, variables) for entry in entries)
        rows.append(values[0] if len(values) == 1 else Group(MATRIX, values))
    return rows[0] if len(rows) == 1 else Group(MATRIX, tuple(rows))


def _read_time_or_ratio(tokens: Sequence[Token], variables: frozenset[str] | None) -> Shape:
    """Read a ratio such as 3:4 as a fraction. A time is not a ratio, so it keeps its parts: 4:30 is not 2:15."""
    parts = split(tokens, ":")
    clock = _CLOCK.fullmatch(written(tokens))
    if clock and clock[2] == "00":
        return read_value([*parts[0], *parts[1][1:]], variables)
    is_time = clock and (clock[3] or clock[2].startswith("0") or math.gcd(int(clock[1]), int(clock[2])) > 1)
    if is_time or len(parts) > 2:
        return Group(":", tuple(read_value(part, variables) for part in parts))
    numerator, denominator = (Token("{", inside=tuple(part), closing="}") for part in parts)
    return read_value([Token(r"\frac"), numerator, denominator], variables)
