"""The agents' endpoint, with the real `openai` package and bare HTTP."""

import http.client
import json
import random
import re
import socket
import threading
import time
from contextlib import suppress
from unittest.mock import Mock
from urllib.parse import urlsplit

import openai
import pytest

from fastragen.rollout.endpoint import history, reading
from fastragen.rollout.endpoint.protocol import Refusal
from fastragen.rollout.endpoint.reading import MessageReader
from fastragen.rollout.endpoint.server import LARGEST_REQUEST
from fastragen.rollout.summary import summarize
from tests.support import agents
from tests.support.agents import ASKED, QUESTION, TOOLS, Responder, client_of, outcome, play_agent
from tests.support.chat import END, TOKENIZER, add, call, play_chat, tool_tokenizer
from tests.support.synthetic import CHATML, byte_tokenizer

MENTION = "Cut at `</think>`, or <think>."


def ask(endpoint, messages=QUESTION, client=None, **options):
    return (client or client_of(endpoint)).chat.completions.create(model=endpoint.model, messages=messages, **options)


def send(endpoint, body, path="/v1/chat/completions", method="POST", key=None, **headers):
    """Return the status and the error."""
    connection = http.client.HTTPConnection(urlsplit(endpoint.base_url).netloc, timeout=30)
    body = body if isinstance(body, bytes) or not isinstance(body, dict | list) else json.dumps(body)
    connection.request(method, path, body, {"Authorization": f"Bearer {key or endpoint.api_key}"} | headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read()).get("error")


def saying(text):
    return Responder(lambda _: text)


@pytest.mark.parametrize("agent", [agents.plain, agents.later, agents.streaming])
def test_an_agent_that_keeps_its_history_makes_the_episode_of_the_built_in_loop(agent):
    engines = Responder(agents.adding), Responder(agents.adding)
    (built_in,) = play_chat(engines[0], {"tools": [add]})
    (episode,) = play_agent(agent, engines[1])
    assert (episode.tokens, episode.sampled, episode.tools) == (built_in.tokens, built_in.sampled, built_in.tools)
    assert [request.seed for request in engines[0].requests] == [request.seed for request in engines[1].requests]
    assert (episode.total_reward, episode.success, episode.turns[0].calls[0].result) == (1, True, "5")
    assert [turn.shared for turn in episode.turns] == [0, episode.turns[0].end]


@pytest.mark.parametrize(
    ("change", "sequences"),
    [
        ({}, 1),
        ({"content": "5\n"}, 1),
        ({"reasoning_content": "so"}, 1),
        ({"content": "five"}, 2),
        ({"reasoning_content": "otherwise"}, 2),
    ],
    ids=str,
)
def test_a_reply_that_comes_back_unchanged_is_continued_and_a_rewritten_one_is_not(change, sequences):
    messages = [*QUESTION, {"role": "assistant", "content": "5"} | change, {"role": "user", "content": "Sure?"}]
    _, episode = outcome(lambda e: [ask(e), ask(e, messages)], saying(f"<think>so</think>5{END}"))
    second = episode.turns[1]
    prompt = episode.tokens[second.context : second.start]
    assert len(episode.sequences()) == summarize([episode], "val")["val/sequences"] == sequences
    if sequences == 1:
        assert f"<think>so</think>5{END}\n<|im_start|>user\nSure?" in TOKENIZER.decode(prompt)
    else:
        assert prompt == TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert second.shared == episode.turns[0].start


def test_two_branches_of_one_reply_train_on_it_once():
    def branch(endpoint):
        said = [*QUESTION, ask(endpoint).choices[0].message]
        return [ask(endpoint, [*said, {"role": "user", "content": text}]) for text in "AB"]

    _, episode = outcome(branch, saying(f"<think>so</think>5{END}"))
    reply = len(TOKENIZER.encode(f"<think>so</think>5{END}"))
    assert [len(sampled) for _, sampled in episode.sequences()] == [2 * reply, reply]
    assert all(TOKENIZER.decode(tokens).count("<think>so") == 2 for tokens, _ in episode.sequences())


