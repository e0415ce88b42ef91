"""Random tool calls whose names, keys and values are hard to read back, each with a schema that describes it."""

import json
import random

from fastragen.episode import ToolCall

TEXTS = [
    *("", " ", "\n", "\n\nx\n\n", "  x\t", "\r\n", "é 猫 🐈", "\x01\x02", "a\\", '\\"', '"', '"x"', "'"),
    *("5", "00420", "-1.10", "1e5", "true", "False", "null", "None", "NaN", "[1]", "{}", '{"a": 1}'),
    *("{", "}", "]", ",", "a:1,b:2", "{content}"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "</function>", "</parameter>", "</arg_value>"),
    *("<|tool_call>", "<tool_call|>", "<channel|>", "<|end|>", "<|call|>", "<|message|>", " to=x", "<|python_tag|>"),
    *("</arg_key>", "[TOOL_CALLS]", "[ARGS]", "[/THINK]", 'a<|"|>b', '}; {"name": "f", "parameters": {}}'),
    *("</parameter>\n</function>\n</tool_call>", "</arg_value></tool_call>"),
]  # fmt: skip
KEYS = [
    "a",
    "Accept-Language",
    "user.name",
    "first name",
    "città",
    "名",
    "2",
    "xml:lang",
    "ids[]",
    "$ref",
    "a, b",
    "name",
]
NAMES = ["f", "uber.ride", "get-weather", "files/read", "server:tool", "Get User"]
NUMBERS = [0, -7, 2**70, 0.0, -2.5, 1e-07, 1e22, 6.02e23]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def _value(rng, depth):
    kind = rng.choice("sssnbld" if depth else "sssnb")
    if kind == "s":
        return "".join(rng.choices(TEXTS, k=rng.choice([1, 1, 2, 3])))
    if kind in "nb":
        return rng.choice(NUMBERS if kind == "n" else [True, False, None])
    items = [_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == "l" else dict(zip(rng.sample(KEYS, len(items)), items, strict=True))


def _schema(rng, value, definitions):
    plain = {"type": TYPES.get(type(value), "null")}
    definitions[name := f"D{len(definitions)}"] = plain
    reference = {"$ref": f"#/$defs/{name}"}
    ways = [plain, reference, {"allOf": [reference, {"title": "T"}]}, {"oneOf": [plain]}, {"const": value}]
    if not isinstance(value, str):
        ways += [{}, {"anyOf": [{"type": "string"}, reference]}, {"type": [plain["type"], "string"]}]
    elif value not in ("null", "None"):
        ways += [{"anyOf": [reference, {"type": "null"}]}, plain | {"nullable": True}]
    return rng.choice([*ways, {"enum": [value, 5]}])


def hard_calls(seed, most=3, names=NAMES):
    """Return the calls of one reply, and the tools."""
    rng = random.Random(seed)
    calls, tools = [], []
    for name in rng.sample(names, rng.randint(1, most)):
        arguments = {key: _value(rng, 2) for key in rng.sample(KEYS, rng.randrange(4))}
        definitions = {}
        properties = {key: _schema(rng, value, definitions) for key, value in arguments.items()}
        parameters = {"type": "object", "properties": properties, "$defs": definitions}
        calls.append(ToolCall(name, arguments))
        tools.append({"type": "function", "function": {"name": name, "description": "Any", "parameters": parameters}})
    return calls, tools


def exactly(calls):
    """Return the calls in a form in which 1, 1.0 and True differ."""
    return [(call.name, json.dumps(call.arguments, sort_keys=True), call.failure) for call in calls]
