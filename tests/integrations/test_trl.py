import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from fastragen import collapse_metrics
from fastragen.cli.program import main
from tests.support.helpers import assert_same_gradients, read_lines, require, run_on_two_ranks, take_gradients
from tests.support.monitoring import PREFIX, example, reading
from tests.support.reference import cell_by_cell, sequence_logprobs
from tests.support.trl_worker import make_trainer, right

pytestmark = pytest.mark.peers


@pytest.fixture
def trl():
    require("trl", "test-peers")
    from fastragen.integrations import trl

    return trl


def recorded(trainer):
    """Each generation's prompts and completions."""
    batches, generate = [], trainer._generate
    trainer._generate = lambda prompts: batches.append(generate(prompts)) or batches[-1]
    return batches


def weights(trainer):
    return {name: parameter.detach().clone() for name, parameter in trainer.model.named_parameters()}


@pytest.mark.parametrize("chat", [True, False])
def test_the_callback_and_diagnose_agree_with_the_sampling_model(chat, trl, topical, tmp_path, capsys):
    trainer = make_trainer(topical.folder, tmp_path, chat=chat, log_completions=True, temperature=0.7)
    batches = recorded(trainer)
    exec(example("CollapseCallback(trainer)"), {"trainer": trainer})
    trainer.train()
    (prompts, replies, *_), row = batches[0], trainer.state.log_history[0]
    scores = cell_by_cell(topical.model, prompts[::4], replies, temperature=0.7)
    expected = collapse_metrics(scores, [n // 4 for n in range(16)], list(map(len, replies)))
    assert {key: row[PREFIX + key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    capsys.readouterr()
    assert main(["diagnose", str(tmp_path), "--model", topical.folder, "--temperature", "0.7", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["format"], result["rollouts"], result["prompts"]) == ("TRL", 16, 4)
    assert (result["reward_mean"], result["groups_kept"]) == pytest.approx((row["reward"], row["rollout/groups_kept"]))
    assert result["retrieval_accuracy"] == pytest.approx(expected["retrieval_accuracy"], abs=0.13)
    assert not any("advantages" in note for note in result["notes"])


def test_the_callback_changes_nothing_and_survives_a_resume_under_lora(trl, topical, tmp_path):
    from peft import LoraConfig

    def build(watched, steps):
        torch.manual_seed(0)
        settings = {"max_steps": steps, "save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True}
        trainer = make_trainer(topical.folder, tmp_path / str(watched), peft_config=LoraConfig(), **settings)
        if watched:
            trainer.add_callback(trl.CollapseCallback(trainer, every=2))
        return trainer

    results = []
    for watched in (False, True):
        (trainer := build(watched, 2)).train()
        results.append(weights(trainer))
    assert all(torch.equal(weight, results[1][name]) for name, weight in results[0].items())
    (trainer := build(True, 4)).train(resume_from_checkpoint=True)
    assert [row["step"] for row in trainer.state.log_history if f"{PREFIX}mi_estimate" in row] == [1, 2, 4]
    assert "alarm/signal" in trainer.state.log_history[3]  # which takes three measurements


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_the_filter_gives_the_gradient_of_the_kept_groups_alone(loss_type, trl, topical, tmp_path):
    rewards, rows_run = [], []

    def reward(**columns):
        rewards.extend(right(**columns))
        return rewards

    trainer = make_trainer(topical.folder, tmp_path, reward=reward, loss_type=loss_type)
    batches, before, compute = recorded(trainer), weights(trainer), trainer._compute_loss
    trainer._compute_loss = lambda model, batch: rows_run.append(len(batch["advantages"])) or compute(model, batch)
    trl.add_snr_filter(trainer, strategy="top_k_abs", value=1)
    trainer.train()

    groups = torch.tensor(rewards).view(4, 4)
    best = groups.var(1).argmax()
    advantages = (groups[best] - groups[best].mean()) / (groups[best].std() + 1e-4)
    model, (prompts, replies) = AutoModelForCausalLM.from_pretrained(topical.folder), batches[0][:2]
    pairs = list(zip(prompts, replies, strict=True))[4 * best : 4 * best + 4]
    logprobs = [sequence_logprobs(model, x + z, range(len(x), len(x + z)))[0] for x, z in pairs]
    divisors = {"dapo": [sum(map(len, logprobs))] * 4, "grpo": [4 * len(x) for x in logprobs], "dr_grpo": [4 * 6] * 4}
    sum(-a * x.sum() / n for a, x, n in zip(advantages, logprobs, divisors[loss_type], strict=True)).backward()
    steps = {name: (before[name] - weight) / 0.1 for name, weight in weights(trainer).items()}
    assert_same_gradients(steps, take_gradients(model), 1e-3)
    assert sum(rows_run) <= 4 + 3


def test_with_nothing_kept_the_weights_do_not_move(trl, topical, tmp_path):
    trainer = make_trainer(
        topical.folder, tmp_path, topics=range(2, 6), optim="adamw_torch", weight_decay=0.1, beta=0.1
    )
    before = weights(trainer)
    trl.add_snr_filter(trainer)
    trainer.train()
    assert trainer.state.log_history[0]["rollout/groups_kept"] == 0
    assert all(torch.equal(weight, before[name]) for name, weight in weights(trainer).items())
    with pytest.raises(ValueError, match="already"):
        trl.add_snr_filter(trainer)
    with pytest.raises(TypeError, match="GRPOTrainer"):
        trl.CollapseCallback(object())


def test_a_refused_callback_and_a_batch_with_no_reward_do_no_harm(trl, topical, tmp_path):
    trainer = make_trainer(topical.folder, tmp_path)
    trainer.reward_funcs = [lambda completions, **_: [None] * len(completions)] * 2
    with pytest.raises(ValueError, match="samples"):
        trl.CollapseCallback(trainer, samples=0)
    trl.add_snr_filter(trainer)
    trainer.train()
    assert trainer.state.log_history[0]["rollout/groups_kept"] == 0


@pytest.mark.parametrize(("stop", "steps"), [(True, 1), (False, 2)])
def test_the_alarm_can_end_training(stop, steps, trl, tiny_model, tmp_path):
    trainer = make_trainer(tiny_model, tmp_path, topics=range(8), gradient_accumulation_steps=8, max_steps=2)
    trainer.add_callback(callback := trl.CollapseCallback(trainer, stop=stop, window=1))
    callback.monitor.load_state_dict({"version": 1, "history": [{"step": 0} | reading(1)], "averages": {}})
    assert trainer.train().global_step == steps


def test_two_ranks_that_keep_unequal_numbers(trl, topical, tmp_path):
    run_on_two_ranks("tests.support.trl_worker", "watch_and_filter", topical.folder, tmp_path)
    (total, rows), (other, _) = (read_lines(tmp_path / f"{rank}.json")[0] for rank in range(2))
    assert total == other != sum(parameter.double().sum().item() for parameter in topical.model.parameters())
    assert [(row[f"{PREFIX}samples"], row["rollout/filter_kept_ratio"]) for row in rows] == [(16, 0.25)] * 2
