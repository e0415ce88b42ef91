"""Write a release's run of each kind into COMMIT/kinds. Run it as generate.py is, with that release's code."""

import json
import os
import sys
import tempfile
from pathlib import Path

import yaml
from generate import output_of, write_json

import fastragen
from tests.support import chat, synthetic, vision

CODE = '''import json
import urllib.request
import zlib


def add(a: int) -> int:
    """Add one.

    Args:
        a: A number
    """
    return a + 1


def by_position(completions, api_key=None, **columns):
    """Varies in a group, whatever the model says."""
    return [position % 2 for position in range(len(completions))]


def agent(row, endpoint):
    def ask(text):
        body = json.dumps({"model": endpoint.model, "messages": [{"role": "user", "content": text}]})
        headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body.encode(), headers)
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    return zlib.crc32((ask(row["question"]) + ask("Why?")).encode()) % 100 / 100
'''
STORED_KEY = "sk-as-a-release-stored-it"
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 4}'}}
LESSON = [
    {"role": "user", "content": "2 + 3?"},
    {"role": "assistant", "content": "<think>go</think>", "tool_calls": [CALL]},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": "5"},
]
DATASET = {"name": "dataset", "data": "rows.jsonl", "reward": "own.py:by_position"}
COMMON = {
    "model": {"name": "model"},
    "rollout": {"prompts": 2, "group_size": 2, "max_turns": 2, "max_tokens": 6},
    "train": {"steps": 2, "lr": 1e-4},
    "eval": {"every": 2, "episodes": 2},
    "collapse": {"every": 2, "samples": 4},
    "checkpoint": {"every": 2},
}
JUDGE = {"function": "own.py:by_position", "kwargs": {"api_key": STORED_KEY}, "weight": 0.5}
KINDS = {
    "chat": {"env": DATASET | {"reward": {"judge": JUDGE}}},
    "tool": {
        "env": DATASET | {"data": "sums.jsonl", "tools": ["own.py:add"]},
        "rollout": {"max_tokens": 60, "temperature": 0.1},
        "eval": {"temperature": 0.1},
    },
    "agent": {"env": {"name": "agent", "run": "own.py:agent", "data": "rows.jsonl", "limit_reward": -1}},
    "image": {"model": {"name": "seeing"}, "env": DATASET | {"data": "pictures.jsonl"}},
    "screened": {"env": DATASET, "rollout": {"group_size": 3}, "filter": {"screen": True, "pilots": 2}},
    "sft": {
        "env": DATASET | {"data": "sums.jsonl", "tools": ["own.py:add"]},
        "sft": {"data": "chats.jsonl"},
        "train": {"mini_batch": 2},
    },
}


def config_of(kind):
    own = KINDS[kind]
    return {name: COMMON.get(name, {}) | own.get(name, {}) for name in COMMON | own} | {"output_dir": kind}


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs():
    Path("own.py").write_text(CODE)
    Path("pictures").mkdir()
    for number in range(8):
        vision.noise(number, 8, 8).save(f"pictures/{number}.png")
    write_rows("rows.jsonl", [{"question": f"What is {number}?", "answer": str(number)} for number in range(20)])
    write_rows("sums.jsonl", [{"question": f"2 + {number}?", "answer": str(2 + number)} for number in range(10)])
    write_rows("pictures.jsonl", [{"question": f"Is it {n}?", "image": f"pictures/{n}.png"} for n in range(8)])
    write_rows("chats.jsonl", [{"messages": [{"role": "user", "content": f"{n} + 3?"}, *LESSON[1:]]} for n in (0, 1)])
    vision.save_vision_model("seeing", "idefics3", num_hidden_layers=1, hidden_size=8, intermediate_size=8, head_dim=4)


def write_model_that_calls_a_tool():
    with tempfile.TemporaryDirectory() as scratch:
        shape = {"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 24, "head_dim": 4}
        synthetic.random_model(initializer_range=0.05, tie_word_embeddings=True, **shape).save_pretrained(scratch)
        chat.tool_tokenizer().save_pretrained(scratch)
        lessons = {"model.name": scratch, "train.steps": 600, "train.lr": 1e-2, "eval.every": 0}
        lessons |= {"checkpoint.every": 0, "output_dir": f"{scratch}/run"}
        run = fastragen.sft(config_of("sft"), overrides=lessons)
        output_of("export", str(run.model_dir), "model")


if __name__ == "__main__":
    (folder := Path(sys.argv[1], "kinds")).mkdir()
    os.chdir(folder)
    write_inputs()
    write_model_that_calls_a_tool()
    for kind in KINDS:
        Path(f"{kind}.yaml").write_text(yaml.safe_dump(config_of(kind)))
        output_of("sft" if kind == "sft" else "train", f"{kind}.yaml")
    output_of("eval", "chat/config.yaml", "model.name=chat/model", "--samples=2")
    write_json("plan.json", json.loads(output_of("plan", "chat.yaml", "--gpus=2", "--gpu-memory=24", "--json")))
