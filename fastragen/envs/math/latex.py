"""Write one value as LaTeX that math-verify reads in only one way.

Left to itself, it takes 2(3) for 5, a(b+c) for a function, M for m, and the t of 7-3t for a unit. So every product gets
its sign, every argument its brackets, and every variable a name that means nothing else.
"""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

from fastragen.envs.math.spelling import GREEK
from fastragen.envs.math.tokens import Token, Unreadable, flatten, split, written

_OPERATORS = {"+": "+", "-": "-", "*": r"\cdot", "/": "/", r"\mod": r"\mod"}
_CONSTANTS = {r"\pi": r"\pi", r"\infty": r"\infty", "e": "e", "i": "(I)"}  # a bare I loses its exponent
_LETTER = re.compile(rf"[A-Za-z]|\\(?:{GREEK}|hbar|ell)")
_ACCENTS = (r"\dot", r"\ddot", r"\hat", r"\tilde", r"\vec", r"\overline", r"\mathcal", r"\derivative")
_FUNCTION = re.compile(r"\\(?:(?:arc|a)?(?:sin|cos|tan|cot|sec|csc)|(?:arc|a)?(?:sinh|cosh|tanh)|exp|log|ln)")
_WRAPPED = {
    **dict.fromkeys(("()", "[]", "{}"), ("(", ")")),
    **dict.fromkeys((r"\lfloor\rfloor", r"\floor"), (r"\lfloor ", r"\rfloor ")),
    **dict.fromkeys((r"\lceil\rceil", r"\ceil"), (r"\lceil ", r"\rceil ")),
    r"\abs": (r"\lvert ", r"\rvert "),
    r"\cbrt": ("(", r")^{\frac{1}{3}}"),
}


def to_latex(tokens: Sequence[Token]) -> str:
    """Write a value. Raises `Unreadable` if the tokens are not one."""
    return _Writer(tokens).expression()


def variable_name(symbol_name: str) -> str:
    """Return a parsed variable's name as it was written."""
    return bytes.fromhex(symbol_name).decode()


