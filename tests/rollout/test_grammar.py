"""Replies under a schema, strict tools or a forced call. The `jsonschema` package judges them."""

import json
from contextlib import suppress

import jsonschema
import openai
import pytest

from fastragen.config.schema import RolloutConfig
from fastragen.episode import ToolCall
from fastragen.rollout.formats import grammar
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.grammar import Guide, grammar_for
from fastragen.rollout.formats.grammar_rules import Form, Unenforceable
from fastragen.rollout.formats.protocol import Draft
from tests.rollout.test_endpoint import GOOD, ask, saying, send
from tests.rollout.test_real_tool_templates import MODELS, tokenizer_with
from tests.support.agents import QUESTION, TOOLS, client_of, outcome
from tests.support.chat import END, TEMPLATE, TOKENIZER, call, tool_tokenizer
from tests.support.forms import SCHEMAS, STRICT_TOOLS, Move, Wanderer, function
from tests.support.helpers import read_lines
from tests.support.restricted import as_booleans
from tests.support.synthetic import byte_tokenizer

THINKING = TEMPLATE.read_text() + "{# <think></think> #}"
AS_MOVE = {"type": "json_schema", "json_schema": {"name": "move", "schema": SCHEMAS["move"]}}
DEMANDS = {
    "schema": {"response_format": AS_MOVE},
    "required": {"tools": STRICT_TOOLS, "tool_choice": "required"},
    "named": {"tools": STRICT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "move_on"}}},
    "strict": {"tools": STRICT_TOOLS},
    "either": {"tools": STRICT_TOOLS, "response_format": AS_MOVE, "parallel_tool_calls": False},
}


def check_random_replies(tokenizer, demand, count=12, **settings):
    choices, episode = outcome(
        lambda endpoint: ask(endpoint, n=count, **DEMANDS[demand]).choices,
        Wanderer(tokenizer),
        tokenizer=tokenizer,
        max_turns=count,
        **settings,
    )
    ended = [
        (own.message, turn) for own, turn in zip(choices, episode.turns, strict=True) if own.finish_reason != "length"
    ]
    assert len(ended) >= count // 3
    for message, turn in ended:
        calls = [own.function for own in message.tool_calls or ()]
        assert not any(own.failure for own in turn.calls), turn.reply
        for own in calls:
            jsonschema.validate(json.loads(own.arguments), SCHEMAS[own.name])
        if demand == "named":
            assert [own.name for own in calls] == ["move_on"]
        assert calls or demand != "required"
        assert len(calls) < 2 or demand != "either"
        if not calls and demand != "strict":
            jsonschema.validate(json.loads(message.content), SCHEMAS["move"])
    return [turn for _, turn in ended]


@pytest.mark.parametrize("demand", DEMANDS)
@pytest.mark.parametrize("has_marker_tokens", [True, False])
def test_every_reply_that_ends_fits(demand, has_marker_tokens):
    turns = check_random_replies((tool_tokenizer if has_marker_tokens else byte_tokenizer)(THINKING), demand)
    assert demand != "either" or {bool(turn.calls) for turn in turns} == {True, False}
    assert demand == "strict" or {turn.thought is None for turn in turns} == {True, False}


@pytest.mark.parametrize("syntax", ["qwen_xml", "glm", "gemma", "mistral", "llama"])
@pytest.mark.parametrize("demand", ["required", "strict"])
def test_each_syntax_of_calls_in_plain_tokens(syntax, demand):
    check_random_replies(byte_tokenizer(TEMPLATE.read_text()), demand, count=6, max_tokens=2000, tool_syntax=syntax)


@pytest.mark.peers
@pytest.mark.parametrize("name", MODELS)
def test_real_templates(name):
    model = MODELS[name]
    tokenizer = tokenizer_with(name, model.eos)
    for demand in DEMANDS:
        check_random_replies(tokenizer, demand, count=8)
    chat = ChatFormat(tokenizer, RolloutConfig())
    form = Form(None, [("add", TOOLS[0]["function"]["parameters"])])
    state = "open" if chat.markers.opened_by(chat.template.generation_prompt) else "optional"
    chat.tools  # noqa: B018 (it adds the token that ends a call)
    own = [model.replies[0]] * (name != "gptoss") + [model.replies[2], model.thinking]  # that has two orders
    for reply in filter(None, own):
        assert accepts(grammar_for(form, state, chat), tokenizer.encode(reply, add_special_tokens=False)), reply


