"""Tool calls through every command: a tiny model is taught one by `sft`, and then makes it."""

import io
import json
import sys

import pytest
from datasets import Dataset
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import fastragen
from fastragen.cli.program import main
from fastragen.config.loading import dump_config, load_config
from fastragen.errors import UserError
from tests.support.chat import END, TEMPLATE, add, call, echo
from tests.support.helpers import read_lines, write_rows
from tests.support.jobs import run
from tests.support.synthetic import random_model, save_model

ASKED = call("add", '{"a": 4}')
MADE = {"type": "function", "function": {"name": "add", "arguments": '{"a": 4}'}}
LESSON = [
    {"role": "user", "content": "2 + 3?"},
    {"role": "assistant", "content": "<think>go</think>", "tool_calls": [MADE]},
    {"role": "tool", "content": 5},
    {"role": "assistant", "content": "5"},
]


def by_position(completions, **_):
    """Varies in a group, however well the lesson has been learnt."""
    return list(range(len(completions)))


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """The config of a model that has learnt the lesson, and the episode that it was taught."""
    folder = tmp_path_factory.mktemp("taught")
    settings = {
        "model": {
            "name": save_model(folder / "model", random_model(initializer_range=0.05)),
            "chat_template": TEMPLATE,
        },
        "env": {
            "name": "tests.support.chat:Asking",
            "tools": ["tests.support.chat:add"],
            "reward": {"place": {"function": "tests.test_tool_use:by_position", "weight": 0.5}},
        },
        "rollout": {"prompts": 3, "group_size": 2, "max_turns": 2, "max_tokens": 80, "temperature": 0.1},
        "train": {"steps": 150, "lr": 1e-2},
        "eval": {"every": 0, "episodes": 2, "temperature": 0},
        "collapse": {"every": 1, "samples": 4},
        "checkpoint": {"every": 150},
        "sft": {"data": write_rows(folder, [{"messages": LESSON}])},
        "output_dir": folder / "sft",
    }
    seen = []
    warm = fastragen.sft(settings, callback=lambda _, episodes: seen.extend(episodes))
    settings |= {"model": {"name": str(warm.model_dir)}, "train": {"steps": 2}, "output_dir": str(folder / "rl")}
    (folder / "rl.json").write_text(json.dumps(settings))
    return load_config(str(folder / "rl.json")), seen[0]


@pytest.fixture(scope="module")
def trained(taught):
    return fastragen.train(taught[0], overrides={"eval.every": 2}).model_dir.parent


def test_the_model_samples_the_very_tokens_that_it_was_taught(taught, trained):
    lesson = taught[1]
    tokenizer = AutoTokenizer.from_pretrained(trained / "model")
    assert tokenizer.chat_template == TEMPLATE.read_text()
    assert tokenizer.decode([lesson.tokens[at] for at in lesson.sampled]) == f"<think>go</think>{ASKED}{END}5{END}"
    for episode in read_lines(trained / "rollouts/train_000001.jsonl"):
        assert (episode["tokens"], episode["sampled"]) == (lesson.tokens, lesson.sampled)
    row = read_lines(trained / "metrics.jsonl")[1]
    assert (row["train/tools/add/calls"], row["train/rewards/place"], row["train/reward"]) == (1, 0.5, 1.25)
    assert row["train/updates"] == 1 and row["rollout/logprob_gap"] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"algorithm.name": "ppo", "lora.rank": 2}, {"algorithm.advantage": "gigpo"}], ids=str
)
def test_it_works_with_other_algorithms(taught, tmp_path, changes):
    row = fastragen.train(taught[0], overrides=changes | {"output_dir": tmp_path / "run"}).metrics[-1]
    assert (row["train/tools/add/calls"], row["train/success"], row["train/updates"]) == (1, 1, 1)


@pytest.mark.slow
def test_two_ranks_give_the_rewards_of_one_and_resume(taught, trained, tmp_path):
    config = taught[0].model_copy(update={"output_dir": str(tmp_path / "run")})
    run(config, "train.steps=1", ranks=2)
    run(config, "--resume", ranks=2)
    for name in ("train_000001.jsonl", "train_000002.jsonl"):
        two, one = (read_lines(folder / "rollouts" / name) for folder in (tmp_path / "run", trained))
        assert [(e["tokens"], e["return"]) for e in two] == [(e["tokens"], e["return"]) for e in one]


