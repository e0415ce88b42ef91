"""Parse one value, and compare two, with math-verify."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache

import sympy

from fastragen.envs.math.latex import to_latex
from fastragen.envs.math.numeric import (
    POINTS,
    are_close,
    quick_to_simplify,
    sign_matters,
    size,
    too_large,
    too_long_to_parse,
    value_at,
)
from fastragen.envs.math.tokens import Token, Unreadable, is_word, written
from fastragen.envs.math.units import split_units, units_conflict
from fastragen.errors import missing_extra

try:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify
except ImportError:
    raise missing_extra("The math task", "math") from None

# math-verify's own time-out needs the main thread and counts as a wrong answer, so the trainer's is used instead.
for _logger in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_logger).addFilter(lambda record: not record.getMessage().startswith("Timeout is disabled"))

_AS_WRITTEN = LatexExtractionConfig(
    boxed_match_priority=-1, normalization_config=LatexNormalizationConfig(basic_latex=False, boxed="none")
)
_DECIMAL = re.compile(r"([-+]?[0-9]*\.[0-9]+)(?:[eE]([-+]?[0-9]{1,4})|\*10\^[{(]?([-+]?[0-9]{1,4})[})]?)?")
_FEWEST_PLACES = 6
_FEWEST_DIGITS = 5
_FLOAT_DIGITS = 15


@dataclass(frozen=True)
class Value:
    """A number or an expression, or text that is neither."""

    written: str
    expression: sympy.Expr | None = None
    decimal: Decimal | None = None  # if it is written as one, and so may be rounded
    units: frozenset[str] = frozenset()
    is_percent: bool = False


def read_value(tokens: Sequence[Token], variables: frozenset[str] | None) -> Value:
    """Parse a value. `variables` are those of the expected result, or None if this is a part of it."""
    text = written(tokens)
    if tokens and all(token.is_letters for token in tokens) and _are_words(tokens, variables):
        return Value(text.casefold())
    number, units = split_units(tokens, variables)
    is_percent = bool(number) and number[-1].text == "%"
    if is_percent:
        number = number[:-1]
    try:
        expression = _parse(to_latex(number))
    except Unreadable:
        return Value(re.sub(r"\b[A-Z][a-z]{2,}", lambda word: word[0].lower(), text))
    decimal = None
    if digits := _DECIMAL.fullmatch(written(number).replace(" ", "")):
        decimal = Decimal(f"{digits[1]}e{digits[2] or digits[3] or 0}")
    return Value(text, expression, decimal, units, is_percent)


def same_value(expected: Value, given: Value) -> bool:
    """Whether two values are equal, allowing for a unit or a percent sign that one of them leaves out."""
    if expected.written == given.written:
        return True
    if expected.expression is None or given.expression is None or units_conflict(expected.units, given.units):
        return False
    if expected.is_percent == given.is_percent:
        return _same_number(expected, given)
    if expected.is_percent:
        return _same_number(expected, given) or _same_number(_as_fraction(expected), given)
    # A result without the sign is a percentage, as 18 is, or a proportion, as 0.18 is. 12.5 may be either.
    number = constant(expected)
    may_be_proportion = number is not None and not number.is_Integer
    may_be_percentage = number is None or not 0 < size(number) < 1
    return (may_be_percentage and _same_number(expected, given)) or (
        may_be_proportion and _same_number(expected, _as_fraction(given))
    )


def same_expression(expected: sympy.Expr, given: sympy.Expr) -> bool:
    """Whether two expressions are exactly equal.

    math-verify is given the expressions if it can simplify them in time, and otherwise their values at a few points.
    """
    if expected == given:
        return True
    if too_large(expected) or too_large(given):
        return False
    # math-verify takes all that is below 1e-15 for zero, and may search for ever to simplify a wrong answer.
    # So it is asked only about an answer that has the right values.
    signed = sign_matters(expected, given)
    points = POINTS if expected.free_symbols or given.free_symbols else POINTS[:1]
    pairs = []
    for point in points:
        first = value_at(expected, point, signed)
        second = value_at(given, point, signed)
        if first is None or second is None or not are_close(first, second):
            return False
        pairs.append((first, second))
    if not _same_small_terms(expected, given, signed):
        return False
    if quick_to_simplify(expected) and quick_to_simplify(given):
        return _verify(_evaluated(expected, signed), _evaluated(given, signed))
    return all(_verify(first / size(first), second / size(first)) for first, second in pairs if first != 0)


def constant(value: Value) -> sympy.Expr | None:
    """Return the number that a value comes to, or None if it has variables or is no number."""
    if value.expression is None or value.expression.free_symbols or too_large(value.expression):
        return None
    return value_at(value.expression, POINTS[0])


def rounds_to(exact: Value, decimal: Decimal) -> bool:
    """Whether a decimal is a value rounded to as many digits as the decimal has."""
    number = constant(exact)
    if number is None:
        return False
    rounded = sympy.Rational(*decimal.as_integer_ratio())
    tolerance = sympy.Integer(10) ** decimal.as_tuple().exponent / 2
    if len(decimal.as_tuple().digits) > _FLOAT_DIGITS:  # printed from a float, like 0.30000000000000004
        tolerance = abs(rounded) / 10**_FLOAT_DIGITS
    return bool(size(number - rounded) <= tolerance)


def _same_number(expected: Value, given: Value) -> bool:
    if same_expression(expected.expression, given.expression):
        return True
    return _is_rounding(given.decimal, expected) or _is_rounding(expected.decimal, given)


def _is_rounding(decimal: Decimal | None, exact: Value) -> bool:
    """Whether a decimal has enough digits to stand for a value, and is that value rounded."""
    if decimal is None:
        return False
    _, digits, exponent = decimal.as_tuple()
    return len(digits) >= _FEWEST_DIGITS and -int(exponent) >= _FEWEST_PLACES and rounds_to(exact, decimal)


def _same_small_terms(expected: sympy.Expr, given: sympy.Expr, signed: bool) -> bool:
    """Whether nothing is left when the terms that both have are cancelled. Beside 1, e^-400 would not show."""
    expected_terms = Counter(sympy.Add.make_args(expected))
    given_terms = Counter(sympy.Add.make_args(given))
    first = value_at(sympy.Add(*(expected_terms - given_terms).elements(), evaluate=False), POINTS[0], signed)
    second = value_at(sympy.Add(*(given_terms - expected_terms).elements(), evaluate=False), POINTS[0], signed)
    return first is not None and second is not None and are_close(first, second)


def _evaluated(expression: sympy.Expr, signed: bool) -> sympy.Expr:
    """Carry out an expression's arithmetic, with its variables taken as positive unless their sign matters."""
    if not signed:
        positive = {symbol: sympy.Symbol(symbol.name, positive=True) for symbol in expression.free_symbols}
        expression = expression.xreplace(positive)
    return expression.doit()


