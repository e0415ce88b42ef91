"""Tell words from mathematics."""

import re

from fastragen.envs.math.spelling import GREEK, respell

FUNCTIONS = "(?:arc|a)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|cbrt|exp|log|ln"
CALLED_FUNCTIONS = "abs|floor|ceil|min|max|gcd|lcm|binom"  # functions only before a bracket, and otherwise words
INFINITY = "[iI]nf(?:inity)?|oo"

_SHORT_WORDS = {"is", "it", "in", "of", "on", "to", "so", "we", "he", "be", "no", "at", "as", "by", "an", "if", "up"}
_NOT_WORDS = re.compile(rf"[a-z]?(?:{FUNCTIONS})[xyz]?|{CALLED_FUNCTIONS}|{INFINITY}|{GREEK}|pi[rixyz]|and")


def as_text(result: str) -> str | None:
    """Return a result that is only words, or a choice such as (C), in a form to compare. Otherwise None."""
    text = " ".join(re.sub(r"\\(?:text|style)\b|[{}]", "", respell(result)).split())
    text = re.sub(r"(?i)^(?:(?:it|(?:.*, |\w+ )?the .*) is |it's )?(?:option |choice )?", "", text).removesuffix(".")
    text = re.sub(r",? (?:because|since) .*", "", text)
    if choice := re.fullmatch(r"\(?([A-Za-z])\)?", text):
        return choice[1].casefold()
    return text.casefold() if re.fullmatch(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*", text) else None


def split_choice(result: str) -> tuple[str, str] | None:
    """Return the letter and the value of a choice that gives both, as in "(B) 12" or "B. 12"."""
    both = re.fullmatch(r"(?:\\text ?\{ ?)?\(?([A-E])[).:](?: ?\} ?| )(?![+*/^]|- )(.+)", respell(result))
    if both is None or re.search(r"\b[A-E]\)|^(?:or|and)\b", both[2]):
        return None
    return both[1], both[2]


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