def test_eval_show_diagnose_and_export(taught, trained, tmp_path, capsys):
    assert main(["eval", str(trained / "config.yaml"), f"output_dir={tmp_path}"]) == 0
    assert "tools/add/calls  1\n" in capsys.readouterr().out
    assert main(["show", str(trained), "--limit", "1"]) == 0
    assert capsys.readouterr().out.splitlines()[1:6] == [
        "  task │ 2 + 3?",
        f" model │ <think>go</think>{ASKED}",
        "  tool │ add(a=4) → 5",
        " model │ 5",
        "reward │ 1",
    ]
    assert main(["diagnose", str(trained), "--model", str(trained / "model"), "--turns", "all"]) == 0
    checkpoint = next((trained.parent / "sft/checkpoints").glob("step_*"))
    assert main(["export", str(checkpoint), str(tmp_path / "exported")]) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "exported").chat_template == TEMPLATE.read_text()


def test_play_takes_a_call_as_python_or_in_the_models_syntax(taught, tmp_path, monkeypatch, capsys):
    (tmp_path / "config.yaml").write_text(dump_config(taught[0]))
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"add(4)\n{call('add')}\n5\n"))
    assert main(["play", str(tmp_path / "config.yaml"), "rollout.max_turns=3"]) == 0
    shown = capsys.readouterr().out
    assert f"sent as {ASKED}{END}" in shown and f"tool\n5{END}" in shown and "a: Field required" in shown
    assert shown.endswith("── reward 1\n── place gave 0\n── return 1, success\n")


def test_saved_calls_are_imitated_as_they_are_or_in_another_template(taught, trained, tmp_path):
    other = tmp_path / "other.jinja"
    other.write_text(TEMPLATE.read_text().replace("You can call", "Call"))
    texts = []
    for name, template in (("same", TEMPLATE), ("other", other)):
        seen = []
        changes = {
            "sft.data": trained,
            "model.chat_template": template,
            "train.steps": 1,
            "output_dir": tmp_path / name,
        }
        fastragen.sft(taught[0], overrides=changes, callback=lambda _, episodes, seen=seen: seen.extend(episodes))
        texts.append(AutoTokenizer.from_pretrained(trained / "model").decode(seen[0].tokens))
        assert seen[0].turns[0].calls[0].result == "5"
    assert texts[1] == texts[0].replace("You can call", "Call") != texts[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [LESSON[0], LESSON[2]]}, "message 2 is a tool's result, but no call is waiting"),
        ({"messages": LESSON, "tools": ["add"]}, "'tools' must list the tools' JSON schemas"),
    ],
)
def test_chats_that_cannot_be_taught(taught, tmp_path, row, message):
    with pytest.raises(UserError, match=f"line 1: {message}"):
        fastragen.sft(taught[0], overrides={"sft.data": write_rows(tmp_path, [row]), "output_dir": tmp_path / "run"})


def test_a_rows_own_tools_take_the_place_of_the_tasks(taught, tmp_path):
    schema = {"name": "add", "description": "Of the row.", "parameters": {"type": "object", "properties": {}}}
    data = write_rows(tmp_path, [{"messages": LESSON, "tools": json.dumps([schema])}])
    seen = []
    changes = {"sft.data": data, "train.steps": 1, "output_dir": tmp_path / "run"}
    fastragen.sft(taught[0], overrides=changes, callback=lambda _, episodes: seen.extend(episodes))
    assert seen[0].tools == [{"type": "function", "function": schema}]
    assert add.__doc__[:8] not in AutoTokenizer.from_pretrained(taught[0].model.name).decode(seen[0].tokens)


def test_parquet_with_two_tools_and_results_out_of_order(taught, tmp_path):
    schemas = [get_json_schema(add), get_json_schema(echo)]
    functions = [{"name": "add", "arguments": {"a": 1}}, {"name": "echo", "arguments": {"text": "hi"}}]
    messages = [
        LESSON[0],
        {"role": "assistant", "tool_calls": [{"id": own["name"], "function": own} for own in functions]},
        {"role": "tool", "tool_call_id": "echo", "content": "hi"},
        {"role": "tool", "tool_call_id": "add", "content": "2"},
        {"role": "user", "content": "So?"},
        LESSON[3],
    ]
    Dataset.from_list([{"messages": messages, "tools": schemas}]).to_parquet(tmp_path / "chats.parquet")
    seen = []
    changes = {"sft.data": tmp_path / "chats.parquet", "train.steps": 1, "output_dir": tmp_path / "run"}
    fastragen.sft(taught[0], overrides=changes, callback=lambda _, episodes: seen.extend(episodes))
    assert seen[0].tools == schemas
    assert [(own.name, own.result) for own in seen[0].turns[0].calls] == [("add", "2"), ("echo", "hi")]
    text = AutoTokenizer.from_pretrained(taught[0].model.name).decode(seen[0].tokens)
    assert f"tool\nhi{END}\n<|im_start|>user\nSo?" in text
