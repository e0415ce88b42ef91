"""Work out what equations and inequalities say, and which real numbers an interval or an inequality describes."""

import re
from decimal import Decimal

import sympy

from fastragen.envs.math.numeric import POINTS, too_large, value_at
from fastragen.envs.math.shapes import DIFFERENCE, INTERSECTION, SET, UNION, Group, Shape, is_variable, values_in
from fastragen.envs.math.values import Value, constant, rounds_to, same_expression, same_value

_BEFORE_A_FORMULA = r"(?:\$|\\[(\[]|[A-Za-z]{2} ) ?"
_AFTER_A_FORMULA = r"\}* ?(?:[$?.,]|\\[)\]]|[a-z]{2,} |$)"

_OPERATIONS = {UNION: sympy.Union, INTERSECTION: sympy.Intersection}
_MOST_PARTS = 12


def conclusion(equation: Group) -> Shape | None:
    """Return the side that a chain such as x = 9 * 2 = 18 arrives at. None if its numbers differ, as guesses do."""
    *earlier, last = equation.items
    numbers = [side for side in earlier if _is_constant(side)]
    if not numbers:
        return last
    if not _is_constant(last):  # 5 = 2x + 1 is an equation like any other
        return last if len(earlier) == 1 else None
    if isinstance(last, Group):
        return None
    if equation.kind.endswith("≈") and re.fullmatch(r"(- )?[0-9]*\.?[0-9]+", last.written):
        exact = numbers.pop()
        if isinstance(exact, Group) or not rounds_to(exact, Decimal(last.written.replace(" ", ""))):
            return None
        last = exact
    return last if all(isinstance(number, Value) and same_value(last, number) for number in numbers) else None


def stated_value(equation: Group) -> Shape | None:
    """Return the value that an equation gives as an answer.

    None if it is still to be solved, as 2x = 5 is, or if another side is a rival, as in y = 3x = 2x.
    """
    last = conclusion(equation)
    if not isinstance(last, Value) or last.expression is None:
        return last
    first = equation.items[0]
    if isinstance(first, Value) and _is_formula(first) and not same_value(last, first):
        return None
    for side in equation.items[:-1]:
        variables = side.expression.free_symbols if isinstance(side, Value) and side.expression is not None else set()
        if isinstance(side, Value) and variables & last.expression.free_symbols and not same_value(last, side):
            return None
    return last


def without_asked_side(answer: str, question: str) -> str:
    """Drop the "a + b =" of an answer if the question asks for a + b, and does not itself equate it to something."""
    side, sign, value = answer.partition("=")
    characters = re.sub(r"[\s${}]", "", side)
    if not sign or not characters:
        return answer
    formula = r"[\s{}]*".join(map(re.escape, characters))
    return value if re.search(_BEFORE_A_FORMULA + formula + _AFTER_A_FORMULA, question) else answer


def is_definition(equation: Group) -> bool:
    """Whether an equation's last side alone says it all, as in y = 2x + 3 and 9 * 2 = 18, but not x + y = 1."""
    left = equation.items[0]
    if _is_constant(left):
        return _is_constant(equation.items[-1])
    return not any(re.search(r"[-+^]|^\d", value.written) for value in values_in(left))


def are_multiples(expected: Group, given: Group) -> bool:
    """Whether two relations are the same once all is on one side, but for a factor that is a fraction."""
    first = _one_side(expected)
    second = _one_side(given)
    if first is None or second is None or not first.free_symbols:
        return False
    numerator = value_at(first, POINTS[0])
    denominator = value_at(second, POINTS[0])
    if not numerator or not denominator:
        return False
    ratio = sympy.re((numerator / denominator).evalf(60))
    factor = sympy.Rational(str(ratio)).limit_denominator(10**12)
    if factor == 0 or (factor < 0 and expected.is_inequality):
        return False
    return same_expression(first, sympy.Mul(factor, second, evaluate=False))


def same_region(expected: Shape, given: Shape) -> bool:
    """Whether two shapes describe the same real numbers, like x > 2 and (2, ∞)."""
    names = {value.written for shape in (expected, given) for value in values_in(shape) if is_variable(value)}
    numbers = _region(expected)
    if len(names) > 1 or numbers is None or numbers.is_empty:
        return False
    return bool(numbers == _region(given))


