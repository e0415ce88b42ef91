"""A call is read as it was written. test_real_tool_templates.py has the same with the models' own templates."""

import json
from enum import Enum
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from transformers.utils import get_json_schema

from fastragen.envs.task.tools import tool_of
from fastragen.episode import ToolCall
from fastragen.rollout.formats.tool_syntax import SYNTAXES
from tests.support.chat import add
from tests.support.hard_calls import NAMES, exactly, hard_calls

as_json = partial(json.dumps, ensure_ascii=False)


def in_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(in_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else "None" if value is None else as_json(value)


def in_qwen_xml(name, arguments):
    texts = {key: as_json(value) if isinstance(value, dict | list) else value for key, value in arguments.items()}
    pairs = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>\n"


def in_glm(name, arguments):
    texts = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
    pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{text}</arg_value>\n" for key, text in texts.items())
    return f"<tool_call>{name}\n{pairs}</tool_call>"


WRITERS = {
    "hermes": lambda name, arguments: f"<tool_call>\n{as_json({'name': name, 'arguments': arguments})}\n</tool_call>",
    "qwen_xml": in_qwen_xml,
    "glm": in_glm,
    "gemma": lambda name, arguments: f"<|tool_call>call:{name}{in_gemma(arguments)}<tool_call|>",
    "harmony": lambda name, arguments: (
        f"<|channel|>commentary to=functions.{name}<|message|>{as_json(arguments)}<|end|>"
    ),
    "mistral": lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{as_json(arguments)}",
    "llama": lambda name, arguments: json.dumps({"name": name, "parameters": arguments}, indent=1) + "\n",
}


def read(syntax, text, tools=()):
    return [SYNTAXES[syntax].read(region[0], tools) for region in SYNTAXES[syntax].regions(text)]


def taking(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_hard_calls_are_read_as_they_were_written(syntax):
    for seed in range(200):
        calls, tools = hard_calls(seed, names=NAMES[:-1] if syntax == "harmony" else NAMES)  # a space ends its names
        text = "".join(WRITERS[syntax](call.name, call.arguments) for call in calls)
        assert exactly(read(syntax, text, tools)) == exactly(calls), text


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_call_within_an_argument_is_part_of_it(syntax):
    inner = {"name": "g", "parameters": {"b": 1}}
    for value in ([inner, inner], WRITERS[syntax]("g", {"b": 1})):
        assert read(syntax, WRITERS[syntax]("f", {"a": value})) == [ToolCall("f", {"a": value})]


@pytest.mark.parametrize("syntax", ["hermes", "gemma", "harmony", "mistral", "llama"])
def test_a_syntax_with_quotes_is_never_recast_by_the_schema(syntax):
    assert read(syntax, WRITERS[syntax]("f", {"a": "5"}), taking({"type": "integer"}))[0].arguments == {"a": "5"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "float"}, "2.50", 2.5),
        ({"type": "number"}, "2", 2),
        ({"type": "integer"}, " 007 ", 7),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "BOOLEAN"}, "TRUE", True),
        ({"type": "dict"}, '{"a":1}', {"a": 1}),
        ({"type": "tuple"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "['a','b']", ["a", "b"]),
        ({"type": "object"}, "{'a':True}", {"a": True}),
        ({"type": "List[int]"}, "[{1, 2}]", "[{1, 2}]"),
        ({"type": "str, optional"}, "5", "5"),
        ({"type": "any"}, "5", 5),
        ({"type": "any"}, '"5"', '"5"'),
        ({"type": ["string", "integer"]}, "00420", "00420"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string", "default": None}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string", "nullable": True}, "none", "none"),
        ({"anyOf": [{"enum": ["None", "Low"]}, {"type": "null"}]}, "None", "None"),
        ({"type": "string", "enum": ["a"]}, "5", "5"),
        ({"$ref": "#/properties/a"}, "5", 5),
        ({"$ref": "#/$defs/Absent"}, "[]", []),
        (True, "false", False),
    ],
    ids=str,
)
def test_the_type_of_a_value_without_quotes(schema, text, value):
    made = read("qwen_xml", in_qwen_xml("f", {"a": text}), taking(schema))
    assert exactly(made) == exactly([ToolCall("f", {"a": value})])


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/definitions/A", "definitions": {"A": {"properties": {"a": {"type": "string"}}}}},
        {"allOf": [{"properties": {"b": {}}}, {"properties": {"a": {"type": "string"}}}]},
        {"additionalProperties": {"type": "string"}},
    ],
)
def test_an_arguments_schema_is_found_wherever_it_stands(parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert read("glm", in_glm("f", {"a": "5"}), tools)[0].arguments == {"a": "5"}


class Crate(BaseModel):
    width: int


class Size(Enum):
    SMALL = "1"


def pack(crate: Crate | None, zip_code: str | int, headers: dict) -> str:
    """Its schema comes from the hints."""
    return repr((crate, zip_code, headers))


def store(size: Size, folder: Path, zip_code: int | str) -> str:
    """Its schema is transformers'.

    Args:
        size: Any
        folder: Any
        zip_code: Any
    """
    return repr((size.name, folder.name, zip_code))


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    ("function", "arguments", "received"),
    [
        (pack, {"crate": {"width": 3}, "headers": {"A-B": "1"}}, "(Crate(width=3), '00420', {'A-B': '1'})"),
        (pack, {"crate": None, "headers": {}, "zip_code": 420}, "(None, 420, {})"),
        (store, {"size": "1", "folder": "2024"}, "('SMALL', '2024', '00420')"),
    ],
)
def test_a_function_gets_what_was_written(syntax, function, arguments, received):
    tool = tool_of(function, True)
    (made,) = read(syntax, WRITERS[syntax](tool.name, {"zip_code": "00420"} | arguments), [tool.schema])
    assert tool.run(made.arguments, 10)[0].text == received


