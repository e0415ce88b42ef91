"""Split an answer into numbers, letters, commands and signs, nested by their brackets, and tell words from products."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from fastragen.envs.math.spelling import GREEK

FUNCTIONS = "(?:arc|a)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|cbrt|exp|log|ln"
CALLED_FUNCTIONS = "abs|floor|ceil|min|max|gcd|lcm|binom"  # functions only before a bracket, and otherwise words
INFINITY = "[iI]nf(?:inity)?|oo"

_SHORT_WORDS = {"is", "it", "in", "of", "on", "to", "so", "we", "he", "be", "no", "at", "as", "by", "an", "if", "up"}
_NOT_WORDS = re.compile(rf"[a-z]?(?:{FUNCTIONS})[xyz]?|{CALLED_FUNCTIONS}|{INFINITY}|{GREEK}|pi[rixyz]|and")

_DIGITS = r"(?:[0-9]*\.[0-9]*\\overline\{[0-9]+\}|(?:[0-9]+(?:\.(?!\.)[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
_THOUSANDS = re.compile(r"(?<![0-9],)[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?(?!,?[0-9])")
_TOKEN = re.compile(
    rf"\.\.\.|{_DIGITS}|[A-Za-z]+|[^\W\d_]+|\\begin\{{array\}}\{{[lcr]*\}}|\\(?:begin|end)\{{\w+\}}|\\[A-Za-z]+|\\.|\S"
)
_CLOSING = {"(": ")]", "[": ")]", "{": "}", r"\{": (r"\}",), r"\lfloor": (r"\rfloor",), r"\lceil": (r"\rceil",)}
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}


class Unreadable(Exception):
    """The text is not mathematics that the judge reads, so it is compared as it is written."""


@dataclass(frozen=True)
class Token:
    """A number, a run of letters, a command or a sign; or an opening bracket, with all up to its closing one."""

    text: str
    spaced: bool = False  # a space comes before it
    upright: bool = False  # it is inside \text{}
    inside: tuple["Token", ...] = ()
    closing: str = ""

    @property
    def is_number(self) -> bool:
        return re.fullmatch(_DIGITS, self.text) is not None

    @property
    def is_letters(self) -> bool:
        return self.text.isalpha()


def tokenize(text: str) -> list[Token]:
    """Split respelled text. Raises `Unreadable` if its brackets do not match."""
    levels: list[list[Token]] = [[]]
    openings: list[Token] = []
    position = 0
    while match := _TOKEN.search(text, position):
        # Between round or square brackets, as in (2,500), a comma separates items.
        in_list = bool(openings) and openings[-1].text != "{"
        thousands = None if in_list else _THOUSANDS.match(text, match.start())
        token = Token(thousands[0].replace(",", "") if thousands else match[0], spaced=match.start() > position)
        position = (thousands or match).end()
        if token.text in _CLOSING or token.text.startswith(r"\begin{"):
            openings.append(token)
            levels.append([])
        elif openings and _closes(token.text, openings[-1].text):
            inside = tuple(levels.pop())
            _append_bracket(levels[-1], replace(openings.pop(), inside=inside, closing=token.text))
        else:
            levels[-1].extend(_named(token, following=text[position:]))
    if openings:
        raise Unreadable(f"{openings[-1].text} is not closed")
    return levels[0]


def written(tokens: Sequence[Token]) -> str:
    """Return tokens as text, without what does not change their meaning: spaces, and braces around one token."""
    parts = []
    for token in tokens:
        if token.text == "{" and len(token.inside) == 1:
            parts.append(written(token.inside))
        elif token.closing:
            parts.append(f"{token.text} {written(token.inside)} {token.closing}")
        else:
            parts.append(token.text)
    return " ".join(parts)


def flatten(tokens: Sequence[Token]) -> Iterator[Token]:
    """Yield every token, also those inside brackets."""
    for token in tokens:
        yield token
        yield from flatten(token.inside)


def split(tokens: Sequence[Token], separators: Collection[str]) -> list[list[Token]]:
    """Split at the separators that are outside all brackets."""
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if token.text in separators:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def is_word(letters: str, variables: frozenset[str]) -> bool:
    """Whether a run of letters reads as a word, like "eggs", and not as a product, like "abc", "mgh" or "nRT"."""
    if not letters.isascii():
        return True
    if len(letters) < 3 or set(letters) <= variables or _NOT_WORDS.fullmatch(letters):
        return False
    if not letters[1:].islower():
        return re.fullmatch(r"[A-Z]{2,}s|[a-z][A-Z][a-z]{3,}", letters) is not None  # DVDs, iPhones
    lower = letters.lower()
    in_order = list(lower) == sorted(lower)
    return bool(re.search("[eiou]", lower)) or (bool(re.search("[ay]", lower)) and not in_order)


def is_short_word(letters: str, variables: frozenset[str]) -> bool:
    """Whether two letters are a common word, and not two of the result's variables."""
    return letters.lower() in _SHORT_WORDS and not set(letters) <= variables


def _closes(text: str, opening: str) -> bool:
    if opening.startswith(r"\begin{"):
        return text.startswith(r"\end{")
    return text in _CLOSING[opening]


def _append_bracket(tokens: list[Token], bracket: Token) -> None:
    """Add a bracket to the tokens. One that only sets the font is replaced by its content."""
    font = tokens[-1] if tokens and bracket.text == "{" else None
    if font is None or font.text not in (r"\text", r"\style"):
        tokens.append(bracket)
        return
    tokens.pop()
    content = [replace(token, upright=token.upright or font.text == r"\text") for token in bracket.inside]
    if content and font.spaced:
        content[0] = replace(content[0], spaced=True)
    tokens.extend(content)


def _named(token: Token, following: str) -> list[Token]:
    """Turn a typed name, such as "pi" or "sinx", into its command, and "million" into a factor."""
    text = token.text
    if text in SCALES:
        return [Token("*"), Token(str(SCALES[text]))]
    if re.fullmatch(INFINITY, text):
        return [replace(token, text=r"\infty")]
    if text == "mod" or (re.fullmatch(GREEK, text) and text not in ("xi", "psi")):  # x times i, and a pressure
        return [replace(token, text="\\" + text)]
    if re.fullmatch(CALLED_FUNCTIONS, text) and following.lstrip("}").startswith("("):
        return [replace(token, text="\\" + text)]
    if text in ("sec", "asec") and not re.match(r"\}? ?(?:[(^\\\d]|[a-z]\b)", following):
        return [token]
    name = re.fullmatch(rf"([a-z]??)({FUNCTIONS}|pi|Pi|PI)([rixyz]?)", text)
    if name is None:
        return [token]
    parts = [part for part in (name[1], "\\" + name[2].lower(), name[3]) if part]
    return [replace(token, text=parts[0]), *map(Token, parts[1:])]