@pytest.mark.peers
@pytest.mark.parametrize("name", [name for name in MODELS if name != "gptoss"])
def test_a_call_as_the_template_writes_it_is_allowed(name):
    chat = ChatFormat(tokenizer_with(name, MODELS[name].eos), RolloutConfig())
    state = "open" if chat.markers.opened_by(chat.template.generation_prompt) else "optional"
    prompt = chat.template.encode(chat.template.generation_prompt)
    nested = {"note": "a b", "to": {"row": 1, "side": "left"}, "tags": [False, True], "speed": None}
    for schema, arguments in [(SCHEMAS["move"], nested), ({"type": "object"}, {"any": "x", "other": 2})]:
        tokens = chat.write(prompt, Draft("", [], [ToolCall("f", arguments)]))
        tokens = chat.template.encode(chat.template.decode(tokens).replace("[CALL_ID]call00000", ""))
        assert accepts(grammar_for(Form(None, [("f", schema)]), state, chat), tokens), chat.template.decode(tokens)


NAMED = {"type": "object", "properties": {"name": {"type": "string"}, "parameters": {}}, "required": ["name"]}
NOTED = {"type": "string", "nullable": True, "example": "a", "x-order": 1}
UNION = {"oneOf": [{"type": "object", "properties": {"k": {"const": n}}, "required": ["k"]} for n in "ab"]}
IN_TAGS = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>".format


@pytest.mark.parametrize(
    ("syntax", "schema", "argument", "reply", "is_allowed"),
    [
        ("llama", NAMED, {}, '{"name": "Ann"}', True),
        ("llama", NAMED, {}, '{"name": "f", "parameters": {"a": 1}}', True),
        ("llama", None, {}, 'Set "name" to {"name": "Ann"}.', True),
        ("llama", None, {}, 'So {"name": "g", "parameters": {}}', False),
        ("hermes", None, {}, "```\n1\n```", True),
        ("hermes", None, {}, "<think>a `</think>` b", False),
        ("hermes", {"enum": ["1E100", "1E10"]}, {}, '"1E100"', True),
        ("qwen_xml", None, NOTED, IN_TAGS("any"), True),
        ("qwen_xml", None, UNION | {"discriminator": {}}, IN_TAGS('{"k": "b"}'), True),
        ("qwen_xml", None, {"enum": [f"n{n}" for n in range(2500)]}, IN_TAGS("n2499"), True),
        ("qwen_xml", None, {"type": "boolean"}, IN_TAGS("False"), True),
        ("qwen_xml", None, {"type": "boolean"}, IN_TAGS("None"), False),
    ],
)
def test_what_a_grammar_allows(syntax, schema, argument, reply, is_allowed):
    chat = ChatFormat(TOKENIZER, RolloutConfig(tool_syntax=syntax))
    compiled = grammar_for(Form(schema, [("f", of_a(argument))]), "optional", chat)
    assert accepts(compiled, TOKENIZER.encode(reply + END)) == is_allowed


def test_with_no_tool_allowed_the_reply_is_text():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}
    reply, _ = outcome(lambda e: ask(e, tools=TOOLS, tool_choice=choice, n=3), Wanderer(TOKENIZER))
    assert not any(own.message.tool_calls for own in reply.choices)


def accepts(compiled, tokens):
    guide = Guide(compiled)
    allowed = guide.allowed([], tokens[:-1])
    return allowed is not None and guide.error is None and bool(as_booleans(allowed, 1024)[tokens[-1]])


def test_a_budget_may_close_the_reasoning_in_the_middle_of_a_character():
    opening = THINKING.replace("{# <think></think> #}", "{% if add_generation_prompt %}<think>{% endif %}")
    turns = check_random_replies(byte_tokenizer(opening), "schema", count=30, think_budget=1)
    assert any(turn.thought.endswith("\ufffd") for turn in turns)