def test_the_answers_fields():
    reply, episode = outcome(lambda endpoint: ask(endpoint, tools=TOOLS))
    (choice,), (turn,) = reply.choices, episode.turns
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        None,
        "go",
    )
    assert (made.function.name, made.function.arguments) == ("add", '{"a": 4}')
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (turn.start, turn.end)
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(TOKENIZER.encode("go"))
    type(reply).model_validate(reply.to_dict())
    assert outcome(lambda endpoint: [model.id for model in client_of(endpoint).models.list()])[0] == ["fastragen"]


@pytest.mark.parametrize(
    ("reply", "options", "content", "reason", "recorded"),
    [
        ("1234567", {"max_tokens": 3}, "123", "length", "123"),
        ("1234567", {"max_completion_tokens": 2}, "12", "length", "12"),
        ("1234567", {"stop": "45"}, "123", "stop", "12345"),
        ("<think>45</think>3456", {"stop": ["9", "45"]}, "3", "stop", "<think>45</think>345"),
        (MENTION + END, {}, MENTION, "stop", MENTION),
        (call("add", "{a}") + END, {"tools": TOOLS}, call("add", "{a}"), "stop", call("add", "{a}")),
        (call("add") + END, {"tools": TOOLS, "tool_choice": "none"}, call("add"), "stop", call("add")),
    ],
)
def test_where_a_reply_ends(reply, options, content, reason, recorded):
    answer, episode = outcome(lambda endpoint: ask(endpoint, **options).choices[0], saying(reply))
    assert (answer.message.content, answer.finish_reason, answer.message.tool_calls) == (content, reason, None)
    assert episode.turns[0].reply == recorded


def test_a_closing_tag_in_an_argument_reaches_the_agent():
    answer, _ = outcome(lambda e: ask(e, tools=TOOLS), saying(call("add", '{"a": "</tool_call></think>"}') + END))
    assert [own.function.arguments for own in answer.choices[0].message.tool_calls] == ['{"a": "</tool_call></think>"}']


@pytest.mark.parametrize("is_continued", [True, False])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_results_are_shown_in_the_order_of_their_calls(api, is_continued):
    def in_chat(client, question):
        said = client.chat.completions.create(model="any", messages=QUESTION, tools=TOOLS).choices[0].message
        results = [{"role": "tool", "tool_call_id": c.id, "content": c.function.arguments} for c in said.tool_calls]
        client.chat.completions.create(model="any", messages=[*question, said, *results[::-1]], tools=TOOLS)

    def in_responses(client, question):
        tools = [{"type": "function"} | TOOLS[0]["function"]]
        said = client.responses.create(model="any", input=QUESTION, tools=tools).output
        results = [{"type": "function_call_output", "call_id": c.call_id, "output": c.arguments} for c in said]
        client.responses.create(model="any", input=[*question, *said, *results[::-1]], tools=tools)

    question = QUESTION if is_continued else [{"role": "user", "content": "Again."}]
    arguments = ['{"a": 1}', '{"a": 2}', '{"a": 3}']
    engine = saying("".join(call("add", own) for own in arguments) + END)
    _, episode = outcome(lambda e: (in_chat if api == "chat" else in_responses)(client_of(e), question), engine)
    assert re.findall(r"tool\n(.*?)<", TOKENIZER.decode(engine.requests[1].prompt)) == arguments
    assert [own.result for own in episode.turns[0].calls] == arguments
    assert len(episode.sequences()) == (1 if is_continued else 2)


