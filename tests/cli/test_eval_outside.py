"""`fastragen eval --base-url`, against servers on loopback."""

import base64
import io
import json
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

import fastragen
from fastragen.cli.program import main
from fastragen.errors import RunError, UserError
from fastragen.rollout.outside import client
from tests.support import agents
from tests.support.chat import END, TOKENIZER, Asking, add, call, is_five
from tests.support.helpers import read_lines, write_rows
from tests.support.scripted import Adder
from tests.support.synthetic import random_model, save_model
from tests.support.vision import noise

KEY = "outside-0123456789abcdef"
SEEN = "<think>sure</think><answer>5</answer>"
TURN_FIELDS = "observation", "actions", "rewards", "invalid", "thought", "content"
EPISODE_FIELDS = (
    "task",
    "group",
    "seed",
    "return",
    "success",
    "forfeit",
    "error",
    "rewards",
    "format",
    "messages",
    "tools",
)


@pytest.fixture(autouse=True)
def _key_and_short_pauses(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.01)


def completion(content, finish="stop", usage=(10, 3), **fields):
    choice = {"message": {"role": "assistant", "content": content} | fields, "finish_reason": finish}
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return 200, {"choices": [choice], "usage": counts}


def calling(name, arguments, **fields):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}} | fields


def refusal(status, message, code=None):
    return status, {"error": {"message": message, "code": code}}


def in_turn(*answers):
    """A server's answers, of which the last is repeated."""
    numbers = count()
    return lambda *_: answers[min(next(numbers), len(answers) - 1)]


@pytest.fixture
def outside(serve, tmp_path):
    """Evaluate through a server that answers so. The model's name is of nothing that could be loaded."""

    def evaluate(respond, env=None, samples=None, **overrides):
        server = evaluate.server = serve(respond)
        config = {"model": {"name": "no/such:model"}, "env": {"name": Asking} | (env or {}), "eval": {"episodes": 1}}
        settings = {"output_dir": str(tmp_path / "run")} | overrides
        summary = fastragen.evaluate(config, samples, overrides=settings, base_url=f"{server.url}/v1/")
        episodes = read_lines(Path(summary["folder"]) / "episodes.jsonl")
        return SimpleNamespace(summary=summary, episodes=episodes, sent=[body for _, body, _ in server.requests])

    return evaluate


class Counting(Adder):
    max_actions = 2

    def reset(self, *, seed, options):
        return f"Task {seed}.", {"instruction": "Add."}


def counting(prompt):
    """Some tasks get an invalid turn, or words behind the answer, and some succeed."""
    number = len(prompt) % 7 + sum(map(int, re.findall(r"\d", prompt)))
    return ["no answer", "a</think><answer>1 || 2</answer> and more", "b</think>\n<answer>0</answer>"][number % 3]


def checking(prompt):
    if "<|im_start|>tool" in prompt:
        return "<think>so</think>" + prompt.rpartition("<|im_start|>tool")[2].split()[0].partition("<")[0]
    number = re.search(r"Question (\d)", prompt)
    return "<think>go</think>\n" + call("sub" if number and number[1] == "2" else "add", '{"a": 4}')


def as_a_server(policy, prompts, opening):
    """Apply the chat template, and parse the policy's reasoning and calls, as an inference server does."""

    def respond(path, body):
        messages = json.loads(json.dumps(body["messages"]))
        for message in messages:
            for own in message.get("tool_calls", ()):
                own["function"]["arguments"] = json.loads(own["function"]["arguments"])
            if "reasoning_content" in message:
                message["content"] = f"<think>{message.pop('reasoning_content')}</think>{message['content']}"
        prompt = TOKENIZER.apply_chat_template(messages, body.get("tools"), tokenize=False, add_generation_prompt=True)
        prompts.append(prompt + opening)
        text = opening + policy(prompts[-1])
        if opening:
            return completion(text)
        thought, text = text.removeprefix("<think>").split("</think>")
        calls = [json.loads(own) for own in re.findall("<tool_call>(.*?)</tool_call>", text)]
        made = [calling(own["name"], json.dumps(own["arguments"])) for own in calls]
        return completion(None if made else text, reasoning_content=thought, tool_calls=made)

    return respond


