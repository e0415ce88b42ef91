"""Anthropic's API, several replies, log-probs and streams, with each maker's real client validating strictly."""

import base64
import io
import json
import random
import sys
import threading

import anthropic
import openai
import pytest
from PIL import Image

from fastragen.config.schema import RolloutConfig
from fastragen.rollout.endpoint.answering import _up_to_any
from fastragen.rollout.endpoint.anthropic_messages import Message
from fastragen.rollout.endpoint.chat_completions import ChatCompletion
from fastragen.rollout.endpoint.protocol import Query
from fastragen.rollout.endpoint.reading import MessageReader
from fastragen.rollout.endpoint.server import LARGEST_REQUEST
from fastragen.rollout.endpoint.streaming import settled
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.protocol import Brief
from fastragen.rollout.formats.tool_syntax import SYNTAXES
from tests.rollout.test_endpoint import ask, saying, send
from tests.support.agents import QUESTION, TOOLS, Responder, adding, claude, claude_of, client_of, outcome, play_agent
from tests.support.chat import END, TEMPLATE, TOKENIZER, add, call, play_chat
from tests.support.forms import SCHEMAS, Move, Verdict, Wanderer
from tests.support.synthetic import byte_tokenizer

ASK = {"model": "any", "max_tokens": 400, "messages": QUESTION}
THINK = {"thinking": {"type": "adaptive"}}
STRICT = {"_strict_response_validation": True}


@pytest.mark.parametrize("options", [{}, THINK, {"is_streamed": True}, THINK | {"is_streamed": True}], ids=str)
def test_anthropics_client_makes_the_episode_of_the_built_in_loop(options):
    (built_in,) = play_chat(Responder(adding), {"tools": [add]})
    (episode,) = play_agent(lambda row, endpoint: claude(endpoint, **options))
    start, own_start = built_in.turns[0].start, episode.turns[0].start
    assert episode.tokens[own_start:] == built_in.tokens[start:]
    assert episode.tools[0]["function"]["parameters"] == built_in.tools[0]["function"]["parameters"]
    assert (episode.total_reward, episode.turns[0].calls[0].result, len(episode.sequences())) == (1, "5", 1)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("reply", "options", "blocks", "reason"),
    [
        (f"<think>so</think>5{END}", {}, ["5"], "end_turn"),
        (f"<think>so</think>5{END}", THINK, ["so", "5"], "end_turn"),
        (END, {}, [""], "end_turn"),
        ("1234567", {"max_tokens": 3}, ["123"], "max_tokens"),
        ("1234567", {"stop_sequences": ["9", "45"]}, ["123"], "stop_sequence"),
        ("\nObs: 1", {"stop_sequences": ["\nObs", "45"]}, [""], "stop_sequence"),
        (
            "So." + call("f", '{"a": 1}') + call("f") + END,
            {"tools": [{"name": "f", "input_schema": {"type": "object"}}]},
            ["So.", {"a": 1}, {}],
            "tool_use",
        ),
    ],
)
def test_a_messages_fields(reply, options, blocks, reason, is_streamed):
    def agent(endpoint):
        messages = claude_of(endpoint).messages
        count = messages.count_tokens(model="any", messages=QUESTION, tools=options.get("tools", []))
        if not is_streamed:
            return count, messages.create(**ASK | options)
        with messages.stream(**ASK | options) as stream:
            return count, stream.get_final_message()

    (count, message), episode = outcome(agent, saying(reply), max_turns=1)
    stop = next((own for own in options.get("stop_sequences", ()) if own in reply), None)
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    assert [getattr(block, fields[block.type]) for block in message.content] == blocks
    assert (message.stop_reason, message.stop_sequence) == (reason, stop)
    assert count.input_tokens == message.usage.input_tokens == episode.turns[0].start
    assert message.usage.output_tokens == len(episode.sampled)