def conversation(text):
    """`ab` calls the tools a and b, with those as ids. `=a` is a result by id, `~a` one by name, and `?` the user."""

    def message(word):
        if word[0] in "=~":
            return {"role": "tool", "tool_call_id" if word[0] == "=" else "name": word[1:], "content": word}
        calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in word]
        return {"role": "user", "content": word} if word == "?" else {"role": "assistant", "tool_calls": calls}

    return list(map(message, text.split()))


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ("ab =b ? =a", "ab =a =b ?"),
        ("ab =b =a ba =a =b", "ab =a =b ba =b =a"),
        ("a b =b =a", "a =a b =b"),
        ("ab =a c =c =b", "ab =a =b c =c"),
        ("aa =a =a", "aa =a =a"),
        ("ab ~b ~a", "ab ~a ~b"),
        ("a =a b ~a", "a =a b ~a"),
        ("ab =y =x", "ab =y =x"),
        ("? =x ab =a", "? =x ab =a"),
        ("ab =b", "call 1 of message 1 has no result"),
        ("ab =a =a", "message 3 is a second result"),
        ("ab =x =a", "message 2 is a tool's result, but no call has its tool_call_id"),
    ],
)
def test_how_results_are_matched_to_calls(sent, shown):
    messages = conversation(sent)
    for known in range(1, len(messages) + 1):  # it is the same if the request before held a start of them
        reader = MessageReader()
        with suppress(Refusal):
            reader.read(messages[:known], "messages")
        try:
            read = reader.read(messages, "messages")
        except Refusal as refusal:
            assert "result" in shown and shown in str(refusal)
        else:
            assert " ".join(m["content"] or "".join(c["id"] for c in m["tool_calls"]) for m in read) == shown


def test_a_calls_work_on_messages_does_not_grow_with_the_calls_before(monkeypatch):
    read = Mock(wraps=reading.read_conversation)
    compared = Mock(wraps=history._is_continued)
    monkeypatch.setattr(reading, "read_conversation", read)
    monkeypatch.setattr(history, "_is_continued", compared)

    def agent(endpoint):
        messages = list(QUESTION)
        for _ in range(12):
            send(endpoint, {"messages": messages})
            messages += [{"role": "assistant", "content": "5"}, *QUESTION]

    _, episode = outcome(agent, saying(f"5{END}"), max_turns=12)
    assert [turn.shared for turn in episode.turns[1:]] == [turn.end for turn in episode.turns[:-1]]
    assert (sum(len(own.args[0]) for own in read.call_args_list), compared.call_count) == (23, 11)


def test_a_prompt_shares_as_many_tokens_as_any_earlier_one_begins_with():
    rng = random.Random(0)
    prompts = [rng.choices([-1, 1, 256, 257], k=rng.randint(1, 6)) for _ in range(200)]
    record = history.History(None)
    for index, prompt in enumerate(prompts):
        longest = max(n for n in range(len(prompt) + 1) if not n or any(p[:n] == prompt[:n] for p in prompts[:index]))
        assert record.begin(None, prompt).shared == longest


def test_a_stream_ends_with_its_usage_if_that_is_asked_for():
    chunks, episode = outcome(
        lambda e: list(ask(e, stream=True, stream_options={"include_usage": True})), saying(f"5{END}")
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == "5"
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.total_tokens) == ("stop", len(episode.tokens))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_responses_api(is_streamed):
    def respond(endpoint):
        client, items = client_of(endpoint), list(QUESTION)
        options = {"model": endpoint.model, "input": items, "tools": [{"type": "function"} | TOOLS[0]["function"]]}
        for _ in range(2):
            if is_streamed:
                with client.responses.stream(**options) as stream:
                    response = stream.get_final_response()
            else:
                response = client.responses.create(**options)
                type(response).model_validate(response.to_dict() | {"tools": []})
            items += [item.to_dict() for item in response.output]
            items += [
                {"type": "function_call_output", "call_id": i.call_id, "output": "5"} for i in response.output[1:]
            ]
        return response.output_text

    text, episode = outcome(respond)
    assert (text, len(episode.sequences())) == ("5", 1)
    assert TOKENIZER.decode(episode.tokens).endswith(
        f"{ASKED}{END}\n<|im_start|>tool\n5{END}\n<|im_start|>assistant\n5{END}"
    )