def length_of(completions):
    """A reward in TRL's form."""
    return [len(own[-1]["content"]) / 100 for own in completions]


@pytest.mark.parametrize("kind", ["tags", "window", "tools", "agent", "streaming agent"])
def test_a_scripted_policy_plays_the_same_episodes_locally_and_through_a_url(kind, outside, tmp_path, monkeypatch):
    questions = write_rows(tmp_path, [{"question": f"Question {n}"} for n in range(4)], "val.jsonl")
    data = {"name": "dataset", "data": write_rows(tmp_path, [{"question": "Other"}]), "val_data": questions}
    env, policy, opening = {
        "tags": ({"name": Counting, "reward": length_of}, counting, "<think>"),
        "window": ({"name": Counting}, counting, "<think>"),
        "tools": (data | {"tools": [add], "reward": {"five": is_five, "length": length_of}}, checking, ""),
        "agent": ({"name": "agent", "run": agents.plain}, checking, ""),
        "streaming agent": ({"name": "agent", "run": agents.streaming}, checking, ""),
    }[kind]
    settings = {"eval": {"episodes": 4}, "rollout": {"max_turns": 3, "context_turns": 2 if kind == "window" else None}}
    prompts = []
    remote = outside(as_a_server(policy, prompts, opening), env, samples=2, **settings)

    model = save_model(tmp_path / "model", random_model())
    TOKENIZER.save_pretrained(model)
    engine = agents.Responder(lambda prompt: policy(prompt) + END)
    monkeypatch.setattr("fastragen.startup.assembly._native_engine", lambda *_: engine)
    local = fastragen.evaluate({"model": {"name": model}, "env": env, "output_dir": tmp_path / "local"} | settings, 2)

    def essence(episode):
        turns = [
            [*map(turn.get, TURN_FIELDS), opening and turn["reply"], [own | {"seconds": 0} for own in turn["calls"]]]
            for turn in episode["turns"]
        ]
        return [*map(episode.get, EPISODE_FIELDS), turns]

    assert sorted(prompts) == sorted(TOKENIZER.decode(request.prompt) for request in engine.requests)
    assert list(map(essence, remote.episodes)) == list(map(essence, read_lines(f"{local['folder']}/episodes.jsonl")))
    shared = [key for key in local if not re.search("model|folder|_tokens|seconds|shared_prompt|sequences", key)]
    assert {key: remote.summary[key] for key in shared} == {key: local[key] for key in shared}
    assert local["success"] > 0 and local["val/turns"] > 1


def test_the_command_sends_the_settings_and_saves_only_what_is_true(serve, tmp_path, capsys):
    server = serve(lambda *_: completion("<think>hm</think><answer>Up</answer>", usage=(90, 7)))
    settings = "eval.episodes=2 eval.top_k=5 rollout.max_turns=2 rollout.max_tokens=50 rollout.think_budget=9"
    settings += f" rollout.template.effort=low rollout.tensor_parallel=2 model.name=big output_dir={tmp_path}"
    assert main(["eval", "sokoban", "--base-url", f"{server.url}/v1", *settings.split(), "--samples=2"]) == 0
    printed = capsys.readouterr()
    assert f"big at {server.url}/v1 on 2 validation tasks × 2" in printed.out
    assert "rollout.think_budget is not followed" in printed.err and "samples are all the same" in printed.err
    assert {(path, key) for path, _, key in server.requests} == {("/v1/chat/completions", f"Bearer {KEY}")}
    bodies = [body for _, body, _ in server.requests]
    assert len({body.pop("seed") for body in bodies}) == len(bodies) == 8
    options = {"model": "big", "temperature": 0.5, "top_p": 1, "top_k": 5, "max_tokens": 50, "messages": None}
    assert all(body | {"messages": None} == options | {"chat_template_kwargs": {"effort": "low"}} for body in bodies)

    folder = tmp_path / "eval/001"
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["version"], summary["not_followed"]) == (1, ["rollout.think_budget"])
    assert summary["val/sampled_tokens"] == 14 and "val/reasoning_tokens" not in summary
    episode = read_lines(folder / "episodes.jsonl")[0]
    assert episode["tokens"] == episode["sampled"] == episode["logprobs"] == []
    assert episode["turns"][0]["usage"] == {"prompt_tokens": 90, "completion_tokens": 7}
    assert main(["show", str(folder)]) == 0
    assert "model │ hm</think><answer>Up</answer>" in (shown := capsys.readouterr().out)
    assert KEY not in "".join([*printed, shown, *(path.read_text() for path in folder.iterdir())])
    assert main(["diagnose", str(folder / "episodes.jsonl")]) == 2
    assert "outside model's episode" in capsys.readouterr().err