def test_both_makers_messages_are_read_alike():
    file = io.BytesIO()
    Image.new("RGB", (4, 4), "red").save(file, "png")
    data = base64.b64encode(file.getvalue()).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    image_url = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    text = {"type": "text", "text": "See.", "cache_control": {"type": "ephemeral"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": ""}
    made = {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}}
    theirs = [
        {"role": "user", "content": [text, image]},
        {"role": "assistant", "content": [thought, text, made]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}, text]},
    ]
    calls = [{"id": "a", "function": {"name": "f", "arguments": '{"x": 1}'}}]
    openais = [
        {"role": "system", "content": "See.\nSee."},
        {"role": "user", "content": [text, image_url]},
        {"role": "assistant", "content": "See.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": [image_url]},
        {"role": "user", "content": "See."},
    ]
    read = Message({"system": [text, text], "messages": theirs}, MessageReader()).query.messages
    assert read == ChatCompletion({"messages": openais}, MessageReader()).query.messages
    assert len(read[1]["content"].pictures) == len(read[3]["content"].pictures) == 1


def test_anthropics_structured_output_and_forced_call():
    tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]

    def agent(endpoint):
        messages = claude_of(endpoint).messages
        forced = messages.create(**ASK, tools=tools, tool_choice={"type": "tool", "name": "move"})
        return messages.parse(**ASK, output_format=Verdict).parsed_output, forced.content

    (parsed, (block,)), _ = outcome(agent, Wanderer(TOKENIZER), max_tokens=400)
    assert isinstance(parsed, Verdict) and Move.model_validate(block.input)


def block(kind, **fields):
    return {"messages": [{"role": "user", "content": [{"type": kind} | fields]}]}


def test_anthropics_errors_and_limits():
    def agent(endpoint):
        client = claude_of(endpoint)
        errors = []
        for status, words, request in [
            (401, "API key", lambda: client.with_options(api_key="wrong").messages.create(**ASK)),
            (401, "API key", lambda: client.with_options(api_key="x").messages.count_tokens(model="", messages=[])),
            (404, "batches", client.messages.batches.list),
            (400, "document", lambda: client.messages.create(**ASK | block("document"))),
            (400, "incomplete", lambda: client.messages.create(**ASK | block("tool_result"))),
            (400, "image", lambda: client.messages.create(**ASK | block("image", source={"type": "url", "url": "a"}))),
            (400, "tools.0", lambda: client.messages.create(**ASK, tools=[{"type": "bash_20250124", "name": "bash"}])),
            (400, "assistant's", lambda: client.messages.create(**ASK | {"messages": [*QUESTION, SAID]})),
            (400, "prompt is too long", lambda: client.messages.create(**ASK, system="goal " * 300)),
            (200, "", lambda: client.messages.create(**ASK)),
            (400, "rollout.max_turns", lambda: client.messages.create(**ASK)),
        ]:
            try:
                request()
                assert status == 200, words
            except anthropic.APIStatusError as error:
                assert error.status_code == status and words in error.body["error"]["message"], error
                errors.append(anthropic.types.ErrorResponse.model_validate(error.body).error.type)
        too_large = {"Content-Length": str(LARGEST_REQUEST + 1)}
        assert send(endpoint, b"{}", "/v1/messages/count_tokens", **too_large)[1]["type"] == "request_too_large"
        counts = [send(endpoint, ASK, "/v1/messages/count_tokens")[0] for _ in range(301)]
        return errors, counts, [model.id for model in client.models.list()]

    (errors, counts, models), episode = outcome(agent, max_turns=3, context=200)
    assert errors == ["authentication_error"] * 2 + ["not_found_error"] + ["invalid_request_error"] * 7
    assert (counts, models, len(episode.turns)) == ([200] * 300 + [400], ["fastragen"], 1)


SAID = {"role": "assistant", "content": "It is"}


@pytest.mark.slow
def test_a_command_finds_the_endpoint_through_anthropics_variables():
    script = (
        "import anthropic, os; ask = anthropic.Anthropic().messages.create; "
        f"print(ask(model=os.environ['ANTHROPIC_MODEL'], max_tokens=9, messages={QUESTION}).content[0].text)"
    )
    assert play_agent([sys.executable, "-c", script], saying(f"5{END}"))[0].total_reward == 5


