"""`${NAME}` in a config, which stands for an environment variable."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fastragen.errors import UserError
from fastragen.redaction import is_secret

Place = tuple[Any, ...]  # the keys and list positions that lead to a value

# Sections that take the user's own options, any of which may be a secret or a text for the model.
_FREE_FORM = (("env",), ("rollout", "vllm"), ("rollout", "template"), ("vision", "processor"))
_REFERENCE = re.compile(r"(?P<escape>\$)?\$\{(?P<name>[A-Za-z_]\w*)\}")
_NOT_A_SENTENCE = re.compile(r"(Bearer |Basic )?\S+|\$\{\w+\}/.*")
_NUMBER_OR_BOOL = re.compile(r"[-+]?[\d.]{1,12}(e[-+]?\d+)?|true|false", re.I)


class Reference(NamedTuple):
    """A value that holds `${NAME}`."""

    place: Place
    written: str
    public: dict[str, str]  # what its variables held, unless that could be a secret
    value: Any = None  # what the config made of it


def read_environment(values: dict[str, Any]) -> tuple[dict[str, Any], list[Reference]]:
    """Return the values with each `${NAME}` filled in from the environment, and a record of where those were."""
    references = []
    for place, text in leaves(values):
        if not (found := _references_in(place, text)):
            continue
        names = [own["name"] for own in found if not own["escape"]]
        for name in names:
            if not os.environ.get(name):
                state = "empty" if name in os.environ else "not set"
                raise UserError(
                    f"{key_of(place)} reads the environment variable {name}, which is {state}. Set it, or if the "
                    f"text itself is meant, write $${{{name}}}."
                )
        read = {name: os.environ[name] for name in names}
        is_public = all(_is_public(place, name, value) for name, value in read.items())
        references.append(Reference(place, text, read if is_public else {}))
        values = with_value(values, place, _typed(place, text, _filled(text, found, read)))
    return values, references


def fill_in_saved(values: dict[str, Any], saved: Mapping[str, str]) -> dict[str, Any]:
    """Return a saved config's values with the variables that were saved beside them. The rest stay as written."""
    for place, text in leaves(values):
        found = [own for own in _references_in(place, text) if not own["escape"]]
        if found and all(own["name"] in saved for own in found):
            values = with_value(values, place, _typed(place, text, _filled(text, _references_in(place, text), saved)))
    return values


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield everything within nested dicts and lists, with its place."""
    if type(value) in (dict, list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*place, key))
    else:
        yield place, value


def with_value(values: Any, place: Place, value: Any) -> Any:
    """Return a copy with another value at this place. A YAML alias may share the original's parts."""
    if not place:
        return value
    copy = values.copy()
    copy[place[0]] = with_value(values[place[0]], place[1:], value)
    return copy


def key_of(place: Place) -> str:
    return ".".join(map(str, place))


def _references_in(place: Place, text: Any) -> list[re.Match[str]]:
    """Find those that are meant for fastragen, and not for a shell, a template or the model."""
    if not isinstance(text, str):
        return []
    found = list(_REFERENCE.finditer(text))
    if not found or not _is_free_form(place) or is_secret(str(place[-1]), text):
        return found
    if not (_REFERENCE if place[-1] == "command" else _NOT_A_SENTENCE).fullmatch(text):
        return []
    is_for_an_agent = "command" in place  # which gets an endpoint and a key of its own
    of_the_endpoint = ("OPENAI_", "ANTHROPIC_") if is_for_an_agent else ()
    return [own for own in found if own["name"].isupper() and not any(part in own["name"] for part in of_the_endpoint)]


def _filled(text: str, found: list[re.Match[str]], variables: Mapping[str, str]) -> str:
    for own in reversed(found):
        text = text[: own.start()] + (own[0][1:] if own["escape"] else variables[own["name"]]) + text[own.end() :]
    return text


def _typed(place: Place, written: str, filled: str) -> str | bool:
    """Read true and false in the user's own options, which no schema converts. As text, "false" would count as true."""
    if _is_free_form(place) and "command" not in place and _REFERENCE.fullmatch(written):
        return {"true": True, "false": False}.get(filled.lower(), filled)
    return filled


def _is_free_form(place: Place) -> bool:
    return place != ("env", "name") and any(place[: len(section)] == section for section in _FREE_FORM)


def _is_public(place: Place, name: str, value: str) -> bool:
    if not _is_free_form(place):
        return True
    return bool(_NUMBER_OR_BOOL.fullmatch(value)) and not any(is_secret(str(own), "") for own in (name, place[-1]))