def test_a_warm_start_says_why_it_cannot_imitate_the_episodes(outside, make_config):
    folder = outside(lambda *_: completion(SEEN)).summary["folder"]
    with pytest.raises(UserError, match="outside model's episode"):
        fastragen.sft(make_config(sft={"data": f"{folder}/episodes.jsonl"}))


@pytest.mark.parametrize("usage", [None, (0, 0), ("many", None)])
def test_tokens_that_the_server_has_not_counted_are_not_reported(usage, outside, caplog):
    played = outside(lambda *_: completion(SEEN, usage=usage), rollout={"max_context": 100})
    assert played.summary["success"] == 1
    assert [key for key in played.summary if "tokens" in key] == []
    assert "not rollout.max_context" in caplog.text


@pytest.mark.parametrize(
    ("think", "answer", "actions"),
    [
        (True, completion("<answer>5</answer>"), ["5"]),
        (True, completion("so</think><answer>5</answer>"), ["5"]),
        (True, completion("<answer>5</answer>", reasoning="not <answer>4</answer>"), ["5"]),
        (True, completion(SEEN, reasoning_content="hm"), ["5"]),
        (True, completion([{"type": "text", "text": SEEN}]), ["5"]),
        (True, completion("<think>perhaps <answer>5</answer>", "length"), []),
        (True, completion(None, "length", reasoning="perhaps <answer>5</answer>"), []),
        (True, completion(None, refusal="No."), []),
        (True, completion("5"), []),
        (False, completion("5"), ["5"]),
        (False, completion("<think><answer>4</answer></think>It is <answer>5</answer>."), ["5"]),
        (False, completion(None, "length", reasoning="5"), []),
    ],
)
def test_an_answer_is_found_wherever_the_server_puts_the_reasoning(think, answer, actions, outside):
    played = outside(lambda *_: answer, rollout={"think": think, "max_turns": 1})
    assert played.episodes[0]["turns"][0]["actions"] == actions
    assert played.summary["val/cut_off_turns"] == (answer[1]["choices"][0]["finish_reason"] == "length")


def test_calls_go_back_with_their_ids_and_a_malformed_one_is_the_models_fault(outside):
    signed = calling("add", {"a": 1}, id=None, extra_content={"signature": "s"})
    first = completion("", tool_calls=[calling("add", '{"a": '), signed], reasoning="hm")
    played = outside(in_turn(first, completion("5")), {"tools": [add]})
    _, reply, *results = played.sent[1]["messages"]
    assert [own["function"]["arguments"] for own in reply["tool_calls"]] == ["{}", '{"a": 1}']
    assert [own["id"] for own in reply["tool_calls"]] == [own["tool_call_id"] for own in results]
    assert (reply["reasoning"], reply["tool_calls"][1]["extra_content"]) == ("hm", {"signature": "s"})
    assert "cannot be read" in results[0]["content"] and results[1]["content"] == "2"
    assert (played.summary["val/tools/malformed_calls"], played.summary["success"]) == (1, 1)