@pytest.mark.parametrize("syntax", ["qwen_xml", "glm", "gemma", "hermes"])
def test_a_call_that_lacks_a_closing_does_not_take_in_the_next_as_text(syntax):
    first, second = (WRITERS[syntax](name, {"a": "x"}) for name in "fg")
    for closing in ("</function>", "</parameter>", "</arg_value>", "</tool_call>", "<tool_call|>", '<|"|>', '"', "}"):
        if closing in first:
            before, _, after = first.rpartition(closing)
            assert read(syntax, before + after + second)[0].failure == "malformed", closing


def test_a_stray_quote_or_tag_costs_no_other_call():
    good = '<tool_call>{"name": "g", "arguments": {}}</tool_call>'
    made = read("hermes", '<tool_call>{"name": "f", "arguments": {"a": "5" tall"}}</tool_call>' + good)
    assert [call.failure for call in made] == ["malformed", None]
    assert read("qwen_xml", in_qwen_xml("f", {"a": "x"}) + "</tool_call>") == [ToolCall("f", {"a": "x"})]


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{ a: 1, <|"|>b<|"|>: [ true ], "c": "d" }', {"a": 1, "b": [True], "c": "d"}),
        ("{a:hello,b:1}", {}),
        ("{a:1,}", {}),
        ("{a:1}}", {}),
        ("{a:" + "[" * 5000 + "}", {}),
    ],
    ids=range(5),
)
def test_gemmas_notation_as_its_template_does_not_write_it(body, arguments):
    (made,) = read("gemma", f"<|tool_call>call:f{body}<tool_call|>")
    assert (made.arguments, made.failure) == (arguments, None if arguments else "malformed")


PIECES = [
    *sorted({marker for syntax in SYNTAXES.values() for marker in syntax.markers}),
    *('{"name": "add", "arguments"', '{"name": "add", "parameters"', "<function=add>", "</function>", "<parameter=a>"),
    *("</parameter>", "call:add", " to=functions.add", "add", "{", "}", ":", "[", "1", '"', "\n", "\x01", "{content}"),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_text_makes_a_parser_raise(text):
    for syntax in SYNTAXES.values():
        for region in syntax.regions(text):
            made = syntax.read(region[0], [get_json_schema(add)])
            assert isinstance(made.arguments, dict) and (made.failure == "malformed") == bool(made.result)
