"""Arguments in the syntaxes that write them without JSON, in which a value's type has to be worked out."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from functools import reduce
from typing import Any

from fastragen.data.cells import unpacked

_WORDS = {"true": True, "false": False, "null": None, "none": None}  # many templates write them as Python does
_TYPES_BY_NAME = {  # JSON Schema's names, and those that data sets of calls use in their place
    name: kind
    for kind, names in {
        str: "string str",
        float: "number integer float double int long",
        bool: "boolean bool",
        dict: "object dict",
        list: "array list tuple",
        type(None): "null none",
    }.items()
    for name in names.split()
}
_ANY = frozenset(_TYPES_BY_NAME.values())

_QUOTE = re.escape('<|"|>')
# Gemma escapes nothing, so a quote belongs to the text unless it stands where one could close a value or open one.
GEMMA_TEXT = rf"{_QUOTE}(?P<text>(?:(?!{_QUOTE}).|(?<![:,\[{{]){_QUOTE}(?!\s*+[,:\]}}]))*+)(?:{_QUOTE}|\Z)"
_GEMMA_KEY = re.compile(rf'((?:(?!{_QUOTE})[^:{{}}])*+(?::(?:(?!{_QUOTE})[^:,{{}}\["])*+(?=:))*+):', re.S)
_GEMMA_SCALAR = re.compile(rf'{GEMMA_TEXT}|(?P<json>"(?:[^"\\]|\\.)*+")|[\w.+\-]+', re.S)
_SPACE = re.compile(r"\s*")


def typed_value(text: str, key: str, parameters: Any) -> Any:
    """Return the value of an argument that was written without quotes, given the JSON schema of all the tool's."""
    allowed = _Allowed(parameters, text).for_argument(key)
    if allowed == {str}:
        return text
    value = _literal(text)
    if isinstance(value, str) and str not in allowed:
        value = _python_container(text)
    if isinstance(value, str):
        return text
    kind = _type_of(value)
    if str not in allowed:
        # transformers' schemas call a `Path` or an `Enum` an object, and "2024" may be one of those.
        return value if kind is not float or float in allowed else text
    # Where both fit, text such as 00420 or 1.10 stays text, since no number is written that way.
    is_as_written = kind in (dict, list) or text in (json.dumps(value), str(value))
    return value if kind in allowed and is_as_written else text


def gemma_arguments(body: str) -> Any:
    """Read Gemma's notation, which is JSON with bare keys and with quotes of its own."""
    value, end = _gemma_value(body, 0)
    if end < len(body):
        raise ValueError(f"{body[end:]!r:.40} follows its arguments")
    return value


class _Allowed:
    """Finds the types that a schema allows. What it leaves open, or says in an unknown way, allows them all."""

    def __init__(self, root: Any, text: str) -> None:
        self._root = root
        self._text = text
        self._is_listed = False  # whether an `enum` or a `const` has the text itself
        self._of_references: dict[tuple[str, str | None], frozenset[type]] = {}

    def for_argument(self, key: str) -> frozenset[type]:
        allowed = self._types(self._root, key)
        return frozenset([str]) if self._is_listed else allowed

    def _types(self, schema: Any, key: str | None = None) -> frozenset[type]:
        """Return the types of the schema's values, or with a `key`, those of that member of its objects."""
        if not isinstance(schema, dict):
            return _ANY
        if key is None:
            allowed = self._stated(schema)
        else:
            members = properties if isinstance(properties := schema.get("properties"), dict) else {}
            allowed = self._types(members.get(key, schema.get("additionalProperties")))
        if isinstance(reference := schema.get("$ref"), str):
            allowed &= self._referred_to(reference, key)
        for part in _as_list(schema.get("allOf")):
            allowed &= self._types(part, key)
        if choices := _as_list(schema.get("anyOf")) + _as_list(schema.get("oneOf")):
            allowed &= frozenset().union(*(self._types(choice, key) for choice in choices))
        is_optional = key is None and (schema.get("nullable") or schema.get("default", "") is None)
        return allowed | {type(None)} if is_optional else allowed

    def _stated(self, schema: dict[str, Any]) -> frozenset[type]:
        listed = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
        self._is_listed |= self._text in listed
        # The first word, since data sets also have `List[int]` and `str, optional`.
        names = [re.split(r"\W", str(name).lower())[0] for name in _as_list(schema.get("type"))]
        if names and all(name in _TYPES_BY_NAME for name in names):
            return frozenset(_TYPES_BY_NAME[name] for name in names)
        return frozenset(map(_type_of, listed)) or _ANY

    def _referred_to(self, reference: str, key: str | None) -> frozenset[type]:
        if (reference, key) not in self._of_references:
            self._of_references[reference, key] = _ANY  # in case it refers to itself
            path = [name.replace("~1", "/").replace("~0", "~") for name in reference.split("/")[1:]]
            target = reduce(lambda part, name: part.get(name) if isinstance(part, dict) else None, path, self._root)
            self._of_references[reference, key] = self._types(target, key)
        return self._of_references[reference, key]