def test_a_server_that_parses_no_calls_or_ignores_the_limit_is_pointed_out(outside, caplog):
    outside(lambda *_: completion(call("add"), usage=(10, 999)), {"tools": [add]})
    assert "needs a parser" in caplog.text and "999 tokens, over the limit of 400" in caplog.text


class Showing(Asking):
    def reset(self, *, seed, options):
        return ["What is this?", noise(0)], {}


def test_an_image_is_sent_and_saved(outside):
    played = outside(lambda *_: completion(SEEN), {"name": Showing})
    text, image = played.sent[0]["messages"][1]["content"]
    sent = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].removeprefix("data:image/png;base64,"))))
    assert (text["text"].strip(), sent.tobytes()) == ("What is this?", noise(0).tobytes())
    assert (Path(played.summary["folder"]) / played.episodes[0]["turns"][0]["parts"][1]["image"]).is_file()


@pytest.mark.parametrize(
    "fault",
    [
        refusal(429, "slow down"),
        refusal(503, "loading"),
        None,
        (200, {"error": {"code": 502}}),
        (200, b'{"choi', {"Content-Length": "100"}),
        completion("", "abort"),
    ],
)
def test_an_outage_costs_no_episode_and_no_turn(fault, outside, caplog):
    played = outside(in_turn(fault, fault, completion(SEEN)))
    assert (played.summary["success"], played.summary["val/turns"]) == (1, 1)
    assert played.sent == [played.sent[0]] * 3
    assert caplog.text.count("sent again") == 1


def test_retry_after_is_heeded_and_a_slow_reply_is_no_hung_task(outside):
    times, answers = [], in_turn((429, b"", {"Retry-After": "0.3"}), completion(SEEN))
    played = outside(lambda *_: times.append(time.monotonic()) or answers(), rollout={"env_timeout": 0.2})
    assert played.summary["success"] == 1 and times[1] - times[0] >= 0.3


@pytest.mark.parametrize("env", [{}, {"name": "agent", "run": agents.plain}])
def test_an_outage_that_lasts_gives_no_score(env, outside, tmp_path):
    respond = in_turn(*[completion(SEEN)] * 3, refusal(500, "broken"))
    with pytest.raises(RunError, match=r"broken.*no reply for 0\.2 s"):
        outside(respond, env, eval={"episodes": 4}, rollout={"outage_wait": 0.2})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (refusal(401, f"Incorrect key {KEY}"), "Incorrect key <secret-left-out>.*Check OPENAI_API_KEY"),
        (refusal(404, "No such model"), "No such model.*Check model.name"),
        (refusal(400, "temperature must be 1"), "temperature must be 1"),
        (refusal(429, "Pay up", "insufficient_quota"), "Pay up"),
        ((200, b"<html>"), "not a chat completion"),
        ((200, {"choices": []}), "not a chat completion"),
    ],
)
@pytest.mark.parametrize("env", [{}, {"name": "agent", "run": agents.plain}])
def test_a_mistake_fails_at_the_first_request(answer, cause, env, outside):
    with pytest.raises(UserError, match=cause):
        outside(lambda *_: answer, env, eval={"episodes": 9}, rollout={"max_active": 1})
    assert len(outside.server.requests) == 1


def test_a_redirect_is_not_followed(outside, serve):
    other = serve(lambda *_: completion(SEEN))
    with pytest.raises(UserError, match="redirect is not followed"):
        outside(lambda *_: (307, b"", {"Location": f"{other.url}/v1/chat/completions"}))
    assert other.requests == []


def test_a_bad_url_or_key_is_refused_without_quoting_a_secret(tmp_path, capsys, monkeypatch):
    def error(url, *more):
        assert main(["eval", "sokoban", "--base-url", url, "eval.episodes=1", f"output_dir={tmp_path}", *more]) == 2
        return capsys.readouterr().err

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert "Connection refused" in error(f"http://{host}/v1")
        assert "one process" in error(f"http://{host}/v1", "--nproc=2")
        assert all("must be one such as" in error(url) for url in (host, "", "http://127.0.0.1:x"))
        for url in (f"http://me:hunter2@{host}/v1", f"http://{host}/v1?k=hunter2"):
            assert "password or a query" in (message := error(url)) and "hunter2" not in message
        monkeypatch.setenv("OPENAI_API_KEY", "first\nhunter2")
        assert "line break" in (message := error(f"http://{host}/v1")) and "hunter2" not in message


