"""Write down the replies that an agent has asked for, in llguidance's notation, which is Lark's."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fastragen.rollout.formats.reasoning import Markers
from fastragen.rollout.formats.tool_syntax import Syntax

Schema = dict[str, Any]
Reasoning = Literal["open", "optional", "over", "none"]  # where the prompt leaves it

# With free white space, a weak model spends its whole reply on that.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs", "definitions"}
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
        replies = [] if form.must_call else [f"{self._written(markers.answer_header)} {self._answer(form)}"]
        reply = self._rule(*replies, *([self._calls(form)] if form.tools else []))
        after = f"{self._written(markers.part_opening)} {reply}"
        opened = f"{self._written('TEXT' + markers.closing, TEXT=self._text_without(markers.closing))} {after}"
        starts = {"none": reply, "over": after, "open": opened}
        start = starts.get(reasoning) or f"{self._written('¶' + markers.opening)} {opened} | {reply}"
        return "\n".join([f"start: {start}", *self._lines])

    def _answer(self, form: Form) -> str:
        if form.schema is not None:
            return f"GAP? {self._json(form.schema)}"
        return self._written("TEXT", TEXT=self._plain_text()) + "?"

    def _plain_text(self) -> _Pattern:
        """Return a pattern for text that opens neither the reasoning nor a call."""
        assert self._syntax is not None
        without_calls = self._text_without(self._syntax.spelling.opening).source
        return _Pattern(rf"({without_calls} & ~(/\s*/ {_quoted(self._markers.opening)} ANY))")

    def _calls(self, form: Form) -> str:
        assert self._syntax is not None
        spelling = self._syntax.spelling
        opening = spelling.opening if spelling.follows_text else ""
        before, after = spelling.call.removeprefix(opening).split("ARGUMENTS")
        calls = []
        for name, schema in form.tools:
            if not re.fullmatch(r"[\w.:/-]{1,128}", name):
                raise Unenforceable(f"no call can be written to a tool named {name!r:.100}")
            calls.append(f"{self._written(before, NAME=name)} {self._arguments(name, schema)} {self._written(after)}")
        call = self._rule(*calls)
        first = f"GAP? {self._written(opening)}"
        if spelling.follows_text and form.schema is None and not form.must_call:
            first = self._written("TEXT" + opening, TEXT=self._plain_text())
        if form.calls_once or spelling.between is None:
            return f"{first} {call}"
        return f"{first} {call} ({self._written(spelling.between + opening)} {call})*"

    def _arguments(self, tool: str, schema: Schema | None) -> str:
        assert self._syntax is not None
        spelling = self._syntax.spelling
        if spelling.argument is None:
            return self._json((schema or {}) | {"type": "object"})
        comma = self._written(spelling.comma)
        if schema is None:
            argument = self._argument(_Pattern(r"/[\w-]+/"), {}, {})
            return self._rule("", f"{argument} ({comma} {argument})*")
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if (
            schema.keys() - _NOTES - {"type", "properties", "required", "additionalProperties"}
            or not set(required) <= properties.keys()
            or re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema))
        ):
            raise Unenforceable(f"the model writes each argument by itself, so {tool} must list them in `properties`")
        first = later = ""  # the arguments from one on, if none has been written yet, and if one has
        for key, value in reversed(properties.items()):
            argument = self._argument(key, value, schema)
            is_optional = key not in required
            first = self._rule(f"{argument} {later}", *[first] * is_optional)
            later = self._rule(f"{comma} {argument} {later}", *[later] * is_optional)
        return first

    def _argument(self, key: str | _Pattern, schema: Schema, root: Schema) -> str:
        """Return a rule for an argument in a syntax that writes text bare, or in quotes of its own."""
        assert self._syntax is not None and self._syntax.spelling.argument is not None
        quote = self._syntax.spelling.quote
        before, after = self._syntax.spelling.argument.split("VALUE")
        banned = (*self._syntax.markers, *re.findall(r"</\w+>", after))
        definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
        texts: list[str | _Pattern] = []
        others = []
        for stated in _choices(schema, root):
            self._choices += 1
            if self._choices > _MOST_CHOICES:
                raise Unenforceable("its arguments have too many choices")
            if stated in ({}, {"type": "string"}):
                texts.append(self._text_without(*banned))
            elif stated.keys() <= {"type", "const"} and isinstance(stated.get("const"), str):
                texts.append(stated["const"])
            else:
                others.append(stated)
        is_free = any(isinstance(text, _Pattern) for text in texts)
        # Bare text cannot be told from the JSON that it looks like.
        has_json_text = any(own.get("type", "string") == "string" and "const" not in own for own in others)
        has_rival = is_free and any(own.get("type") not in ("null", "boolean") for own in others)
        if not quote and (has_json_text or has_rival):
            raise Unenforceable(
                f"the model writes text without quotes, so the argument {key} can be any text, or one of an `enum`, "
                "but no text with a format, a pattern or a length, and no mixture of text and other types"
            )
        values = [self._written(f"{quote}TEXT{quote}{after}", TEXT=text) for text in texts]
        values += [f"{self._json(other | definitions)} {self._written(after)}" for other in others]
        return self._rule(f"{self._written(before, KEY=key)} {self._rule(*values)}")

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE}, allow_nan=False)}")

    def _text_without(self, *texts: str) -> _Pattern:
        return _Pattern(f"(ANY & ~(ANY ({' | '.join(map(_quoted, texts))}) ANY))")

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
    stated = {} if schema is True else {name: value for name, value in schema.items() if name not in _NOTES}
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


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