@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_of_several_replies_is_a_turn_with_its_logprobs(is_streamed):
    replies = iter(["<think>so</think>12", "3é", "4"])

    def agent(endpoint):
        completions = client_of(endpoint, **STRICT).chat.completions
        with pytest.raises(openai.BadRequestError, match="each of n"):
            completions.create(model="any", messages=QUESTION, n=10**12)
        options = {"model": "any", "messages": QUESTION, "n": 2, "logprobs": True}
        if is_streamed:
            with completions.stream(**options, stream_options={"include_usage": True}) as stream:
                reply = stream.get_final_completion()
        else:
            reply = completions.create(**options)
        ask(endpoint, [*QUESTION, {"role": "assistant", "content": "3é"}, *QUESTION])
        return reply

    engine = Responder(lambda _: next(replies) + END)
    reply, episode = outcome(agent, engine, max_turns=3)
    assert [choice.message.content for choice in reply.choices] == [turn.content for turn in episode.turns[:2]]
    shown = [[(own.token, own.logprob, own.bytes) for own in choice.logprobs.content] for choice in reply.choices]
    assert shown == [[("1", -1, [49]), ("2", -1, [50])], [("3", -1, [51]), *[("\ufffd", -1, [])] * 2]]
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens) == (6 + 4, episode.turns[0].start)
    assert len(episode.sequences()) == 2 and len({request.seed for request in engine.requests}) == 3


class Paced(Responder):
    """Stops after a few tokens until it is let go."""

    def __init__(self, text, tokens):
        super().__init__(lambda _: text)
        self.tokens, self.may_go_on = tokens, threading.Event()

    def step(self):
        self.tokens -= 1
        return super().step() if self.tokens >= 0 or self.may_go_on.wait(0.01) else []


def texts_of(api, endpoint):
    """Yield each piece of text in a stream."""
    client = claude_of(endpoint) if api == "messages" else client_of(endpoint, **STRICT)
    if api == "chat":
        with client.chat.completions.create(model="any", messages=QUESTION, stream=True) as chunks:
            yield from filter(None, (chunk.choices[0].delta.content for chunk in chunks))
    elif api == "responses":
        with client.responses.stream(model="any", input="Go.") as events:
            yield from (event.delta for event in events if event.type == "response.output_text.delta")
    else:
        with client.messages.stream(**ASK, **THINK) as stream:
            yield from stream.text_stream


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_stream_sends_text_before_the_reply_has_ended(api):
    engine = Paced(f"<think>1</think>23456{END}", 5)

    def agent(endpoint):
        pieces = texts_of(api, endpoint)
        first = next(pieces)
        engine.may_go_on.set()
        return first, "".join(pieces)

    (first, rest), _ = outcome(agent, engine)
    assert first in ("2", "23") and first + rest == "23456"


def test_a_reply_that_the_agent_stops_reading_is_a_turn():
    engine = Paced(f"1{'2' * 200}{END}", 1)

    def agent(endpoint):
        first = next(texts_of("chat", endpoint))
        threading.Timer(0.1, engine.may_go_on.set).start()
        return first

    first, episode = outcome(agent, engine)
    assert (first, len(episode.sampled), episode.total_reward) == ("1", 202, 1)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_what_is_sent_early_is_a_start_of_the_whole_reply(syntax):
    template = TEMPLATE.read_text() + "{# <|channel|>analysis<|message|> #}" * (syntax == "harmony")
    tokenizer = byte_tokenizer(template)
    chat = ChatFormat(tokenizer, RolloutConfig(tool_syntax=syntax))
    markers, written = chat.markers, SYNTAXES[syntax].spelling.call.replace("NAME", "add").replace("ARGUMENTS", "{}")
    words = [markers.opening, markers.closing, markers.part_opening, markers.answer_header, written, written[:-3]]
    words += ["`", " ", "\n", "é漢", "go", "\nStop", "\nSt", "<", "{"]
    query, rng = Query(QUESTION, TOOLS, stop=["\nStop"]), random.Random(0)
    sent = 0
    for _ in range(60):
        tokens = tokenizer.encode(rng.choice(["go", markers.opening]) + "".join(rng.choices(words, k=6)))
        reply = chat.parse([], tokens, Brief(tools=TOOLS))
        if any(own.failure for own in reply.calls):
            reply = chat.parse([], tokens, Brief())
        content = _up_to_any(query.stop, reply)[0]
        for count in range(len(tokens) + 1):
            early = settled(chat, query, [], tokens[:count])
            assert (reply.thought or "").startswith(early[0]) and content.startswith(early[1]), json.dumps(reply.text)
        sent += len(early[1])
    assert sent > 60
