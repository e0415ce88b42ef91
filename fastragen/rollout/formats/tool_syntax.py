"""The ways in which models write a tool call, and how each is read.

A reply may be long and hostile, so no pattern here goes over the same text more than a few times.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastragen.episode import ToolCall
from fastragen.rollout.formats.tool_values import GEMMA_TEXT, gemma_arguments, typed_value

Schemas = Sequence[dict[str, Any]]

_NAME = r"(?P<name>[\w.:/-][\w.:/ -]{0,127}+)"
_LLAMA_START = r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"\n]*"\s*,\s*"(?:parameters|arguments)"'
# What must follow a string keeps a stray quote from pairing up with one in the next call.
_JSON_TEXT = r'"(?:[^"\\\n]|\\.)*+"(?=\s*+[,:\]}])|\\["\\]'
_MOST_DEPTH = 64  # of an argument. Saving and logging an episode recurse through it.


@dataclass(frozen=True)
class Spelling:
    """How a grammar has a model write a call: as the templates do. ¶ is a line break that only some of them write."""

    call: str  # with NAME and ARGUMENTS
    between: str | None  # two calls, if there can be several
    opening: str  # what starts a call, and so cannot be plain text. It is a pattern unless the call `follows_text`.
    argument: str | None = None  # with KEY and VALUE, unless the arguments are one JSON object
    comma: str = ""  # between two of those
    quote: str = ""  # around a VALUE that is text
    sorts_keys: bool = False
    follows_text: bool = True  # whether a reply can say something before its calls


@dataclass(frozen=True)
class Syntax:
    region: str  # a pattern for a call, or an attempt at one
    parts: str  # a pattern for a whole region, with its `body`, and its `name` unless the body holds that
    example: str  # shown to a model whose call cannot be read
    markers: tuple[str, ...]  # those of its texts that may be tokens of their own
    spelling: Spelling
    read_body: Callable[[str, Any], Any] = lambda body, _: json.loads(body)  # also given the arguments' schema

    def regions(self, text: str) -> list[re.Match[str]]:
        return list(re.finditer(self.region, text, re.S))

    def read(self, region: str, tools: Schemas) -> ToolCall:
        """Read one call. One that cannot be read has already failed, and its result tells the model why."""
        try:
            return ToolCall(*self._name_and_arguments(region, tools))
        except (ValueError, RecursionError) as error:
            message = f"Error: the tool call cannot be read ({error!s:.200}). Write it as {self.example}"
            return ToolCall("", {}, message, failure="malformed")

    def _name_and_arguments(self, region: str, tools: Schemas) -> tuple[str, dict[str, Any]]:
        parts = re.fullmatch(self.parts, region, re.S)
        if parts is None:
            raise ValueError("it is incomplete")
        name = parts.groupdict().get("name", "").strip()
        schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
        arguments = self.read_body(parts["body"], schema) if parts["body"].strip() else {}
        if not name:
            if not isinstance(arguments, dict) or not isinstance(name := arguments.get("name"), str):
                raise ValueError("it has no name")
            arguments = arguments.get("arguments", arguments.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not an object")
        if _depth(arguments) > _MOST_DEPTH:
            raise ValueError("its arguments are nested too deeply")
        json.dumps(arguments, allow_nan=False)  # NaN is not JSON, though Python reads it
        return name, arguments


def _depth(value: Any) -> int:
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(items, list) else 0


def _up_to(ending: str, text: str = _JSON_TEXT) -> str:
    """Return a pattern for all that comes before an ending, where one inside quoted text does not count."""
    return rf"(?:{text}|(?!{ending}).)*+"


def _on_to_the_last(ending: str, next_opening: str) -> str:
    """Return a pattern that goes on to the last ending before the next opening, if there is one.

    Tags escape nothing in a value, so the earlier endings are a part of it.
    """
    return rf"(?:(?:(?!{next_opening}|{ending}).)*+{ending})*+"


def _call_of_tags(opening: str, ending: str) -> str:
    """Return a pattern for a call in tags. The `opening` and `ending` are those of a call that has arguments."""
    first = rf"(?:(?!{ending}|</tool_call>).)*+(?:{ending}|</tool_call>)"
    return rf"{opening}{first}{_on_to_the_last(ending, opening)}|<tool_call>.*?(?:</tool_call>|\Z)"


def _pairs(key_tag: str, rest_of_key: str, closing: str, margin: str = "") -> Callable[[str, Any], dict[str, Any]]:
    """Return a reader of tagged keys and values. The template puts the `margin` on both sides of a value."""
    pair = re.compile(
        rf"\s*+{key_tag}{rest_of_key}(?P<value>.*?{closing}{_on_to_the_last(closing, key_tag)})\s*+", re.S
    )

    def read(body: str, schema: Any) -> dict[str, Any]:
        arguments = {}
        position = 0
        while position < len(body):
            if not (found := pair.match(body, position)):
                raise ValueError(f"an argument was expected at {body[position : position + 30]!r}")
            text = found["value"].removesuffix(closing).removeprefix(margin).removesuffix(margin)
            arguments[found["key"]] = typed_value(text, found["key"], schema)
            position = found.end()
        return arguments

    return read


_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

SYNTAXES = {
    "hermes": Syntax(
        rf"<tool_call>{_up_to('</tool_call>')}(?:</tool_call>)?",
        r"<tool_call>(?P<body>.*)</tool_call>",
        '<tool_call>{"name": NAME, "arguments": {KEY: VALUE}}</tool_call>',
        _TAGS,
        Spelling('<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>', "\n", "<tool_call>"),
    ),
    "qwen_xml": Syntax(
        _call_of_tags(r"<tool_call>\s*+<function", r"</parameter>\s*+</function>\s*+</tool_call>"),
        rf"<tool_call>\s*+<function={_NAME}>(?P<body>.*)</function>\s*+</tool_call>",
        "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
        _TAGS,
        Spelling(
            "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
            "\n",
            "<tool_call>",
            "<parameter=KEY>\nVALUE\n</parameter>\n",
        ),
        _pairs("<parameter=", r"(?P<key>[^>]++)>", "</parameter>", margin="\n"),
    ),
    "glm": Syntax(
        _call_of_tags(r"<tool_call>[^<]*+<arg_key>", r"</arg_value>\s*+</tool_call>"),
        rf"<tool_call>\s*+{_NAME}(?P<body>.*)</tool_call>",
        "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
        (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        Spelling(
            "<tool_call>NAME¶ARGUMENTS</tool_call>",
            "¶",
            "<tool_call>",
            "<arg_key>KEY</arg_key>¶<arg_value>VALUE</arg_value>¶",
        ),
        _pairs("<arg_key>", r"(?P<key>[^<]++)</arg_key>\s*+<arg_value>", "</arg_value>"),
    ),
    "gemma": Syntax(
        r"<\|tool_call>" + _up_to(r"<tool_call\|>", GEMMA_TEXT) + r"(?:<tool_call\|>)?",
        rf"<\|tool_call>\s*+call:{_NAME}\s*+(?P<body>\{{.*)<tool_call\|>",
        '<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:NUMBER}<tool_call|>',
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
        Spelling("<|tool_call>call:NAME{ARGUMENTS}<tool_call|>", "", "<|tool_call>", "KEY:VALUE", ",", '<|"|>', True),
        lambda body, _: gemma_arguments(body),
    ),
    "harmony": Syntax(  # the recipient stands before the channel or after it
        r"(?:<\|channel\|>\w++ |(?<![^ ]))to=[^<]{0,200}+(?:<\|(?:channel|constrain)\|>[^<]{0,200}+){0,3}<\|message\|>"
        + _up_to(r"<\|end\|>|<\|call\|>"),
        r"(?:<\|channel\|>\w+ )?to=(?:functions\.)?(?P<name>[\w.:/-]{1,128}+).*?<\|message\|>(?P<body>.*)",
        "a commentary message to=functions.NAME that holds a JSON object",
        ("<|channel|>", "<|constrain|>", "<|message|>"),
        Spelling(
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
            None,
            r"<\|message\|>",
            follows_text=False,
        ),
    ),
    "mistral": Syntax(
        r"\[TOOL_CALLS\]" + _up_to(r"\[TOOL_CALLS\]"),
        rf"\[TOOL_CALLS\]\s*+{_NAME}(?:\[CALL_ID\]\w*+)?\[ARGS\](?P<body>.*)",
        "[TOOL_CALLS]NAME[ARGS]{KEY: VALUE}",
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        Spelling("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "", "[TOOL_CALLS]"),
    ),
    # Last, since it has no marker, and so would also find the calls of a template that only wraps JSON in one.
    "llama": Syntax(  # within JSON no object directly follows another, so one that does is the next call
        rf"(?:<\|python_tag\|>|{_LLAMA_START}).*?(?:\}}[\s;]*+(?=(?:<\|python_tag\|>\s*+)?{_LLAMA_START})|\Z)",
        r"(?:<\|python_tag\|>)?(?P<body>.*\})[\s;]*+",
        '{"name": NAME, "parameters": {KEY: VALUE}}',
        ("<|python_tag|>",),
        Spelling('{"name": "NAME", "parameters": ARGUMENTS}', None, _LLAMA_START, follows_text=False),
    ),
}