class _Writer:
    """Each method takes what it is named for from the front of the tokens, and returns its LaTeX."""

    def __init__(self, tokens: Sequence[Token], in_function: bool = False) -> None:
        for before, token in pairwise(tokens):
            if token.is_number and token.spaced and (before.is_letters or before.text in "°%"):
                raise Unreadable("a second quantity, as in 3 h 20 min, is no factor")
        self.tokens = deque(_single_letters(tokens))
        self.in_function = in_function  # where a degree sign is a factor, and not a unit
        self.open_bars = 0

    def expression(self) -> str:
        parts = [self.signs() + self.factor()]
        while not self.at_end():
            if self.peek() == "/":
                self.take()
                parts += ["/", self.denominator()]
            elif self.peek() in _OPERATORS:
                parts += [_OPERATORS[self.take().text], self.signs() + self.factor()]
            else:
                parts += [r"\cdot", self.factor()]
        return " ".join(parts)

    def signs(self) -> str:
        negative = False
        while self.peek() in ("+", "-"):
            negative ^= self.take().text == "-"
        return "-" if negative else ""

    def denominator(self) -> str:
        """Read a denominator, with the letters that follow it without a space, as in t/RC."""
        factors = [self.signs() + self.factor()]
        while self.tokens and not self.tokens[0].spaced and (_LETTER.fullmatch(self.peek()) or self.peek() == r"\pi"):
            factors.append(self.factor())
        return factors[0] if len(factors) == 1 else "(" + r" \cdot ".join(factors) + ")"

    def factor(self) -> str:
        latex = self.atom()
        while self.peek() in ("^", "!", "°", "%"):
            sign = self.take().text
            if sign == "^":
                latex = _power(latex, self.exponent())
            elif sign == "!" and self.peek() == "!":
                raise Unreadable("a double factorial")
            elif sign == "!":
                latex = f"({latex}!)"
            elif sign == "%":
                latex = rf"\frac{{{latex}}}{{100}}"
            elif self.in_function:
                latex = rf"\frac{{{latex} \cdot \pi}}{{180}}"
        return latex

    def exponent(self) -> str:
        latex = self.signs() + self.argument()
        if self.peek() == "^":
            self.take()
            return _power(latex, self.exponent())
        return latex

    def argument(self) -> str:
        """Read one token or bracket as an argument."""
        if self.peek() in (r"\frac", r"\sqrt"):
            return self.atom()
        token = self.take()
        if token.text + token.closing in ("{}", "()"):
            return self.nested(token.inside)
        return self.nested([token])

    def atom(self) -> str:
        token = self.take()
        if token.is_number:
            return self.number(token.text)
        if token.closing:
            return _wrap(token.text + token.closing, self.nested(token.inside))
        if token.text in _WRAPPED:
            return _wrap(token.text, self.argument())
        if token.text == "|":
            return self.absolute_value()
        if token.text in _CONSTANTS and self.peek() not in ("_", "'"):
            return _CONSTANTS[token.text]
        if _LETTER.fullmatch(token.text) or token.text in _ACCENTS:
            return self.variable(token.text)
        if token.text == r"\frac":
            return rf"\frac{{{self.argument()}}}{{{self.argument()}}}"
        if token.text == r"\sqrt":
            return self.root()
        if _FUNCTION.fullmatch(token.text):
            return self.function(token.text[1:])
        if token.text in (r"\binom", r"\gcd", r"\lcm", r"\min", r"\max"):
            return self.function_of_several(token.text)
        raise Unreadable(f"{token.text} does not begin a value")

    def number(self, text: str) -> str:
        if self.tokens and self.tokens[0].is_number:
            raise Unreadable("two numbers in a row")
        fraction = written(list(self.tokens)[:3])
        if text.isdigit() and (mixed := re.fullmatch(r"\\frac ([0-9]+) ([0-9]+)", fraction)):
            self.atom()
            return rf"({int(text)} + \frac{{{int(mixed[1])}}}{{{int(mixed[2])}}})"
        return _exact_number(text)

    def variable(self, name: str) -> str:
        """Read a letter with its accent, subscript and primes. A call such as u(t) counts as one variable too."""
        if name in _ACCENTS:
            name += written([self.take()])
        if self.peek() == "_":
            self.take()
            name += "_" + written([self.take()]).strip("{}").replace(" ", "")
        elif self.peek().isdigit() and not self.tokens[0].spaced:
            name += "_" + self.take().text
        while self.peek() == "'":
            name += self.take().text
        if self.peek() == "(" and all(len(part) == 1 for part in split(self.tokens[0].inside, ",")):
            name += written([self.take()])
        return rf"\variable{{{name.encode(errors='replace').hex()}}}"

    def absolute_value(self) -> str:
        self.open_bars += 1
        latex = self.expression()
        self.open_bars -= 1
        self.take()
        return _wrap(r"\abs", latex)

    def root(self) -> str:
        if self.peek() != "[":
            return rf"\sqrt{{{self.argument()}}}"
        index = self.nested(self.take().inside)
        radicand = self.argument()
        if re.fullmatch(r"[0-9]*[13579]", index) and re.fullmatch(r"-[0-9]+", radicand):  # the real root is meant
            return rf"(-{radicand[1:]}^{{\frac{{1}}{{{index}}}}})"
        return _power(f"({radicand})", rf"\frac{{1}}{{{index}}}")

    def function(self, name: str) -> str:
        name = re.sub("^a(?!rc)", "arc", name)
        scripts: dict[str, str] = {}
        while self.peek() in ("^", "_") and self.peek() not in scripts:
            sign = self.take().text
            scripts[sign] = self.signs() + self.argument()
        if name == "log" and self.peek() in ("2", "10") and not self.tokens[0].spaced and self.peek(1) == "(":
            scripts["_"] = self.take().text
        if "_" in scripts and name != "log":
            raise Unreadable(f"{name} has no base")
        if scripts.get("^") == "-1" and _FUNCTION.fullmatch(rf"\arc{name}"):
            name = f"arc{name}"
            del scripts["^"]
        base = f"_{{{scripts['_']}}}" if "_" in scripts else ""
        # Without the outer brackets, the parser tries every way to make the factors that follow part of the argument.
        latex = rf"(\{name}{base}({self.function_argument()}))"
        return _power(latex, scripts["^"]) if "^" in scripts else latex

    def function_argument(self) -> str:
        """Read a bracket, or else the factors up to the next operator or function, as in sin 2x cos x."""
        outer = self.in_function
        self.in_function = True
        if self.peek() in ("(", "{", "["):
            factors = [self.nested(self.take().inside)]
        else:
            factors = [self.signs() + self.factor()]
            while not (self.at_end() or self.peek() in _OPERATORS or _FUNCTION.fullmatch(self.peek())):
                factors.append(self.factor())
        self.in_function = outer
        return r" \cdot ".join(factors)

    def function_of_several(self, name: str) -> str:
        if name == r"\binom" and self.peek() != "(":
            arguments = [[self.take()], [self.take()]]
        else:
            arguments = split(self.take().inside, ",")
        # The parser computes these as it reads them, before their size can be checked.
        simple = r"[0-9]{1,4}|[a-df-hj-zA-Z]|[-+{]"
        if not all(re.fullmatch(simple, token.text) for argument in arguments for token in flatten(argument)):
            raise Unreadable(f"{name} of more than small whole numbers and variables")
        latex = [self.nested(argument) for argument in arguments]
        if any(re.search(r"\\cdot -?[0-9(]|\) \\cdot|\(.*\(", part) for part in latex):
            raise Unreadable(f"{name} of a product")
        if name != r"\binom":
            return f"({name}({','.join(latex)}))"
        if len(latex) != 2:
            raise Unreadable("a binomial coefficient has two arguments")
        return rf"\binom{{{latex[0]}}}{{{latex[1]}}}"

    def nested(self, tokens: Sequence[Token]) -> str:
        return _Writer(tokens, self.in_function).expression()

    def at_end(self) -> bool:
        return not self.tokens or (self.open_bars > 0 and self.peek() == "|")

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[ahead].text if ahead < len(self.tokens) else ""

    def take(self) -> Token:
        if not self.tokens:
            raise Unreadable("it ends too early")
        return self.tokens.popleft()