@pytest.mark.parametrize(("limit", "status", "text"), [(2, "incomplete", "12"), (None, "completed", "1234")])
def test_a_response_is_incomplete_only_at_its_own_limit(limit, status, text):
    def respond(endpoint):
        return client_of(endpoint).responses.create(model="any", input="Count.", max_output_tokens=limit)

    response, _ = outcome(respond, saying("123456"), max_tokens=4)
    assert (response.status, response.output_text) == (status, text)
    assert response.incomplete_details.reason == "max_output_tokens"


def test_options_that_are_not_followed_are_noted_once(caplog):
    options = {"temperature": 0.1, "top_p": 0.5, "max_tokens": 9999, "verbosity": "low", "user": "me"}
    engine = saying(f"5{END}")
    outcome(lambda e: [ask(e, **options) for _ in range(2)], engine)
    noted = sorted(message.split("'")[2] for message in caplog.messages)
    assert noted == ["max_tokens", "temperature", "top_p", "verbosity"]
    assert {(r.sampling.temperature, r.sampling.top_p, r.max_tokens) for r in engine.requests} == {(1, 1, 400)}
    assert engine.requests[0].seed != engine.requests[1].seed


GOOD = {"messages": QUESTION}
BAD_REQUESTS = [
    ({"body": GOOD, "key": "sk-wrong"}, 401, "API key"),
    ({"body": GOOD, "Authorization": ""}, 401, "API key"),
    ({"body": None, "path": "/v1/models", "method": "GET", "key": "é".encode().decode("latin-1")}, 401, "API key"),
    ({"body": GOOD, "path": "/v1/embeddings"}, 404, "/v1/embeddings"),
    ({"body": None, "method": "GET"}, 405, "Method Not Allowed"),
    ({"body": b"{", }, 400, "not JSON"),
    ({"body": b"\xff\xfe\xff"}, 400, "not JSON"),
    ({"body": b"[" * 10**5}, 400, "nested too deeply"),
    ({"body": b"junk", "Content-Encoding": "gzip"}, 400, ""),
    ({"body": []}, 400, "JSON object"),
    ({"body": {}}, 400, "messages: Field required"),
    ({"body": {"messages": []}}, 400, "at least 1"),
    ({"body": {"messages": [{"content": "x"}]}}, 400, "with a role"),
    ({"body": {"messages": [{"role": "robot", "content": "x"}]}}, 400, "role must be one of"),
    ({"body": {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}}, 400, "only text"),
    ({"body": {"messages": [{"role": "assistant", "tool_calls": [{}]}]}}, 400, "cannot be read"),
    ({"body": GOOD | {"max_tokens": 0}}, 400, "max_tokens"),
    ({"body": GOOD | {"stop": [""]}}, 400, "stop"),
    ({"body": GOOD | {"n": 0}}, 400, "n: Input should be"),
    ({"body": GOOD | {"logprobs": True, "top_logprobs": 2}}, 400, "top_logprobs is not supported"),
    ({"body": GOOD | {"tool_choice": "required"}}, 400, "there are no tools"),
    ({"body": GOOD | {"tool_choice": "any", "tools": TOOLS}}, 400, "tool_choice"),
    ({"body": GOOD | {"tool_choice": {"type": "function", "name": "sub"}, "tools": TOOLS}}, 400, "not among the tools"),
    ({"body": GOOD | {"tool_choice": {"type": "web_search"}, "tools": TOOLS}}, 400, "must name functions"),
    ({"body": GOOD | {"response_format": {"type": "json_schema"}}}, 400, "with a schema"),
    ({"body": {"input": [], "text": {"format": {"type": "json_object"}}}, "path": "/v1/responses"}, 400, "messages"),
    ({"body": GOOD | {"tools": [{"type": "web_search"}]}}, 400, "must be a function"),
    ({"body": {"input": "x", "previous_response_id": "a"}, "path": "/v1/responses"}, 400, "previous_response_id"),
    ({"body": {"input": [{"type": "function_call"}]}, "path": "/v1/responses"}, 400, "incomplete"),
    ({"body": b"{}", "Content-Length": str(LARGEST_REQUEST + 1)}, 413, "16 MiB"),
    ({"body": iter([b" " * 2**20] * 16 + [b" "])}, 413, "16 MiB"),
]  # fmt: skip