@pytest.mark.parametrize(
    ("settings", "question", "may_reason"),
    [({}, "Go.", False), ({}, "Use <think> tags.", True), ({"think": False}, "Use <think> tags.", False)],
)
def test_a_model_that_knows_no_reasoning_is_not_offered_any(settings, question, may_reason):
    engine = saying("{}" + END)
    messages = [{"role": "user", "content": question}]
    outcome(lambda e: ask(e, messages, response_format={"type": "json_object"}), engine, **settings)
    first = as_booleans(engine.requests[0].allowed([]))
    assert first[TOKENIZER.convert_tokens_to_ids("<think>")] == may_reason


def test_the_model_is_shown_the_schema_and_parse_gets_its_object():
    def parse(endpoint):
        client = client_of(endpoint)
        messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
        first = client.chat.completions.parse(model="any", messages=messages, response_format=Move).choices[0].message
        return first.parsed, client.responses.parse(model="any", input="Move.", text_format=Move).output_parsed

    parsed, episode = outcome(parse, Wanderer(TOKENIZER))
    assert all(isinstance(own, Move) for own in parsed)
    prompts = [TOKENIZER.decode(episode.tokens[turn.context : turn.start]) for turn in episode.turns]
    assert "Be brief.\n\nAnswer with JSON" in prompts[0] and all('"enum": ["slow", "fast"]' in own for own in prompts)


def test_a_guide_follows_drafts_and_takes_them_back():
    compiled = grammar_for(Form(SCHEMAS["move"]), "none", ChatFormat(TOKENIZER, RolloutConfig()))
    tokens = TOKENIZER.encode('{"note": "up", "to": {"row": 3, "side": "left"}, "tags": [], "speed": null}' + END)
    guide = Guide(compiled)
    for at in range(len(tokens)):
        guide.allowed([], tokens[: at + 3])
        assert guide.allowed([], [*tokens[:at], TOKENIZER.convert_tokens_to_ids("<|im_start|>")]) is None
        allowed = guide.allowed([], tokens[:at])
        assert allowed == Guide(compiled).allowed([], tokens[:at]) and as_booleans(allowed)[tokens[at]]
    assert guide.error is None and as_booleans(allowed).nonzero().tolist() == [[tokens[-1]]]


def doubling(keyword, depth):
    """A small schema that stands for 2 ** depth others."""
    levels = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$defs": levels | {f"d{depth}": {"type": "string"}}, "type": "object", "properties": {"a": levels["d0"]}}