def _verify(expected: sympy.Expr, given: sympy.Expr) -> bool:
    # math-verify compares a lone variable by its name, and a lone number by its form. A sum with 0 is neither.
    sums = [sympy.Add(side, 0, evaluate=False) for side in (expected, given)]
    return verify(*sums, timeout_seconds=None, raise_on_error=True)


def _as_fraction(percent: Value) -> Value:
    decimal = None if percent.decimal is None else percent.decimal.scaleb(-2)
    expression = sympy.Mul(percent.expression, sympy.Rational(1, 100), evaluate=False)
    return replace(percent, expression=expression, decimal=decimal)


def _are_words(tokens: Sequence[Token], variables: frozenset[str] | None) -> bool:
    known = variables or frozenset()
    return any(is_word(token.text, known) or (token.upright and len(token.text) > 1) for token in tokens)


@lru_cache(maxsize=4096)
def _parse(latex: str) -> sympy.Expr:
    # Most answers are whole numbers or decimals, and the parser takes milliseconds for each.
    if re.fullmatch(r"-?[0-9]+", latex):
        return sympy.Integer(latex)
    if fraction := re.fullmatch(r"(-?)\\frac\{([0-9]+)\}\{([1-9][0-9]*)\}", latex):
        return sympy.Rational(int(fraction[1] + fraction[2]), int(fraction[3]))
    if too_long_to_parse(latex):
        raise Unreadable("it is too long")
    found = parse(f"${latex}$", [_AS_WRITTEN], "no_fallback", parsing_timeout=None, raise_on_error=True)
    if not found:  # the LaTeX is our own, so this is a failure, and not a wrong answer
        raise ValueError(f"math-verify could not parse {latex}")
    return found[0]
