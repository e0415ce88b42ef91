"""What the model is shown: the last turns only, no reasoning, no chat template, and several tasks."""

import json
from collections import Counter

import pytest
import torch

from fastragen import collapse_metrics
from fastragen.config.schema import EnvConfig
from fastragen.envs.task.mixture import Mixture
from fastragen.rollout.formats.tags import tag_template
from tests.support.helpers import read_lines
from tests.support.scripted import CHAT, ScriptedEngine, play, spelled
from tests.support.synthetic import CHATML, byte_tokenizer, random_model, save_model
from tests.support.training import assert_really_trained, train

REPLIES = [f"r{n}</think><answer>{n}</answer>" for n in range(1, 5)]


@pytest.mark.parametrize("window", [1, 2, 3, 9])
def test_each_turn_sees_the_last_turns_and_is_trained_on_just_that(window):
    engine = ScriptedEngine(*REPLIES)
    (episode,) = play(engine, max_turns=4, context_turns=window)
    observations, trained = [turn.observation for turn in episode.turns], []
    for now, request in enumerate(engine.requests[0]):
        messages = [{"role": "system", "content": "?"}]
        for turn in range(max(0, now - window + 1), now + 1):
            messages += [{"role": "user", "content": observations[turn]}]
            messages += [{"role": "assistant", "content": f"<think>{REPLIES[turn]}"}] * (turn < now)
        expected = CHAT.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + "<think>"
        assert CHAT.decode(request.prompt).partition("<|im_end|>")[2] == expected.partition("<|im_end|>")[2]
        assert CHAT.decode(request.prompt).startswith("<|im_start|>system\nAdd.")
        trained += [request.prompt + spelled(REPLIES[now])[: n + 1] for n in range(len(spelled(REPLIES[now])))]
    assert [tokens[: i + 1] for tokens, sampled in episode.sequences() for i in sampled] == trained
    assert len(episode.sequences()) == max(1, 5 - window)


def test_a_window_lets_an_episode_outlast_the_context():
    (whole,) = play(ScriptedEngine(*REPLIES), max_turns=9, context=250)
    (windowed,) = play(ScriptedEngine(*REPLIES), max_turns=9, context=250, context_turns=2)
    assert (whole.out_of_context, windowed.out_of_context, len(windowed.turns)) == (True, False, 9)


@pytest.mark.slow
def test_training_and_mi_under_a_window(make_config, tmp_path):
    rollout = {"max_turns": 4, "context_turns": 2, "max_context": 230}
    config = make_config(
        rollout=rollout, algorithm={"name": "ppo", "credit": "turn"}, collapse={"every": 1, "samples": 8}
    )
    rows = train(config)
    assert_really_trained(config, rows)
    assert rows[0]["train/turns"] == 4
    matrix = json.loads((tmp_path / "run/mi/collapse_trajectory_sample_000001.json").read_text())
    sampled_with = torch.tensor([
        sum(p for i, p in zip(e["sampled"], e["logprobs"], strict=True) if turn["start"] <= i < turn["reasoning_end"])
        for e in read_lines(tmp_path / "run/rollouts/train_000001.jsonl")
        for turn in e["turns"]
    ])  # fmt: skip
    assert all((sampled_with - score).abs().min() < 1e-4 for score in torch.tensor(matrix["scores"]).diagonal())


def test_with_think_off_the_prompt_opens_the_answer():
    engine, chat = ScriptedEngine("1 || 2</answer>", "3333333333333333"), tag_template(byte_tokenizer(), think=False)
    (episode,) = play(engine, chat=chat, think=False, max_tokens=15)
    assert "<think>" not in chat.decode(episode.tokens)
    assert all(chat.decode(request.prompt).endswith("assistant\n<answer>") for request in engine.requests[0])
    assert [(turn.actions, turn.reasoning_end - turn.start) for turn in episode.turns] == [
        (["1", "2"], 0),
        (["3" * 15], 0),
    ]
    assert len(episode.sampled) == 30


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("<think>{{ '\n' }}", "<think>\n</think><answer>"),
        ("{% if enable_thinking is false %}<think></think>{% endif %}", "<think></think><answer>"),
    ],
)
def test_with_think_off_a_reasoning_models_template_is_closed(ending, expected):
    chat = tag_template(byte_tokenizer(CHATML + ending), think=False)
    assert chat.decode(chat.opening("A", "B")).endswith(f"assistant\n{expected}")


def test_a_base_model_with_no_chat_template_trains(make_config, tmp_path):
    folder = save_model(tmp_path / "base", random_model())
    (tmp_path / "base/chat_template.jinja").unlink()
    config = make_config(model={"name": folder}, collapse={"every": 1})
    assert_really_trained(config, train(config))
    text = CHAT.decode(read_lines(tmp_path / "run/rollouts/train_000001.jsonl")[0]["tokens"])
    assert (text.startswith("System: "), text.count("\n\nAssistant: <think>")) == (True, 2)


def test_a_mixture_keeps_its_proportions_and_walks_each_tasks_seeds():
    mixture = Mixture(EnvConfig(name="mixture", tasks={"a": None, "b": None}, weights={"a": 30, "b": 10}))
    draws = [mixture.draw(number) for number in range(100)]
    assert all(Counter(label for label, _ in draws[i : i + 4]) == {"a": 3, "b": 1} for i in range(0, 100, 4))
    assert [seed for label, seed in draws if label == "b"] == list(range(25))


def test_a_mixture_has_metrics_for_each_task(make_config, tmp_path):
    tasks = {"navigate": {"size": 4}, "luck": {"name": "tests.support.synthetic:Lottery"}}
    config = make_config(
        env={"name": "mixture", "tasks": tasks, "weights": {"luck": 2}},
        rollout={"prompts": 6},
        eval={"every": 2, "episodes": 6},
        collapse={"every": 1, "samples": 24},
    )
    rows = train(config)
    assert_really_trained(config, rows)
    for split, row, counts in (("val", rows[0], (2, 4)), ("train", rows[1], (8, 16))):
        episodes = read_lines(tmp_path / f"run/rollouts/{split}_{row['step']:06d}.jsonl")
        for label, count, text in zip(tasks, counts, ("You are at", "Task"), strict=True):
            own = [e for e in episodes if e["task"] == label]
            assert row[f"{split}/{label}/episodes"] == len(own) == count
            assert row[f"{split}/{label}/reward"] == pytest.approx(sum(e["return"] for e in own) / count)
            assert all(e["turns"][0]["observation"].startswith(text) for e in own)
    matrix = json.loads((tmp_path / "run/mi/collapse_first_turn_sample_000001.json").read_text())
    columns = sorted({e["group"] for e in own})
    inside = [row for row, column in enumerate(matrix["source"]) if column in columns]
    expected = collapse_metrics(
        torch.tensor(matrix["scores"])[inside][:, columns],
        [columns.index(matrix["source"][row]) for row in inside],
        [matrix["lengths"][row] for row in inside],
    )
    assert {key: rows[1][f"collapse_first_turn_sample/luck/{key}"] for key in expected} == pytest.approx(expected)
