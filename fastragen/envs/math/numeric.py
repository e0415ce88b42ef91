"""Compute an expression at fixed points in bounded time, and tell when one is too large to parse or compute.

sympy's own `evalf` and `simplify` have no such bound.
"""

import math
import random
import re
from functools import lru_cache
from itertools import accumulate

import sympy

POINTS = range(4)

_DIGITS = 120
_MORE_DIGITS = 160
_CLOSE = sympy.Float("1e-80")
_LARGEST = sympy.Float("1e20000")
_LARGEST_EXPONENT = 10**6
_EXACT = (sympy.Add, sympy.Mul, sympy.Abs, sympy.Mod, sympy.floor, sympy.ceiling, sympy.Min, sympy.Max)
_GROWING = (sympy.Pow, sympy.exp, sympy.sinh, sympy.cosh, sympy.tanh)
_SIGN_MATTERS = (sympy.Abs, sympy.Min, sympy.Max, sympy.Mod, sympy.floor, sympy.ceiling)

LONGEST_ANSWER = 1000
_DEEPEST_BRACKETS = 12

_MOST_DIGITS = 10_000
_MOST_ROOT_DIGITS = 300  # sympy tries to factor what is under a root
_MOST_OPERATIONS = 200  # in one value; the parser recurses for each
_MOST_MARKS = 40  # powers, factorials, bars and functions, which nest without brackets
_MARK = re.compile(r"[!|^√∛]|\*\*|sqrt|cbrt|frac|sin|cos|tan|cot|sec|csc|exp|log|ln|abs|floor|ceil")
_MOST_SIMPLE_NODES = 40
_MOST_SIMPLE_DIGITS = 8
_SIMPLE_FUNCTIONS = (sympy.Abs, sympy.floor, sympy.ceiling, sympy.Mod, sympy.log)
_FAST_GROWING = (sympy.factorial, sympy.binomial)


def sign_matters(*expressions: sympy.Expr) -> bool:
    """Whether variables must also be tried as negative. Otherwise they are positive, so that √(ab) is √a √b."""
    return any(expression.has(*_SIGN_MATTERS) for expression in expressions)


@lru_cache(maxsize=4096)
def value_at(expression: sympy.Expr, point: int, signed: bool = False) -> sympy.Expr | None:
    """Return the value, exact if it is plainly rational, or None if it has none. `expression` is not too large."""
    try:
        rough = _evaluate(expression, point, signed, _DIGITS)
        if rough.is_Rational:
            return rough
        fine = _evaluate(expression, point, signed, _MORE_DIGITS)
    except _Undefined:
        return None
    # What is only rounding error, like sin(π), shrinks with more digits. Its reciprocal never settles.
    if size(rough).is_zero or size(fine) < size(rough) * 1e-10:
        return sympy.S.Zero
    return fine if are_close(rough, fine) else None


def are_close(first: sympy.Expr, second: sympy.Expr) -> bool:
    """Whether two computed values are equal: exactly if both are rational, and otherwise to 80 digits."""
    if first.is_Rational and second.is_Rational:
        return first == second
    return bool(size(first - second) <= _CLOSE * size(first))


def size(number: sympy.Expr) -> sympy.Expr:
    """Return the sum of the absolute values of a computed number's real and imaginary parts."""
    return sum(abs(term.as_coeff_Mul()[0]) for term in sympy.Add.make_args(number))


def too_long(text: str) -> bool:
    """Whether a text is too long or too deeply nested to read."""
    if len(text) > LONGEST_ANSWER or len(_MARK.findall(text)) > _MOST_MARKS:
        return True
    return _depth(text) > _DEEPEST_BRACKETS


def too_long_to_parse(latex: str) -> bool:
    """Whether math-verify's parser would take too long. Its time grows steeply with depth."""
    return _depth(latex) > _DEEPEST_BRACKETS or len(re.findall(r"[-+/]|\\cdot|\\mod", latex)) > _MOST_OPERATIONS


def too_large(expression: sympy.Expr) -> bool:
    """Whether an expression has too many digits to compute."""
    return _digits(expression) > _MOST_DIGITS


def quick_to_simplify(expression: sympy.Expr) -> bool:
    """Whether sympy simplifies an expression soon and surely. With sines or exponentials it does neither."""
    nodes = list(sympy.preorder_traversal(expression))
    if any(node.is_Function and not isinstance(node, _SIMPLE_FUNCTIONS) for node in nodes):
        return False
    return len(nodes) <= _MOST_SIMPLE_NODES and _digits(expression) <= _MOST_SIMPLE_DIGITS