def test_a_bad_request_gets_an_error_in_openais_shape_and_costs_nothing_else(caplog):
    answers, episode = outcome(lambda e: [*(send(e, **request) for request, _, _ in BAD_REQUESTS), send(e, GOOD)])
    for (status, error), (request, expected, message) in zip(answers, BAD_REQUESTS, strict=False):
        assert (status, error.keys()) == (expected, {"message", "type", "param", "code"}), request
        assert message in error["message"]
    assert (answers[-1], len(episode.turns), caplog.text) == ((200, None), 1, "")


def test_tools_that_the_template_cannot_show_are_refused():
    (status, error), _ = outcome(lambda e: send(e, GOOD | {"tools": TOOLS}), tokenizer=byte_tokenizer())
    assert status == 400 and "leaves out tools" in error["message"]


def test_a_key_dies_with_its_episode_and_the_server_with_its_batch():
    endpoints, statuses = [], []

    def agent(row, endpoint):
        statuses.extend(send(endpoint, GOOD, key=earlier.api_key)[0] for earlier in endpoints)
        endpoints.append(endpoint)
        return send(endpoint, GOOD)[0] == 200

    episodes = play_agent(agent, groups=(0, 0), max_active=1)
    assert ([(len(episode.turns), episode.total_reward) for episode in episodes], statuses) == ([(1, 1)] * 2, [401])
    assert len(endpoints[0].api_key) > 40 and endpoints[0].api_key not in repr(endpoints[0])
    assert urlsplit(endpoints[0].base_url).hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        send(endpoints[1], GOOD)


@pytest.mark.parametrize("words", [300, 10**6])
def test_a_context_that_is_too_long_ends_an_agent_that_cannot_cope_and_its_episode_counts(words):
    codes = []

    def agent(row, endpoint):
        ask(endpoint)
        try:
            ask(endpoint, [{"role": "user", "content": " goal" * words}])
        except openai.BadRequestError as error:
            codes.append(error.code)
            raise

    (episode,) = play_agent(agent, context=200)
    assert codes == ["context_length_exceeded"]
    assert (episode.usable, episode.out_of_context, len(episode.turns), episode.total_reward) == (True, True, 1, 0)


def test_the_limit_on_calls(caplog):
    def agent(row, endpoint):
        while True:
            ask(endpoint)

    (episode,) = play_agent(agent, env={"limit_reward": -2}, max_turns=3)
    assert (episode.usable, len(episode.turns), episode.total_reward) == (True, 3, -2)
    assert "more than 3 calls" in caplog.text and "BadRequestError" in caplog.text


def test_a_crash_after_recovering_from_a_long_context_is_a_crash():
    def agent(row, endpoint):
        assert send(endpoint, {"messages": [{"role": "user", "content": " goal" * 300}]})[0] == 400
        ask(endpoint)
        raise KeyError("mine")

    assert "KeyError" in play_agent(agent, context=200)[0].notes["agent_error"]


@pytest.mark.parametrize(
    ("replies", "answer"), [(["5\nResult: 7"], "5"), ([f"5{END}", call("add") + END], None)], ids=["stop", "call"]
)
def test_the_answer_that_is_scored_is_the_last_reply_as_the_agent_got_it(replies, answer):
    answers = []

    def agent(row, endpoint):
        for number in range(len(replies)):
            ask(endpoint, [{"role": "user", "content": f"#{number}"}], tools=TOOLS, stop="Result: ")

    engine = Responder(lambda prompt: replies[int(prompt.rpartition("#")[2][0])])
    (episode,) = play_agent(agent, engine, {"reward": lambda answer, row: answers.append(answer) or 1})
    assert (episode.error, answers) == (None, [] if answer is None else [answer])


