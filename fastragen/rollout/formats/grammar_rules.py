"""Write down the replies that an agent has asked for, in llguidance's notation, which is Lark's."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from fastragen.rollout.formats.reasoning import Markers
from fastragen.rollout.formats.tool_syntax import Spelling, Syntax

Schema = dict[str, Any]
Reasoning = Literal["open", "optional", "over", "none"]  # where the prompt leaves it

# With free white space, a weak model spends its whole reply on that.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_KEYWORDS = re.compile(  # those that limit a value. The others are notes.
    r"type|enum|const|format|pattern|(any|one|all)Of|not|if|\$ref|multipleOf|(m|exclusiveM)(in|ax)\w+|required"
    r"|items|contains|properties|propertyNames|dependen\w+|\w+(Items|Properties)"
)
_PYTHONS_WORDS = {"null": ["None"], "boolean": ["True", "False"]}  # which some templates write
_MOST_OWN_NESTING = 4  # deeper values are JSON, which a syntax with a notation of its own reads too
_OTHER_REFERENCE = r'"\$ref": "(?!#/(\$defs|definitions)/)'
_MOST_NESTED_CHOICES = 8
_MOST_CHOICES = 50_000
_LARGEST_GRAMMAR = 2**23  # characters. Each argument that is JSON repeats the tool's definitions.


class Unenforceable(ValueError):
    """No grammar can hold a reply to this form."""


@dataclass(frozen=True)
class Form:
    """What a reply must look like, after any reasoning."""

    schema: Schema | None = None  # of a reply that calls no tool. Without one, that is any text.
    tools: Sequence[tuple[str, Schema | None]] = ()  # each name, and its arguments' schema unless they are free
    must_call: bool = False
    calls_once: bool = False


@dataclass(frozen=True)
class _Pattern:
    """A regular expression. The lexer is greedy, so the text behind it has to be a part of the same terminal."""

    source: str


class Rules:
    def __init__(self, controls: Mapping[str, int], markers: Markers, syntax: Syntax | None) -> None:
        """`controls` are the tokens that only ever stand for themselves, with their ids."""
        self._controls = controls
        self._markers = markers
        self._syntax = syntax
        self._lines = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]
        self._size = 0
        self._choices = 0

    def grammar(self, form: Form, reasoning: Reasoning) -> str:
        markers = self._markers
        call = self._call(form) if form.tools else None
        answer = None if form.schema is None or form.must_call else f"GAP? {self._json(form.schema)}"

        def reply(*banned_starts: str) -> str:
            text = self._plain_text(markers.opening, *banned_starts) if not (answer or form.must_call) else None
            said = answer or (text and self._written("TEXT", TEXT=text) + "?")
            replies = [f"{self._written(markers.answer_header)} {said}"] if said else []
            return self._rule(*replies, *([self._calls(call, text, form.calls_once)] if call else []))

        # A backtick cannot follow the closing marker, as one between backticks is read as a mere mention.
        start = reply() if reasoning == "none" else f"{self._written(markers.part_opening)} {reply('`')}"
        if reasoning in ("open", "optional"):
            start = f"{self._written('TEXT' + markers.closing, TEXT=self._text_without(markers.closing))} {start}"
        if reasoning == "optional":
            start = f"{self._written('¶' + markers.opening)} {start} | {reply()}"
        return "\n".join([f"start: {start}", *self._lines])

    @property
    def _spelling(self) -> Spelling:
        assert self._syntax is not None
        return self._syntax.spelling

    def _plain_text(self, opening: str, *banned_starts: str) -> _Pattern:
        """Return a pattern for text that opens neither a call nor the reasoning."""
        spelling = self._spelling
        call = _quoted(spelling.opening) if spelling.follows_text else f"/{spelling.opening}/"
        starts = " | ".join([rf"/\s*/ {_quoted(opening)}", *map(_quoted, banned_starts)])
        return _Pattern(f"(ANY & ~(ANY {call} ANY) & ~(({starts}) ANY))")

    def _calls(self, call: str, text_before: _Pattern | None, is_single: bool) -> str:
        spelling = self._spelling
        opening = spelling.opening if spelling.follows_text else ""
        first = f"GAP? {self._written(opening)}"
        if spelling.follows_text and text_before:
            first = self._written("TEXT" + opening, TEXT=text_before)
        if is_single or spelling.between is None:
            return f"{first} {call}"
        return f"{first} {call} ({self._written(spelling.between + opening)} {call})*"

    def _call(self, form: Form) -> str:
        """Return a rule for a call to any of the tools, after its opening."""
        spelling = self._spelling
        before, after = spelling.call.removeprefix(spelling.opening * spelling.follows_text).split("ARGUMENTS")
        # If a call starts as the reply's own JSON does, the greedy lexer must find the same pieces in both.
        is_like_json = form.schema is not None and before.startswith("{")
        pieces = re.findall(r'"\w+"|[:,] |.', before) if is_like_json else [before]
        calls = []
        for name, schema in form.tools:
            if not re.fullmatch(r"[\w.:/-]{1,128}", name):
                raise Unenforceable(f"no call can be written to a tool named {name!r:.100}")
            if spelling.argument is None:
                arguments = self._json((schema or {}) | {"type": "object"})
            elif not _lists_its_properties(schema or {}) or re.search(_OTHER_REFERENCE, json.dumps(schema)):
                raise Unenforceable(f"the model writes each argument by itself, so {name} must have plain `properties`")
            else:
                arguments = self._members(schema or {}, schema or {}, 0)
            head = " ".join(self._written(piece, NAME=name) for piece in pieces)
            calls.append(f"{head} {arguments} {self._written(after)}")
        return self._rule(*calls)

    def _members(self, schema: Schema, root: Schema, depth: int) -> str:
        """Return a rule for an object's members, in a syntax that writes each by itself."""
        spelling = self._spelling
        assert spelling.argument is not None
        before, after = spelling.argument.split("VALUE")
        comma = self._written(spelling.comma)

        def member(key: str | _Pattern, value: Any) -> str:
            return self._rule(f"{self._written(before, KEY=key)} {self._value(key, value, root, depth, after)}")

        properties = schema.get("properties", {})
        if not properties and (others := schema.get("additionalProperties", True)) is not False:
            any_member = member(_Pattern(r"/[\w-]+/"), others)
            return self._rule("", f"{any_member} ({comma} {any_member})*")
        first = later = ""  # the members from one on, if none has been written yet, and if one has
        for key in reversed(sorted(properties, key=str.lower) if spelling.sorts_keys else properties.keys()):
            own, is_optional = member(key, properties[key]), key not in schema.get("required", ())
            first = self._rule(f"{own} {later}", *[first] * is_optional)
            later = self._rule(f"{comma} {own} {later}", *[later] * is_optional)
        return first

    def _value(self, key: str | _Pattern, schema: Any, root: Schema, depth: int, after: str = "") -> str:
        """Return a rule for a value and the text `after` it, where text is bare or has quotes of the syntax's own."""
        assert self._syntax is not None
        quote = self._spelling.quote
        choices = list(islice(_choices(schema, root), _MOST_CHOICES + 1))
        self._choices += len(choices)
        if self._choices > _MOST_CHOICES:
            raise Unenforceable("its arguments have too many choices")
        is_free = {} in choices or {"type": "string"} in choices
        texts = [own["const"] for own in choices if _is_one_text(own)]
        others = [own for own in choices if not _is_one_text(own) and own != {"type": "string"} and (own or quote)]
        # Bare text cannot be told from the JSON that it looks like.
        has_rival = is_free and any(own.get("type") not in _PYTHONS_WORDS for own in others)
        if not quote and (has_rival or any(_may_be_text(own, root) for own in others)):
            raise Unenforceable(
                f"the model writes text without quotes, so the argument {key} can be any text, or one of an `enum`, "
                "but no text with a format, a pattern or a length, and no mixture of text and other types"
            )
        patterns = [self._text_without(*self._syntax.markers, *re.findall(r"</\w+>", after))] * is_free
        patterns += [_any_of(texts)] if texts else []
        values = [self._written(f"{quote}TEXT{quote}{after}", TEXT=pattern) for pattern in patterns]
        definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
        for own in others:
            value = self._container(key, own, root, depth + 1) if quote and depth < _MOST_OWN_NESTING else None
            values.append(f"{value or self._json(own | definitions)} {self._written(after)}")
            if own.keys() == {"type"} and (words := _PYTHONS_WORDS.get(own["type"])):
                values.append(self._written(f"TEXT{after}", TEXT=_any_of(words)))
        return self._rule(*values)

    def _container(self, key: str | _Pattern, schema: Schema, root: Schema, depth: int) -> str | None:
        """Return a rule for a list or an object in the syntax's own notation, unless the schema says too much."""
        if schema.get("type") == "object" and _lists_its_properties(schema):
            return f'"{{" {self._members(schema, root, depth)} "}}"'
        if schema.get("type") != "array" or not schema.keys() <= {"type", "items", "minItems", "maxItems"}:
            return None
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return None
        item = self._value(key, schema.get("items", True), root, depth)
        items = f'{item} ("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f'"[" {self._rule(items, *[""] * (not least))} "]"'

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE}, allow_nan=False)}")

    def _text_without(self, *texts: str) -> _Pattern:
        return _Pattern(f"(ANY & ~(ANY {_any_of(texts).source} ANY))")

    def _written(self, text: str, **values: str | _Pattern) -> str:
        """Return the symbols for a text of the model's own syntax, in which each name of `values` stands for that."""
        values["¶"] = _Pattern(r"/\n?/")
        controls = sorted((own for own in self._controls if own in text), key=len, reverse=True)
        symbols: list[str] = []
        terminal: list[str] = []
        for part in [*filter(None, re.split(f"({'|'.join(map(re.escape, [*values, *controls]))})", text)), ""]:
            if part and part not in controls:
                value = values.get(part, part)
                terminal.append(value.source if isinstance(value, _Pattern) else _quoted(value))
                continue
            if terminal:
                symbols.append(self._define("T", " ".join(terminal)))
                terminal = []
            symbols += [f"<[{self._controls[part]}]>"] if part else []
        return " ".join(symbols)

    def _rule(self, *alternatives: str) -> str:
        return self._define("r", " | ".join(own.strip() or '""' for own in alternatives))

    def _define(self, letter: str, definition: str) -> str:
        """Return the name of a new terminal if the `letter` is a capital, or else of a new rule."""
        self._size += len(definition)
        if self._size > _LARGEST_GRAMMAR:
            raise Unenforceable("it is too large")
        name = f"{letter}{len(self._lines)}"
        self._lines.append(f"{name}: {definition}")
        return name