def _single_letters(tokens: Sequence[Token]) -> list[Token]:
    """Split runs of letters into variables, except for a word that is a subscript, as in v_max."""
    singles: list[Token] = []
    for token in tokens:
        is_subscript = bool(singles) and singles[-1].text == "_" and (token.upright or len(token.text) > 2)
        if token.is_letters and not is_subscript:
            singles.append(replace(token, text=token.text[0]))
            singles.extend(map(Token, token.text[1:]))
        else:
            singles.append(token)
    return singles


def _exact_number(text: str) -> str:
    """Write a decimal as a fraction, as math-verify would round a float."""
    digits, _, exponent = text.lower().partition("e")
    if repeating := re.fullmatch(r"([0-9]*)\.([0-9]*)\\overline\{([0-9]+)\}", text):
        whole, fixed, period = repeating.groups()
        value = Fraction(f"0{whole}.{fixed}0") + Fraction(int(period), 10 ** len(fixed) * (10 ** len(period) - 1))
        exponent = ""
    else:
        value = Fraction(digits)
    latex = str(value) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    return rf"({latex} \cdot 10^{{{int(exponent)}}})" if exponent else latex


def _power(base: str, exponent: str) -> str:
    # The parser computes a power of e at once, but leaves exp() as it is.
    return rf"(\exp({exponent}))" if base == "e" else f"{base}^{{{exponent}}}"


def _wrap(brackets: str, latex: str) -> str:
    if brackets not in _WRAPPED:
        raise Unreadable(f"{brackets} does not hold one value")
    opening, closing = _WRAPPED[brackets]
    return opening + latex + closing