def _literal(text: str) -> Any:
    """Return the number, truth value, null, list or object that a text spells, or else the text."""
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return float(text) if math.isfinite(float(text)) else text
    with suppress(ValueError, TypeError, RecursionError):  # Python's notation has more than JSON, such as sets
        return json.loads(json.dumps(unpacked(text), allow_nan=False))
    return text


def _python_container(text: str) -> Any:
    """Return the list or object that a text spells in Python's notation, however it is spaced, or else the text."""
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            value = ast.literal_eval(text.strip())
        if isinstance(value, list | dict):
            return json.loads(json.dumps(value, allow_nan=False))
    return text


def _type_of(value: Any) -> type:
    """Return a value's type, with `float` for integers too, as JSON has one type for all numbers."""
    return float if type(value) is int else type(value)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _gemma_value(body: str, at: int) -> tuple[Any, int]:
    """Return the value that starts here, and where the white space behind it ends."""
    if body.startswith(("{", "["), at):
        return _gemma_container(body, at)
    if found := _GEMMA_SCALAR.match(body, at):
        is_bare = found["text"] is None and found["json"] is None
        value = _literal(found[0]) if is_bare else json.loads(found["json"]) if found["json"] else found["text"]
        if not (is_bare and isinstance(value, str)):
            return value, _past_space(body, found.end())
    raise ValueError(f"a value was expected at {body[at : at + 30]!r}")


def _gemma_container(body: str, at: int) -> tuple[Any, int]:
    is_object = body[at] == "{"
    closing = "}" if is_object else "]"
    keys: list[str] = []
    values: list[Any] = []
    at = _past_space(body, at + 1)
    while not body.startswith(closing, at):
        if values:
            at = _past_mark(",", body, at)
        if is_object:
            key, at = _gemma_key(body, at)
            keys.append(key)
        value, at = _gemma_value(body, at)
        values.append(value)
    return dict(zip(keys, values, strict=True)) if is_object else values, _past_space(body, at + 1)


def _gemma_key(body: str, at: int) -> tuple[str, int]:
    """Return the key that starts here, and where its value starts. A bare key runs to the last colon before that."""
    if body.startswith(('<|"|>', '"'), at):
        key, at = _gemma_value(body, at)
        return key, _past_mark(":", body, at)
    if not (found := _GEMMA_KEY.match(body, at)):
        raise ValueError(f"a key was expected at {body[at : at + 30]!r}")
    return found[1].rstrip(), _past_space(body, found.end())


def _past_mark(mark: str, body: str, at: int) -> int:
    if not body.startswith(mark, at):
        raise ValueError(f"{mark!r} was expected at {body[at : at + 30]!r}")
    return _past_space(body, at + 1)


def _past_space(body: str, at: int) -> int:
    return _SPACE.match(body, at).end()  # type: ignore[union-attr]  # it matches everywhere
