"""Inputs on which release 1fbdb0a gave a wrong result, each as it was reported. Their relatives are tested by topic."""

import json

import pytest

from fastragen.config.schema import EnvConfig
from fastragen.envs.task.registry import load_task
from tests.rollout.test_real_tool_templates import tokenizer_with
from tests.support.agents import QUESTION, Responder, client_of, outcome
from tests.support.chat import END, TOKENIZER, play_chat, returns_for
from tests.support.helpers import ROOT, read_lines, write_rows
from tests.support.lessons import learnt, lessons
from tests.support.vision import noise

CASES = {case["name"]: case for case in read_lines(ROOT / "tests/cases/reported_faults.jsonl")}


def cases(prefix, having):
    chosen = {name: case for name, case in CASES.items() if name.startswith(prefix) and having in case}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


def verl_rows(folder, result):
    rows = [
        {"prompt": [{"role": "user", "content": f"Question {n}?"}], "reward_model": {"ground_truth": result}}
        for n in range(4)
    ]
    return write_rows(folder, rows)


def played(reply, env):
    return play_chat([reply + END], env, format="chat", max_turns=1, max_tokens=4000)[0].total_reward


@cases("math", "result")
def test_math(case, tmp_path):
    env = {"name": "math", "data": verl_rows(tmp_path, case["result"])}
    assert [played(case[reply], env) for reply in ("right", "wrong")] == [1, 0]


def test_math_gives_its_images(tmp_path):
    row = CASES["math_drops_images"]["row"]
    rows = [row | {"images": [f"{n}.png"]} for n in range(4)]
    for n in range(4):
        noise(n).save(tmp_path / f"{n}.png")
    assert load_task(EnvConfig(name="math", data=write_rows(tmp_path, rows))).gives_images


@pytest.mark.slow
@cases("code", "row")
def test_code(case, tmp_path):
    asking = "question" if "question" in case["row"] else "prompt"
    rows = [case["row"] | {asking: f"# {n}\n{case['row'][asking]}"} for n in range(2)]
    env = {"name": "code", "data": write_rows(tmp_path, rows)}
    assert [played(case[reply], env) for reply in ("right", "wrong")] == [1, 0]


@cases("reward", "source")
def test_a_reward_function(case, tmp_path):
    (tmp_path / "reward.py").write_text(case["source"])
    env = {"name": "dataset", "data": verl_rows(tmp_path, "5"), "reward": f"{tmp_path}/reward.py:score"}
    assert returns_for("56", env) == [1, 0]


@cases("sft", "row")
def test_sft(case, tmp_path):
    (episode,) = lessons(tmp_path, [case["row"]])
    text = learnt(episode)
    assert text and all(part in text for part in case.get("learnt", ()))
    assert not any(part in text for part in case.get("not_learnt", ()))
    assert all(part in TOKENIZER.decode(episode.tokens) for part in case.get("shown", ()))
    if "marker" in case:
        sampled = [episode.tokens[position] for position in episode.sampled]
        assert sampled.count(TOKENIZER.convert_tokens_to_ids(case["marker"])) == case["times"]


def message_for(reply, messages=QUESTION, **options):
    """Return what the openai client gets, and the episode."""

    def ask(endpoint):
        return client_of(endpoint).chat.completions.create(model="any", messages=messages, **options).choices[0].message

    return outcome(ask, Responder(lambda _: reply + END))


def test_a_reply_that_mentions_the_closing_tag():
    case = CASES["think_tag_mentioned"]
    assert message_for(case["reply"])[0].content == case["right"]


def test_a_call_whose_text_is_its_own_closing_tag():
    case = CASES["tool_tag_in_string"]
    (made,) = message_for(case["reply"], tools=[case["tool"]])[0].tool_calls
    assert json.loads(made.function.arguments) == case["right"]


def test_results_that_come_in_another_order():
    case = CASES["endpoint_result_order"]
    calls = [{"id": key, "type": "function", "function": {"name": "stock", "arguments": "{}"}} for key in case["keys"]]
    sent = [case["keys"][number] for number in case["sent_order"]]
    results = [{"role": "tool", "tool_call_id": key, "content": f"4 {key}"} for key in sent]
    _, episode = message_for("5", [*QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results])
    shown = TOKENIZER.decode(episode.tokens)
    assert sorted(sent, key=lambda key: shown.index(f"4 {key}")) == case["keys"]


@pytest.mark.peers
@cases("tool", "source")
def test_a_tool_gets_the_call_as_it_was_written(case, tmp_path):
    (tmp_path / "tools.py").write_text(case["source"])
    template, end = {"gemma": ("gemma4", "<|tool_response>"), "qwen_xml": ("qwen3_coder", "<|im_end|>")}[case["family"]]
    env = {"tools": f"{tmp_path}/tools.py:tool"}
    (episode,) = play_chat([case["reply"] + end], env, tokenizer_with(template), end_tokens=[end], max_turns=2)
    assert episode.turns[0].calls[0].result == case["right"]
