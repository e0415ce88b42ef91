"""Separate a value from the units and words that follow it."""

import re
from collections.abc import Sequence
from itertools import pairwise

from fastragen.envs.math.tokens import Token, flatten, is_short_word, is_word, written

# Each line holds the spellings of one unit, in the singular.
_SPELLINGS = """
    mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre; nm nanometer
    in inch inche; ft foot feet; yd yard; mi mile; angstrom Å; pc parsec; kpc; Mpc; AU
    mg milligram; g gram; kg kilogram; lb pound; oz ounce; amu; mol mole
    ml mL milliliter millilitre; l L liter litre; gal gallon; pt pint; qt quart; cc
    ms millisecond; s sec second; min minute; h hr hour; day; wk week; month; yr year; Gyr; am AM; pm PM
    mph; kph kmph; rpm; Hz hertz; kHz; MHz; GHz; ° deg degree; rad radian; C Celsius; F Fahrenheit; K kelvin
    J joule; kJ; eV; keV; MeV; GeV; erg; cal calorie; kcal; W watt; kW; kWh; V volt; mV; kV; A ampere; mA
    N newton; Pa pascal; kPa; MPa; GPa; atm; psi; KB kB; MB; GB; dollar USD; cent; euro EUR
    ^2 square sq; ^3 cubic cu
"""
_UNITS = {name: names.split()[0] for names in re.split("[;\n]", _SPELLINGS) for name in names.split()}
_ALSO_PRODUCTS = set("mg ml mL ms mm mi nm pc pt qt cc cu sq eV mV kV mA kW Pa".split())  # noqa: SIM905
_SPEEDS = {"mph": {"mi", "h"}, "kph": {"km", "h"}}
_ORDINALS = ("st", "nd", "rd", "th")
_CHANGES_THE_VALUE = re.compile(
    r"squared|cubed|factorial|halves|thirds|(?:four|fif|six|seven|eigh|nin|ten)ths|lakhs?|crores?"
)
_IN_UNITS = {"/", "*", "-", "'", ".", "(", "[", "{", "°", r"\mu", r"\Omega"}


def split_units(tokens: Sequence[Token], variables: frozenset[str] | None) -> tuple[Sequence[Token], frozenset[str]]:
    """Return a value's tokens, and the units and words after it.

    `variables` are those of the expected result, which are never units. It is None for that result itself, where only
    what cannot be a variable is a unit: to drop the m of 3m would reward the answer 3.
    """
    if base := re.fullmatch(r"-? ?[0-9.]+ _ ([0-9]+)", written(tokens)):
        return tokens[:-2], frozenset([f"base {base[1]}"])
    for start in range(1, len(tokens)):
        if _begins_units(tokens, start, variables):
            units = _read_units(tokens[start:])
            if units is not None:
                return tokens[:start], units
    return tokens, frozenset()


def units_conflict(expected: frozenset[str], given: frozenset[str]) -> bool:
    """Whether two values name different units. A unit may be left out, but is not converted."""
    known = set(_UNITS.values())
    if expected & known and given & known:
        return expected & known != given & known
    return bool(expected and given) and not expected & given


def _begins_units(tokens: Sequence[Token], start: int, variables: frozenset[str] | None) -> bool:
    token = tokens[start]
    previous = tokens[start - 1]
    if not (previous.is_number or previous.closing or previous.is_letters or previous.text in (r"\pi", "%")):
        return False
    following = tokens[start + 1] if start + 1 < len(tokens) else Token("")
    if token.text == "°":  # in sin 30°, it is a factor
        return not any(re.match(r"\\(sin|cos|tan|cot|sec|csc)", earlier.text) for earlier in tokens[:start])
    if token.text in ("/", r"\mu") and following.upright:
        return following.is_letters
    if token.text == r"\Omega" or (token.text == r"\mu" and following.text in _UNITS):
        return variables is not None and not variables and token.spaced
    if token.text == "(":
        names = [word.text for word in token.inside if word.is_letters and len(word.text) > 1]
        return any(is_word(name, variables or frozenset()) or (token.spaced and unit_named(name)) for name in names)
    if not token.is_letters:
        return False
    unit = unit_named(token.text)
    if token.upright:
        return unit is not None or len(token.text) > 1
    if variables is not None and set(token.text) <= variables:
        return False
    if token.spaced and following.text == "-" and not following.spaced and start + 2 < len(tokens):  # t-shirts
        return is_word(tokens[start + 2].text, variables or frozenset())
    if token.text in _ORDINALS:
        return variables is not None and previous.text.isdigit() and not token.spaced
    if unit is not None and len(token.text) == 1:
        return variables is not None and (token.spaced or not variables) and not _has_sum(tokens[:start])
    if unit is not None:
        return variables is not None or token.text not in _ALSO_PRODUCTS
    known = variables or frozenset()
    begins_phrase = (is_short_word(token.text, known) or token.text == "a") and len(following.text) > 1
    is_phrase = begins_phrase and following.is_letters and is_word(following.text, known)
    return (token.spaced or not token.text.isascii()) and (is_phrase or is_word(token.text, known))


def _has_sum(tokens: Sequence[Token]) -> bool:
    """Whether tokens add or subtract. Then a letter at the end belongs to the last term, as in 7 - 3 s."""
    return any(token.text in ("+", "-") and before.text != "^" for before, token in pairwise(tokens))


def _read_units(tokens: Sequence[Token]) -> frozenset[str] | None:
    """Return the units and words in tokens, or None if they hold anything else, such as a second value."""
    text = " ".join(token.text for token in flatten(tokens))
    powers = re.findall(r"\^ (?:[{(] )?(?:- )?([0-9])\b", text)
    words = re.sub(r"\^ (?:[{(] )?(?:- )?[0-9]\b", "", text).split()
    if not all(word.isalpha() or word in _IN_UNITS for word in words):
        return None
    if words and _CHANGES_THE_VALUE.fullmatch(words[0]):
        return None
    words = " ".join(words).replace("\\mu ", "micro").replace("\\Omega", "ohm").split()
    names = {unit_named(word) or word.casefold().removesuffix("s") for word in words if word.isalpha() or word == "°"}
    names.discard("unit")  # it names none
    names = {part for name in names for part in _SPEEDS.get(name, [name])}
    return frozenset(names | {f"^{power}" for power in powers if power != "1"})


def unit_named(word: str) -> str | None:
    """Return the short name of the unit that a word spells, or None if it spells none."""
    if word in _UNITS:
        return _UNITS[word]
    if len(word) < 3:
        return None
    return _UNITS.get(word.lower()) or _UNITS.get(word.lower().removesuffix("s"))
