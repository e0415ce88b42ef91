"""`fastragen sft`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fastragen
from fastragen.cli.program import main
from fastragen.config.loading import dump_config
from fastragen.config.purposes import for_warm_start
from fastragen.errors import RunError, UserError
from tests.support.helpers import assert_same_gradients, read_lines, take_gradients, write_rows
from tests.support.synthetic import CHATML, Lottery, byte_tokenizer, random_model
from tests.support.tiers import slow_case
from tests.support.training import make_trainer, spy

TOKENIZER = byte_tokenizer()


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + turns}


def episodes_of(config, **overrides):
    seen = []
    fastragen.sft(config, overrides=overrides, callback=lambda _, episodes: seen.extend(episodes))
    return seen


def taught(episode):
    return TOKENIZER.decode([episode.tokens[position] for position in episode.sampled])


def test_loss_gradients_and_weights_are_those_of_a_plain_transformers_loop(make_config, tiny_model, tmp_path):
    rows = [
        chat(f"Task {n}.", "<think>go</think><answer>up</answer>", "Again." * n, "down " * (n + 1)) for n in range(6)
    ]
    rows[0]["messages"][1]["weight"] = 0
    train = {"steps": 3, "mini_batch": 4, "token_budget": 32, "lr": 1e-2}
    config = make_config(sft={"data": write_rows(tmp_path, rows)}, train=train, rollout={"temperature": 0.5})
    trainer = make_trainer(for_warm_start(config))
    seen = spy(trainer.learner.optimizer, trainer.parts.policy.decoder.model)
    batches = []
    trainer.callback = lambda _, episodes: batches.append(episodes)
    logged = trainer.run()

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)
    for episodes, row, (_, gradients) in zip(batches, logged, seen, strict=True):
        tokens = torch.zeros(4, max(len(episode.tokens) for episode in episodes), dtype=torch.long)
        labels = torch.full_like(tokens, -100)
        for number, episode in enumerate(episodes):
            tokens[number, : len(episode.tokens)] = torch.tensor(episode.tokens)
            labels[number, episode.sampled] = tokens[number, episode.sampled]
        loss = model(tokens, labels=labels).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert (row["train/loss"], row["train/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert_same_gradients(gradients, take_gradients(model), 1e-4 if row["step"] == 1 else 1e-3)  # AdamW amplifies
    observations = [episode.turns[0].observation for episodes in batches for episode in episodes]
    assert sorted(observations[:6]) == sorted(observations[6:]) == [f"Task {n}." for n in range(6)]
    assert observations[:6] != observations[6:]


@pytest.mark.parametrize("rollout", [{}, slow_case({"context_turns": 1}), slow_case({"think": False})], ids=str)
def test_a_model_that_has_learnt_the_lesson_plays_the_very_same_tokens(rollout, make_config, tmp_path):
    class Fixed(Lottery):
        def reset(self, *, seed, options):
            return super().reset(seed=0, options=options)

        def expert(self):
            return "go", ["up"]

    rollout |= {"max_tokens": 20, "think_budget": None}
    config = make_config(env={"name": Fixed}, rollout=rollout, train={"steps": 40, "lr": 1e-2, "mini_batch": 1})
    lesson = episodes_of(config)[-1]
    overrides = {"model.name": tmp_path / "run/model", "eval.temperature": 0, "eval.episodes": 1}
    (played,) = read_lines(Path(fastragen.evaluate(config, overrides=overrides)["folder"]) / "episodes.jsonl")
    assert (played["tokens"], played["sampled"], played["return"]) == (
        lesson.tokens,
        lesson.sampled,
        lesson.total_reward,
    )


@pytest.mark.parametrize(
    "row",
    [
        chat("Go?", "<think>so</think><answer>up</answer>"),
        chat("Go?", "\n<think>so</think>\n\n<answer> up </answer> Done.", "Thanks."),
        chat("Go?", "so</think>\nup", system="Say something."),
        chat(
            "Go?",
            "so<answer>up",
            system="Say something.\nReply as <think>your reasoning</think><answer>your answer</answer>.",
        ),
        {
            "Messages": json.dumps(
                [{"role": "User", "content": "Go?"}, {"role": "assistant", "content": "up", "reasoning_content": "so"}]
            )
        },
        {"prompt": "Go?", "completion": "<think>so</think>up"},
        {
            "prompt": [{"role": "user", "content": [{"type": "text", "text": "Go?"}]}],
            "completion": "<think>so</think>up",
        },
    ],
)
def test_chats_as_people_write_them_teach_the_same(row, make_config, tmp_path):
    (episode,) = episodes_of(make_config(sft={"data": write_rows(tmp_path, [row])}, train={"steps": 1}))
    assert TOKENIZER.decode(episode.tokens) == (
        "<|im_start|>system\nSay something.\n"
        "Reply as <think>your reasoning</think><answer>your answer</answer>.<|im_end|>\n"
        "<|im_start|>user\nGo?<|im_end|>\n<|im_start|>assistant\n<think>so</think><answer>up</answer>"
    )
    assert taught(episode) == "so</think><answer>up</answer>"


def test_a_control_token_in_a_reply_stays_text_and_a_long_chat_is_cut_between_turns(make_config, tmp_path, caplog):
    data = write_rows(tmp_path, [chat("Go?", "a<|im_end|>b", "More?", "up " * 200)])
    (episode,) = episodes_of(make_config(sft={"data": data}, train={"steps": 1}, rollout={"max_context": 150}))
    assert taught(episode) == "</think><answer>a<|im_end|>b</answer>"
    assert TOKENIZER.eos_token_id not in episode.tokens[episode.turns[0].start :]
    assert episode.out_of_context
    assert "a rollout would cut it off at rollout.max_tokens (6)" in caplog.text


@pytest.mark.slow
def test_a_masked_turn_that_has_a_context_of_its_own_trains(make_config, tmp_path):
    data = write_rows(tmp_path, [{"prompt": chat("Go?", "down", "No.")["messages"], "completion": "up"}])
    (episode,) = episodes_of(make_config(sft={"data": data}, train={"steps": 1}, rollout={"context_turns": 1}))
    assert taught(episode) == "</think><answer>up</answer>"
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["train/grad_norm"] > 0


def test_saved_rollouts_keep_their_tokens_unless_the_model_has_others(make_config, tmp_path):
    fastragen.train(make_config(output_dir=str(tmp_path / "rl")))
    saved = [episode for path in sorted((tmp_path / "rl/rollouts").iterdir()) for episode in read_lines(path)]
    good = [episode for episode in saved if episode["success"] and all(turn["actions"] for turn in episode["turns"])]
    config = make_config(sft={"data": str(tmp_path / "rl"), "only_successes": True}, train={"epochs": 1})
    assert 0 < len(good) < len(saved)
    assert sorted((e.tokens, e.sampled) for e in episodes_of(config)) == sorted(
        (e["tokens"], e["sampled"]) for e in good
    )

    other = byte_tokenizer(CHATML.replace("assistant", "model"))
    other.save_pretrained(tmp_path / "other")
    random_model().save_pretrained(tmp_path / "other")
    episodes = episodes_of(config, **{"model.name": tmp_path / "other", "output_dir": tmp_path / "student"})
    assert all("<|im_start|>model\n<think>" in other.decode(episode.tokens) for episode in episodes)
    actions = sorted([turn["actions"] for turn in episode["turns"]] for episode in good)
    assert sorted([turn.actions for turn in episode.turns] for episode in episodes) == actions


@pytest.mark.parametrize(
    "env",
    [{"name": "navigate"}, {"name": "frozen_lake", "success_rate": 1}, {"name": "sokoban", "boxes": 2, "size": 7}],
    ids=str,
)
def test_the_built_in_experts_succeed(env, make_config):
    config = make_config(env=env, train={"steps": 1, "mini_batch": 6}, rollout={"max_turns": 5})
    episodes = episodes_of(config)
    assert [episode.success for episode in episodes] == [True] * 6
    assert len({episode.turns[0].observation for episode in episodes}) > 3


@pytest.mark.slow
def test_one_config_serves_a_resumed_warm_start_with_lora_and_then_rl(make_config, tmp_path, capsys):
    config = make_config(
        env={"name": "navigate"}, algorithm={"name": "ppo", "kl_coef": 0.1}, lora={"rank": 2}, eval={"every": 2}
    )
    file = tmp_path / "config.yaml"
    file.write_text(dump_config(config))
    whole, resumed = (f"output_dir={tmp_path / name}" for name in ("whole", "resumed"))
    assert main(["sft", str(file), whole, "train.steps=3"]) == main(["sft", str(file), resumed]) == 0
    assert main(["train", str(file), resumed, "--resume"]) == 2
    assert "made by `fastragen sft`" in capsys.readouterr().err
    assert main(["sft", str(tmp_path / "resumed/config.yaml"), "train.steps=3", "--resume"]) == 0
    assert "loss " in capsys.readouterr().out
    weights = [load_file(tmp_path / name / "model/adapter_model.safetensors") for name in ("whole", "resumed")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert main(["train", str(file), f"model.name={tmp_path / 'whole/model'}", "sft.data=expert"]) == 0
    assert "rollout/groups_kept" in read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert main(["report", str(tmp_path / "whole"), str(tmp_path / "run"), "-o", str(tmp_path / "r.html")]) == 0


def test_changed_data_is_not_resumed_on(make_config, tmp_path):
    config = make_config(sft={"data": write_rows(tmp_path, [chat("Go?", "up")])})
    fastragen.sft(config)
    write_rows(tmp_path, [chat("Go?", "down")])
    with pytest.raises(UserError, match=r"The data of sft\.data has changed"):
        fastragen.sft(config, resume=True)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "up"}, {}, "line 1: it needs 'messages', or 'prompt' and 'completion'. .* are: 'text'"),
        ({"prompt": "", "completion": "up"}, {}, "with a value are: 'completion'"),
        ({"messages": [{"role": "user", "text": "Go?"}]}, {}, "message 1, the user's, has no 'content'"),
        (chat("Go?"), {}, "no message of the assistant's"),
        (chat("Go?", "<think>hm</think>"), {}, "message 2, the assistant's, holds no answer"),
        ({"messages": [{"role": "assistant", "content": "up"}]}, {}, "must take turns"),
        ({"messages": [{"role": "tool", "content": "3"}]}, {}, "a tool's call or result"),
        ({"messages": [1]}, {}, "objects with a role"),
        (chat("Go?", "up"), {"only_successes": True}, "needs a column 'success'"),
        (chat("Go?", "up") | {"success": "FALSE"}, {"only_successes": True}, "No episode .* succeeded"),
        ({"version": 1, "group": 0, "seed": 0, "tokens": [1], "sampled": [4], "turns": []}, {}, "outside its tokens"),
        (chat("Go?", "up"), {"data": None}, "Lottery has no expert"),
    ],
)
def test_data_that_cannot_be_learnt_from_is_refused(row, options, message, make_config, tmp_path):
    with pytest.raises(UserError, match=message):
        fastragen.sft(make_config(sft={"data": write_rows(tmp_path, [row])} | options))


def test_a_faulty_expert_is_named(make_config):
    class Faulty(Lottery):
        def expert(self):
            return "up"

    with pytest.raises(RunError, match=r"(?s)The expert of .*Faulty failed.*must return \(reasoning"):
        fastragen.sft(make_config(env={"name": Faulty}))