def test_without_a_key_none_is_sent(outside, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(UserError, match="OPENAI_API_KEY is not set"):
        outside(lambda *_: refusal(401, "Who?"))
    assert outside.server.requests[0][2] is None


def test_only_options_that_change_nothing_are_dropped_for_a_server(outside):
    def strict(path, body):
        for name, hint in (("max_tokens", "Use max_completion_tokens."), ("seed", ""), ("top_p", "")):
            if name in body:
                return refusal(400, f"Unsupported parameter: {name}. {hint}")
        return completion(SEEN)

    played = outside(strict, eval={"episodes": 2}, rollout={"max_active": 1})
    assert (played.summary["success"], len(played.sent), played.sent[-1]["max_completion_tokens"]) == (1, 5, 400)
    with pytest.raises(UserError, match="top_p"):
        outside(strict, eval={"top_p": 0.9})


def test_a_reward_that_needs_token_ids_is_refused(outside):
    with pytest.raises(UserError, match="no token ids"):
        outside(None, {"reward": lambda completions, completion_ids: list(map(len, completion_ids))})


@pytest.mark.parametrize("env", [{}, {"name": "agent", "run": agents.plain}])
@pytest.mark.parametrize("filtered", [refusal(400, "No", "content_filter"), completion("", "content_filter")])
def test_a_filtered_reply_is_a_failed_episode(filtered, env, outside):
    played = outside(in_turn(filtered, completion("5")), env, eval={"episodes": 3}, rollout={"format": "chat"})
    assert (played.summary["val/failed_episodes"], played.summary["val/failed_agents"]) == (1, 0)
    assert sum("filter" in (episode["error"] or "") for episode in played.episodes) == 1


@pytest.mark.parametrize("whose", ["the server's", "the config's"])
@pytest.mark.parametrize(("context", "rewards", "is_cut_off"), [(60, [[1], [1]], False), (45, [[1], [-0.1]], True)])
def test_an_episode_ends_at_the_context_and_keeps_its_rewards(whose, context, rewards, is_cut_off, outside):
    def respond(path, body):
        """Prompts have 20, 40 and 60 tokens, and a whole reply has 10."""
        length, own = 10 * len(body["messages"]), context if whose == "the server's" else 1000
        if length + body.get("max_tokens", 1) > own:
            return refusal(400, f"This model's maximum context length is {own} tokens.")
        if (room := body.get("max_tokens", own - length)) < 10:
            return completion("<think>so", "length", (length, room))
        return completion("<think>so</think><answer>1</answer>", usage=(length, 10))

    rollout = {"max_tokens": 12, "max_context": context if whose == "the config's" else None}
    played = outside(respond, {"name": Adder}, rollout=rollout)
    (episode,) = played.episodes
    assert [turn["rewards"] for turn in episode["turns"]] == rewards
    assert (episode["error"], episode["turns"][-1]["is_cut_off"]) == (None, is_cut_off)
    assert played.summary["val/out_of_context"] == 1


def test_an_agent_meets_the_limits_that_it_has_in_training(outside):
    forever = completion("", tool_calls=[calling("add", '{"a": 1}')])
    env = {"name": "agent", "run": agents.plain, "limit_reward": -1}
    played = outside(lambda *_: forever, env, rollout={"max_turns": 3})
    assert (len(played.sent), played.episodes[0]["forfeit"], played.summary["val/reward"]) == (3, "no_answer", -1)
    played = outside(in_turn(forever, refusal(400, "Too long", "context_length_exceeded")), env)
    assert (played.episodes[0]["forfeit"], played.summary["val/out_of_context"]) == ("no_answer", 1)


def test_an_agent_may_use_the_responses_api_and_lower_the_limit_but_not_set_the_sampling(outside):
    def agent(row, endpoint):
        asking = agents.client_of(endpoint)
        first = asking.responses.create(model=endpoint.model, input="?", temperature=2, max_output_tokens=9)
        second = asking.chat.completions.create(model="", messages=agents.QUESTION, max_tokens=999, stop=" and")
        return (first.output_text, second.choices[0].message.content) == ("5 and 6", "5")

    played = outside(lambda *_: completion("5 and 6"), {"name": "agent", "run": agent})
    assert played.summary["success"] == 1
    assert [(body["temperature"], body["max_tokens"]) for body in played.sent] == [(0.5, 9), (0.5, 400)]


def test_an_agents_demands_on_a_reply_are_passed_on_from_either_makers_api(outside):
    schema, function = {"type": "integer"}, agents.TOOLS[0]["function"]
    as_integer = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": False}}
    tool = {"name": "add", "description": "Add.", "input_schema": function["parameters"], "strict": True}

    def agent(row, endpoint):
        ask = agents.client_of(endpoint).chat.completions.create
        choices = ask(model="", messages=agents.QUESTION, response_format=as_integer, n=2).choices
        options = {"tools": [tool], "tool_choice": {"type": "tool", "name": "add"}, "stream": True}
        events = agents.claude_of(endpoint).messages.create(model="", max_tokens=9, messages=agents.QUESTION, **options)
        return len(choices) == 2 and list(events)[-1].type == "message_stop"

    played = outside(lambda *_: completion("5"), {"name": "agent", "run": agent})
    first, second, forced = played.sent
    assert played.summary["success"] == 1 and first["seed"] != second["seed"]
    assert first["response_format"] == as_integer and '{"type": "integer"}' in first["messages"][0]["content"]
    assert forced["tool_choice"] == {"type": "function", "function": {"name": "add"}}
    assert forced["tools"][0]["function"]["strict"] and forced["parallel_tool_calls"] is False


def test_an_agent_gets_a_malformed_call_as_text_and_no_logprobs(outside):
    def agent(row, endpoint):
        options = {"model": "", "messages": agents.QUESTION, "tools": agents.TOOLS}
        ask = agents.client_of(endpoint).chat.completions.create
        with pytest.raises(Exception, match="need a local model"):
            ask(**options, logprobs=True)
        return "{a}" in ask(**options).choices[0].message.content

    played = outside(lambda *_: completion("", tool_calls=[calling("add", "{a}")]), {"name": "agent", "run": agent})
    assert played.summary["success"] == 1


def test_a_command_is_not_given_the_key(outside):
    program = f"""
import json, os, urllib.request as web
headers = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
body = json.dumps({{"messages": [{{"role": "user", "content": "?"}}]}}).encode()
web.urlopen(web.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)).read()
print(int(not any(value.startswith("{KEY[:9]}") for value in os.environ.values())))
"""
    played = outside(lambda *_: completion("5"), {"name": "agent", "command": [sys.executable, "-c", program]})
    assert played.summary["success"] == 1


def test_requests_run_side_by_side_up_to_max_active_even_if_an_agent_makes_more(outside):
    meeting, running, most = threading.Barrier(3, timeout=10), [], []

    def respond(*_):
        running.append(1)
        meeting.wait()
        time.sleep(0.05)
        most.append(len(running))
        running.pop()
        return completion(SEEN)

    def agent(row, endpoint):
        ask = agents.client_of(endpoint).chat.completions.create
        with ThreadPoolExecutor(6) as pool:
            return len(list(pool.map(lambda _: ask(model="", messages=agents.QUESTION), range(6)))) == 6

    assert outside(respond, eval={"episodes": 6}, rollout={"max_active": 3}).summary["success"] == 1
    assert outside(respond, {"name": "agent", "run": agent}, rollout={"max_active": 3}).summary["val/turns"] == 6
    assert max(most) == 3