def of_a(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


UNENFORCEABLE = [
    of_a({"type": "array", "uniqueItems": True}),
    of_a({"type": "array", "uniqueItems": True}) | {"x-guidance": {"lenient": True}},
    of_a({"type": "string", "pattern": "(?<=a)b"}),
    of_a({"type": "integer", "minimum": 2, "maximum": 1}),
    of_a({"$ref": "http://127.0.0.1:1/schema.json"}),
    of_a({"$ref": "#/$defs/none"}),
    of_a({"type": "dict"}),
    of_a({"enum": [f"choice {n}" for n in range(30000)]}),
    of_a({"const": float("nan")}),
    of_a({"const": "\ud800"}),
    {"type": "object", "properties": []},
]
COSTLY = [
    doubling("allOf", 60),
    doubling("anyOf", 60),
    {"$defs": {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(5000)} | {"d5000": {}}}
    | of_a({"$ref": "#/$defs/d0"}),
    of_a({"allOf": [{"anyOf": [of_a({"const": n}), {"required": [f"k{n}"]}]} for n in range(60)]}),
    of_a({"type": "array", "minItems": 10**9}),
    of_a({"type": "string", "minLength": 10**9}),
    of_a({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}),
    of_a({"type": "string", "pattern": "^[ab]*a[ab]{200}$", "minLength": 300, "maxLength": 400}),
    of_a({"type": "integer", "multipleOf": 999999937}),
    of_a({"type": "number", "minimum": 1e-300, "maximum": 1e300}),
    {"type": "object", "properties": {f"k{n}": {} for n in range(12000)}},
]


@pytest.mark.parametrize("syntax", ["hermes", "qwen_xml"])
def test_a_schema_that_cannot_be_enforced_gets_a_400_and_costs_nothing_else(syntax):
    def agent(endpoint):
        bodies = [{"tools": [function("f", schema)]} for schema in UNENFORCEABLE]
        bodies += [{"response_format": {"type": "json_schema", "json_schema": {"schema": s}}} for s in UNENFORCEABLE]
        return [send(endpoint, GOOD | body) for body in [*bodies, {}]]

    (*refused, last), episode = outcome(agent, saying(f"5{END}"), max_turns=30, context=10**6, tool_syntax=syntax)
    assert [(status, error["code"]) for status, error in refused] == [(400, "invalid_json_schema")] * len(refused)
    assert "uniqueItems" in refused[0][1]["message"] and "256 KiB" in refused[7][1]["message"]
    assert (last, len(episode.turns)) == ((200, None), 1)


@pytest.mark.slow
@pytest.mark.parametrize("syntax", ["hermes", "qwen_xml"])
@pytest.mark.parametrize("number", range(len(COSTLY)))
def test_compiling_ends_for_a_schema_that_stands_for_a_huge_grammar(number, syntax):
    chat = ChatFormat(TOKENIZER, RolloutConfig(tool_syntax=syntax))
    with suppress(Unenforceable):
        guide = Guide(grammar_for(Form(None, [("f", COSTLY[number])], must_call=True), "none", chat))
        tokens = []
        while len(tokens) < 60 and not chat.end_tokens.intersection(tokens):
            tokens.append(int(as_booleans(guide.allowed([], tokens)).nonzero()[-1]))
    assert Guide(grammar_for(Form(of_a({"const": number})), "none", chat)).allowed([], [])


@pytest.mark.parametrize(
    ("kind", "start", "goes_on"),
    [("number", "1e9", True), ("number", "1e99", False), ("number", "1E+99", False), ("string", '"1e99', True)],
)
def test_a_number_cannot_overflow(kind, start, goes_on):
    guide = Guide(grammar_for(Form({"type": kind}), "none", ChatFormat(TOKENIZER, RolloutConfig())))
    assert as_booleans(guide.allowed([], TOKENIZER.encode(start)))[TOKENIZER.encode("9")[0]] == goes_on


def test_a_tool_that_is_not_strict_is_called_even_if_its_schema_cannot_be_enforced(caplog):
    tools = [function("f", UNENFORCEABLE[0], strict=False)]
    reply, _ = outcome(lambda e: ask(e, tools=tools, tool_choice="required"), saying(call("f") + END))
    assert reply.choices[0].message.tool_calls[0].function.name == "f"
    assert "not held to their schemas" in caplog.text and "uniqueItems" in caplog.text


def test_a_reply_that_the_library_gives_up_on_is_refused_and_is_no_turn(monkeypatch):
    monkeypatch.setattr(grammar.Guide, "error", "too many items")

    def agent(endpoint):
        with pytest.raises(openai.BadRequestError, match="cannot be enforced: too many items"):
            ask(endpoint, response_format={"type": "json_object"})
        return ask(endpoint)

    assert len(outcome(agent, saying("{}" + END))[1].turns) == 1


@pytest.mark.slow
@pytest.mark.parametrize("syntax", ["hermes", "qwen_xml"])
def test_real_schemas(data, syntax):
    """BFCL's, with its names of types put into JSON Schema's. Nearly all compile, and random calls fit them."""
    chat = ChatFormat(TOKENIZER, RolloutConfig(tool_syntax=syntax))
    names = {'"dict"': '"object"', '"float"': '"number"', '"tuple"': '"array"', '"any"': '"string"'}
    rows, refused = read_lines(data / "bfcl/live_simple.jsonl"), 0
    for row in rows:
        text = json.dumps(row["function"][0]["parameters"])
        for theirs, ours in names.items():
            text = text.replace(f'"type": {theirs}', f'"type": {ours}')
        try:
            grammar_for(Form(None, [("f", json.loads(text))], must_call=True), "none", chat)
        except Unenforceable as error:
            print(error)
            refused += 1
    assert refused < len(rows) / 20