def _one_side(relation: Group) -> sympy.Expr | None:
    """Return a relation's left side less its right side. An equation is also cleared of its denominators."""
    left, right = relation.items
    if not isinstance(left, Value) or not isinstance(right, Value) or left.units or right.units:
        return None
    if left.expression is None or right.expression is None or left.is_percent or right.is_percent:
        return None
    difference = sympy.Add(left.expression, sympy.Mul(-1, right.expression, evaluate=False), evaluate=False)
    if too_large(difference) or value_at(difference, POINTS[0]) is None:
        return None
    if relation.is_inequality:
        return difference
    denominators = {
        power.base for power in difference.atoms(sympy.Pow) if power.exp == -1 and _divides_a_term(power, difference)
    }
    return sympy.Mul(difference, *denominators, evaluate=False)


def _divides_a_term(power: sympy.Expr, node: sympy.Expr) -> bool:
    if node == power:
        return bool(power.free_symbols)
    return bool(node.is_Add or node.is_Mul) and any(_divides_a_term(power, part) for part in node.args)


def _is_formula(side: Value) -> bool:
    """Whether a side does arithmetic on variables, and is no name such as AB or f(-2)."""
    if side.expression is None or not side.expression.free_symbols:
        return False
    return re.search(r"[-+^]|^\d", re.sub(r"(?<=[A-Za-z]) \(.*?\)", "", side.written)) is not None


def _is_constant(shape: Shape) -> bool:
    return all(constant(value) is not None for value in values_in(shape))


def _region(shape: Shape) -> sympy.Set | None:
    """Return the set that a shape describes, or None if it describes none whose ends are numbers."""
    if isinstance(shape, Value) or len(shape.items) > _MOST_PARTS:
        return None
    if shape.kind == "=" and is_variable(shape.items[0]):
        return _region(shape.items[1])
    if shape.kind in (UNION, INTERSECTION, DIFFERENCE):
        parts = [_region(item) for item in shape.items]
        if any(part is None for part in parts):
            return None
        if shape.kind == DIFFERENCE:
            return sympy.Complement(parts[0], sympy.Union(*parts[1:]))
        return _OPERATIONS[shape.kind](*parts)
    ends = [_end(item) for item in shape.items]
    if shape.is_inequality or shape.kind == "≠":
        return _solutions(shape, ends)
    if any(end is None for end in ends):
        return None
    if shape.kind == SET:
        return sympy.FiniteSet(*ends)
    if shape.kind in ("()", "[]", "(]", "[)") and len(ends) == 2:
        return _interval(ends[0], ends[1], left_open=shape.kind[0] == "(", right_open=shape.kind[1] == ")")
    return None


def _solutions(relation: Group, ends: list[sympy.Expr | None]) -> sympy.Set | None:
    """Return the set for x ≠ a, x < b, a < x or a < x < b."""
    unknown = [place for place, end in enumerate(ends) if end is None]
    if len(unknown) != 1 or not is_variable(relation.items[unknown[0]]):
        return None
    if relation.kind == "≠":
        return sympy.Interval(-sympy.oo, sympy.oo) - sympy.FiniteSet(ends[1 - unknown[0]])
    signs = relation.kind
    if ends[0] is None:
        ends = [-sympy.oo, *ends]
        signs = "<" + signs
    elif ends[-1] is None:
        ends = [*ends, sympy.oo]
        signs += "<"
    if len(ends) != 3:
        return None
    return _interval(ends[0], ends[2], left_open=signs[0] == "<", right_open=signs[1] == "<")


def _interval(left: sympy.Expr, right: sympy.Expr, left_open: bool, right_open: bool) -> sympy.Set | None:
    # The point (3, 1) is not an empty interval, and so not equal to every other such point.
    return sympy.Interval(left, right, left_open, right_open) if left < right else None


def _end(shape: Shape) -> sympy.Expr | None:
    """Return a real number as a fraction, which sympy can order at once. An irrational one keeps 60 digits."""
    if not isinstance(shape, Value) or shape.is_percent:
        return None
    if shape.expression in (sympy.oo, -sympy.oo):
        return shape.expression
    number = constant(shape)
    if number is None or not number.is_Number:
        return None
    return number if number.is_Rational else sympy.Rational(str(number.evalf(60)))