class _Undefined(Exception):
    """A part of an expression has no finite value, or one too large to go on with."""


def _evaluate(node: sympy.Expr, point: int, signed: bool, digits: int) -> sympy.Expr:
    if node.is_Rational:
        return node
    if node.is_Symbol:
        return _variable(node.name, point, signed).evalf(digits)
    arguments = [_evaluate(argument, point, signed, digits) for argument in node.args]
    if isinstance(node, _GROWING) and size(arguments[-1]) > _LARGEST_EXPONENT:
        raise _Undefined
    if isinstance(node, _SIGN_MATTERS[1:]) and not all(argument.is_Number for argument in arguments):
        raise _Undefined
    if isinstance(node, sympy.Mod) and arguments[1].is_zero:
        raise _Undefined
    if _stays_exact(node, arguments):
        value = node.func(*arguments)
    else:
        value = _approximate(node, [argument.evalf(digits) for argument in arguments], digits)
    if not _is_finite_number(value) or size(value) > _LARGEST or 0 < size(value) < 1 / _LARGEST:
        raise _Undefined
    return value


def _stays_exact(node: sympy.Expr, arguments: list[sympy.Expr]) -> bool:
    if not all(argument.is_Rational for argument in arguments):
        return False
    if node.is_Pow or isinstance(node, sympy.factorial):
        return bool(arguments[-1].is_Integer)
    return isinstance(node, _EXACT)


def _approximate(node: sympy.Expr, arguments: list[sympy.Expr], digits: int) -> sympy.Expr:
    if not arguments:
        return node.evalf(digits)
    if isinstance(node, sympy.factorial | sympy.binomial):
        if any(size(argument) > _LARGEST_EXPONENT or not argument.is_Number for argument in arguments):
            raise _Undefined
        if any(argument < 0 and (argument % 1).is_zero for argument in arguments):  # a pole
            raise _Undefined
    if isinstance(node, sympy.UnevaluatedExpr):  # the parser's gcd and lcm
        return arguments[0]
    if node.is_Add or node.is_Mul:
        return sympy.expand_mul(node.func(*arguments)).evalf(digits)
    return node.func(*arguments).evalf(digits)


def _is_finite_number(value: sympy.Expr) -> bool:
    terms = [term.as_coeff_Mul() for term in sympy.Add.make_args(value)]
    return all((factor.is_Rational or factor.is_Float) and unit in (1, sympy.I) for factor, unit in terms)


def _variable(name: str, point: int, signed: bool) -> sympy.Rational:
    """Return a variable's value at a point. It depends on the name alone, so both answers get the same."""
    rng = random.Random(f"{name} {point}")
    share = sympy.Rational(rng.randrange(10**11, 10**12), 10**12 + 39)
    # Near 1, no power of a variable hides another. Far from 0, |x - 5| differs from 5 - x.
    positive = (1 + share / 100, share, 1 + 2 * share, share / 2)
    of_any_sign = (1 + share / 100, -share, 30 + share, -30 - share)
    return of_any_sign[point] if signed else positive[point]


def _depth(text: str) -> int:
    return max(accumulate((c in "([{") - (c in ")]}") for c in text), default=0)


def _digits(node: sympy.Basic) -> float:
    """Return a bound on the digits of an expression's numerator and denominator. A variable counts as the number 2."""
    if isinstance(node, sympy.Rational):
        return math.log10(max(abs(node.p), node.q))
    parts = [_digits(part) for part in node.args if isinstance(part, sympy.Basic)]
    if not parts or max(parts) > _MOST_DIGITS:
        return max(parts, default=math.log10(2))
    if isinstance(node, sympy.Pow):
        is_root = not node.exp.is_Integer and any(not number.is_Integer for number in node.exp.atoms(sympy.Rational))
        if is_root and parts[0] > _MOST_ROOT_DIGITS:
            return math.inf
        return parts[0] * _size(parts[1])
    if isinstance(node, sympy.exp) and node.has(sympy.log):  # sympy turns it into a power
        return parts[0] * _size(parts[0])
    if isinstance(node, _FAST_GROWING):
        return parts[0] * _size(parts[0])
    return max(parts) + math.log10(len(parts)) if isinstance(node, sympy.Add) else sum(parts)


def _size(digits: float) -> float:
    return 10 ** min(digits, 100)