def test_no_instruction_is_dropped_by_a_template():
    said = [*QUESTION, {"role": "assistant", "content": "5"}]
    rules = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}]
    late = {"messages": [*said, rules[1], *QUESTION]}

    def agent(endpoint):
        return [send(endpoint, body) for body in (GOOD, late, {"messages": [*rules, *QUESTION]})]

    _, episode = outcome(agent, saying(f"5{END}"))
    assert f"5{END}\n<|im_start|>system\nTwo." in TOKENIZER.decode(episode.sequences()[0][0])
    only_first = tool_tokenizer(
        CHATML.replace("in messages %}", "in messages if m.role != 'system' or m == messages[0] %}")
    )
    (_, (status, error), _), episode = outcome(agent, saying(f"5{END}"), tokenizer=only_first)
    assert (status, "only at a conversation's start" in error["message"]) == (400, True)
    assert "system\nOne.\n\nTwo." in TOKENIZER.decode(episode.sequences()[1][0])


class Held(Responder):
    """Does not finish a reply until it is let go."""

    def __init__(self):
        super().__init__(lambda _: f"5{END}")
        self.has_a_request, self.may_go_on = threading.Event(), threading.Event()

    def step(self):
        self.has_a_request.set()
        return super().step() if self.may_go_on.wait(0.01) else []


def drop(endpoint, engine, body):
    """Send a request, and hang up once the engine has it."""
    connection = http.client.HTTPConnection(urlsplit(endpoint.base_url).netloc)
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Authorization": endpoint.api_key})
    assert engine.has_a_request.wait(30)
    connection.sock.shutdown(socket.SHUT_WR)
    assert connection.sock.recv(1) == b""  # the server has noticed
    connection.close()


def test_a_client_that_times_out_and_retries_adds_no_turn():
    engine = Held()

    def impatient(endpoint):
        def let_go(request):
            if request.headers["x-stainless-retry-count"] == "1":
                engine.may_go_on.set()

        transport = openai.DefaultHttpxClient(event_hooks={"request": [let_go]})
        return ask(endpoint, client=client_of(endpoint, timeout=0.5, max_retries=4, http_client=transport))

    reply, episode = outcome(impatient, engine)
    assert (reply.choices[0].message.content, len(episode.turns), len(engine.requests)) == ("5", 1, 1)


@pytest.mark.parametrize(("again", "requests"), [(GOOD, 1), ({"messages": [{"role": "user", "content": "Other"}]}, 2)])
def test_a_reply_that_was_never_delivered_is_no_turn(again, requests):
    engine = Held()

    def agent(endpoint):
        drop(endpoint, engine, GOOD)
        engine.may_go_on.set()
        return send(endpoint, again)

    _, episode = outcome(agent, engine)
    assert ([turn.observation for turn in episode.turns], len(engine.requests)) == (
        [again["messages"][0]["content"]],
        requests,
    )


def test_a_call_that_outlives_its_agent_is_cut_short_and_refused():
    class Slow(Responder):
        def step(self):
            time.sleep(0.005)
            return super().step()

    engine = Slow(lambda prompt: "1" * 400 if "Late" in prompt else f"5{END}")
    late = []
    callers = []

    def agent(endpoint):
        body = {"messages": [{"role": "user", "content": "Late"}]}
        callers.append(threading.Thread(target=lambda: late.append(send(endpoint, body)[0])))
        callers[0].start()
        while not engine.requests:
            time.sleep(0.001)
        return ask(endpoint)

    _, episode = outcome(agent, engine)
    callers[0].join(30)
    engine.step()
    assert ([turn.observation for turn in episode.turns], late, engine.running) == (["2 + 3?"], [401], {})