def _choices(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """Split a schema into simpler ones, of which a value has to fit any."""
    if depth > _MOST_NESTED_CHOICES or not (isinstance(schema, dict) or schema is True):
        raise Unenforceable(f"an argument's schema is {schema!r:.60}, or refers to itself")
    stated = {} if schema is True else _stated(schema)
    if stated.keys() == {"$ref"}:
        _, folder, name = stated["$ref"].split("/", 2)
        parts = [root[folder][name]]
    elif stated.keys() == {"anyOf"}:
        parts = stated["anyOf"]
    elif stated.keys() - {"type"} == {"enum"}:
        parts = [{"const": value} for value in stated["enum"]]
    elif isinstance(stated.get("type"), list):
        parts = [stated | {"type": own} for own in stated["type"]]
    else:
        yield stated
        return
    for part in parts:
        yield from _choices(part, root, depth + 1)


def _stated(schema: Schema) -> Schema:
    return {name: value for name, value in schema.items() if _KEYWORDS.fullmatch(name)}


def _lists_its_properties(schema: Schema) -> bool:
    is_plain = _stated(schema).keys() <= {"type", "properties", "required", "additionalProperties"}
    return is_plain and set(schema.get("required", ())) <= schema.get("properties", {}).keys()


def _is_one_text(schema: Schema) -> bool:
    return schema.keys() <= {"type", "const"} and isinstance(schema.get("const"), str)


def _may_be_text(schema: Schema, root: Schema) -> bool:
    if schema.keys() == {"oneOf"}:  # as pydantic writes a union that has a discriminator
        return any(own.get("type") != "object" for own in _choices({"anyOf": schema["oneOf"]}, root))
    return isinstance(schema["const"], str) if "const" in schema else schema.get("type", "string") == "string"


def _any_of(texts: Sequence[str]) -> _Pattern:
    return _Pattern(f"({' | '.join(map(_quoted, texts))})")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
