import copy
import json
import math
import re
from contextlib import contextmanager
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from triton.runtime.interpreter import InterpretedFunction

from fastragen import collapse_metrics
from fastragen.config.loading import load_config
from fastragen.engines.native.engine import NativeEngine
from fastragen.episode import Episode
from fastragen.errors import RunError, UserError
from fastragen.model.hf.probe import decoder_for
from fastragen.run.stopping import EarlyStopping
from fastragen.startup import preflight
from tests.support.helpers import assert_near, assert_same_gradients, read_lines, take_gradients
from tests.support.reference import cell_by_cell, sequence_logprobs
from tests.support.synthetic import Lottery, random_model, save_model
from tests.support.tiers import exhaustive_case, slow_case, tiered
from tests.support.training import assert_really_trained, make_trainer, train


class MostlyFine(Lottery):
    """One task in three raises."""

    def step(self, action):
        return super().step(action) if self.seed % 3 else 1 / 0


def record_gradients(trainer):
    recorded, model = [], trainer.parts.policy.decoder.model
    trainer.learner.optimizer.register_step_pre_hook(
        lambda *_: recorded.append({name: parameter.grad.clone() for name, parameter in model.named_parameters()})
    )
    return recorded


def test_a_run_and_its_folder(make_config, tmp_path, capsys):
    config = make_config(
        rollout={"temperature": 0.7}, train={"steps": 5, "mini_batch": 5}, eval={"every": 2}, collapse={"every": 3}
    )
    rows, run = train(config), tmp_path / "run"
    assert_really_trained(config, rows)
    assert [row["step"] for row in rows if "val/success" in row] == [0, 2, 4, 5]
    assert [row["step"] for row in rows if "collapse_trajectory_sample/mi_zscore_ema" in row] == [1, 3]
    assert all({"train/reward", "time/step", "rollout/filter_kept_ratio"} <= row.keys() for row in rows[1:])
    assert {row["version"] for row in rows} == {1}
    assert load_config(str(run / "config.yaml")) == config

    episodes = read_lines(run / "rollouts/train_000001.jsonl")
    assert sum(episode["kept"] for episode in episodes) == 4 * rows[1]["rollout/groups_kept"]
    assert sum(episode["return"] for episode in episodes) / 12 == pytest.approx(rows[1]["train/reward"])
    seeds = [{e["seed"] for e in read_lines(path)} for path in sorted(run.glob("rollouts/*"))]
    assert sum(map(len, seeds[:5])) + 4 == len(set().union(*seeds))

    model = AutoModelForCausalLM.from_pretrained(run / "model")
    prompt = AutoTokenizer.from_pretrained(run / "model").apply_chat_template([{"role": "user", "content": "up"}])
    assert model(torch.tensor([prompt["input_ids"]])).logits.isfinite().all()
    assert re.search(r"step 3/5  ETA 0:00:\d\d .* success +\d+%  kept \d/3  MI [-+]\d", capsys.readouterr().out)


def test_mi_is_measured_on_the_unfiltered_batch_under_the_policy_that_sampled_it(make_config, tiny_model, tmp_path):
    changes = {"filter": {"strategy": "top_k_abs", "value": 1}, "collapse": {"every": 1, "samples": 12}}
    (row,) = train(make_config(rollout={"temperature": 0.7}, train={"steps": 1, "lr": 0.1}, **changes))
    firsts = [(e["tokens"], e["turns"][0]) for e in read_lines(tmp_path / "run/rollouts/train_000001.jsonl")]
    prompts = [tokens[: turn["start"]] for tokens, turn in firsts[::4]]
    reasonings = [z for tokens, turn in firsts if (z := tokens[turn["start"] : turn["reasoning_end"]])]
    expected = cell_by_cell(AutoModelForCausalLM.from_pretrained(tiny_model), prompts, reasonings, 0.7)
    saved = json.loads((tmp_path / "run/mi/collapse_first_turn_sample_000001.json").read_text())
    assert_near(torch.tensor(saved["scores"]), expected, 1e-5)
    metrics = collapse_metrics(expected, saved["source"], [len(z) for z in reasonings])
    assert row["collapse_first_turn_sample/mi_estimate"] == pytest.approx(metrics["mi_estimate"], abs=1e-4)


@pytest.mark.parametrize("budget", [exhaustive_case(1), slow_case(7), 100, 4096])
def test_the_update_is_plain_grpo_on_the_kept_groups_at_any_micro_batch_size(make_config, tmp_path, budget):
    """Written out episode by episode, on transformers' own forward pass, over two mini-batches."""
    config = make_config(
        rollout={"temperature": 0.8},
        filter={"strategy": "top_k_abs", "value": 2},
        algorithm={"entropy_coef": 0.05, "kl_coef": 0.3},
        train={"steps": 1, "lr": 3e-3, "mini_batch": 4, "token_budget": budget, "max_grad_norm": 1e9},
    )
    trainer = make_trainer(config)
    policy = trainer.parts.policy.decoder.model
    start, weights = copy.deepcopy(policy), []
    trainer.learner.optimizer.register_step_pre_hook(lambda *_: weights.append(copy.deepcopy(policy.state_dict())))
    actual = record_gradients(trainer)
    trainer.run()

    episodes = read_lines(tmp_path / "run/rollouts/train_000001.jsonl")
    returns = torch.tensor([episode["return"] for episode in episodes]).view(3, 4)
    model, losses = copy.deepcopy(start), []
    for group, state, gradients in zip(sorted(returns.var(1).topk(2).indices.tolist()), weights, actual, strict=True):
        model.load_state_dict(state)
        advantages, loss = (returns[group] - returns[group].mean()) / (returns[group].std() + 1e-6), 0
        for episode, advantage in zip(episodes[4 * group : 4 * group + 4], advantages, strict=True):
            new, entropy = sequence_logprobs(model, episode["tokens"], episode["sampled"], 0.8)
            old = sequence_logprobs(start, episode["tokens"], episode["sampled"], 0.8)[0].detach()
            ratio = (new - old).exp()
            surrogate = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.28))
            surrogate = surrogate.clamp(max=-3 * advantage) if advantage < 0 else surrogate
            loss = loss + (surrogate + 0.3 * (1 / ratio + ratio.log() - 1) - 0.05 * entropy).mean() / 4
        loss.backward()
        losses.append(loss.item())
        assert_same_gradients(gradients, take_gradients(model), 1e-4)
    assert trainer.record.progress.history[0]["train/loss"] == pytest.approx(sum(losses) / 2, abs=1e-5)
    assert trainer.record.progress.history[0]["train/clip_fraction"] > 0


@pytest.mark.slow
def test_a_step_on_triton_launches_every_kernel_and_gets_pytorchs_gradients(make_config, monkeypatch, tmp_path):
    launched, run = set(), InterpretedFunction.run
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda self, *a, **k: (launched.add(self.fn.__name__), run(self, *a, **k))
    )
    small = {"rollout": {"prompts": 2, "group_size": 2, "max_tokens": 3, "think_budget": 2}, "collapse": {"every": 1}}
    results = {}
    for backend in ("torch", "triton"):
        trainer = make_trainer(make_config(**small, train={"kernels": backend}, output_dir=str(tmp_path / backend)))
        trainer.record.folder.claim(resume=False)
        launched.clear()  # of the start-up check
        gradients, row = record_gradients(trainer), trainer.step(1)
        results[backend] = gradients[0], {k: v for k, v in row.items() if not k.startswith("time/")}, set(launched)
    assert results["torch"][2] == set()
    assert results["triton"][2] == {
        "summarize_kernel",
        "kept_grads_kernel",
        "row_stats_kernel",
        "cell_sums_kernel",
        "group_moments_kernel",
        "attention_kernel",
        "query_gradients_kernel",
        "key_gradients_kernel",
        "decode_attention_kernel",
        "merge_parts_kernel",
        "store_keys_kernel",
        "sample_kernel",
    }
    assert_same_gradients(results["triton"][0], results["torch"][0], 1e-4)
    assert results["triton"][1] == pytest.approx(results["torch"][1], rel=1e-4, abs=1e-5)


def test_when_nothing_is_kept_no_training_pass_runs_and_the_step_says_so(make_config, capsys):
    trainer = make_trainer(make_config(rollout={"max_tokens": 2, "think_budget": None}))  # too short for any answer
    trainer.learner.accumulate_gradients = None
    before = copy.deepcopy(trainer.parts.policy.decoder.model.state_dict())
    trainer.run()
    assert [(row["train/updates"], row["rollout/filter_kept_ratio"]) for row in trainer.record.progress.history] == [
        (0, 0)
    ] * 2
    torch.testing.assert_close(trainer.parts.policy.decoder.model.state_dict(), before, rtol=0, atol=0)
    assert all(row["rollout/logprob_gap"] < 1e-3 for row in trainer.record.progress.history)
    assert capsys.readouterr().out.count("nothing kept, so no update") == 2


def test_a_non_finite_gradient_never_reaches_the_weights(make_config, tmp_path):
    trainer = make_trainer(make_config())
    model, faults = trainer.parts.policy.decoder.model, [torch.nan]
    model.model.norm.weight.register_hook(lambda gradient: gradient * faults.pop() if faults else gradient)
    trainer.run()
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert [(row["train/updates"], row["train/grad_norm"] is None) for row in rows] == [(0, True), (1, False)]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_small_updates_to_a_bf16_checkpoint_are_kept(make_config, tmp_path):
    model = random_model().bfloat16()
    train(make_config(model={"name": save_model(tmp_path / "bf16", model), "dtype": "bfloat16"}, train={"lr": 1e-6}))
    name = "model.layers.0.mlp.up_proj.weight"
    assert (load_file(tmp_path / "run/model/model.safetensors")[name] != model.state_dict()[name]).float().mean() > 0.99


def test_a_seed_fixes_the_run(make_config, tmp_path):
    def metrics(name, **changes):
        rows = train(make_config(output_dir=str(tmp_path / name), collapse={"every": 1}, eval={"every": 1}, **changes))
        return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]

    assert metrics("a") == metrics("b") != metrics("c", seed=1)


def test_a_group_that_fails_is_left_out_and_the_run_goes_on(make_config):
    config = make_config(env={"name": "tests.test_trainer:MostlyFine"}, filter={"strategy": "none"})
    rows = train(config)
    assert_really_trained(config, rows)
    assert [row["train/failed_episodes"] for row in rows] == [4, 4]


@pytest.mark.parametrize(
    "model_type", tiered(["gpt2", "gemma2", "gpt_neox", "mixtral", "mamba"], slow=["gpt2", "mixtral", "mamba"])
)
@pytest.mark.parametrize("sharded", [False, True])
def test_other_architectures_train(make_config, tmp_path, model_type, sharded):
    model = {"name": save_model(tmp_path / "m", random_model(model_type))}
    config = make_config(
        model=model, algorithm={"name": "ppo"}, collapse={"every": 2}, parallel={"cpu_offload": sharded}
    )
    assert_really_trained(config, train(config))


@pytest.mark.parametrize("task", ["navigate", slow_case("sokoban"), slow_case("frozen_lake"), "math"])
def test_each_task_trains(make_config, task, request):
    """A random model rarely earns unequal returns, so every group is kept, and the entropy term moves the weights."""
    options = {"data": str(request.getfixturevalue("data") / "gsm8k/train_1000.jsonl")} if task == "math" else {}
    config = make_config(env={"name": task} | options, filter={"strategy": "none"}, eval={"every": 2})
    assert_really_trained(config, train(config))


def test_a_generation_config_that_transformers_will_not_save_does_not_lose_the_model(make_config, tmp_path):
    folder = save_model(tmp_path / "m", random_model())
    (tmp_path / "m/generation_config.json").write_text(
        '{"do_sample": false, "temperature": 0.5, "eos_token_id": [0, 2]}'
    )
    train(make_config(model={"name": folder}))
    kept = json.loads((tmp_path / "run/model/generation_config.json").read_text())
    assert (kept["eos_token_id"], kept["do_sample"], kept["temperature"]) == ([0, 2], False, 0.5)


@pytest.mark.parametrize(
    ("key", "values", "convention", "steps"),
    [
        ("rollout/reward_variance", [1] * 10 + [0.09] * 4 + [0.11] + [0.09] * 9, "paper", 20),
        ("rollout/reward_std", [1] * 10 + [0.09] * 12, "ragen", 20),
        ("val/success", [0, 0.5] + [0.009] * 9, "paper", 7),
        ("rollout/groups_kept", [0] * 4 + [1] + [0] * 9, "paper", 10),
    ],
)
def test_stopping_rules(key, values, convention, steps):
    history = [{key: value, "train/success": 0} for value in values]
    assert next(n for n in range(len(values)) if EarlyStopping(convention, history[:n]).reason_to_stop()) == steps


def test_activation_checkpointing_holds_less_and_changes_nothing(make_config, tmp_path):
    found = {}
    for recompute in (False, True):
        config = make_config(
            train={"steps": 1, "activation_checkpointing": recompute}, output_dir=str(tmp_path / str(recompute))
        )
        trainer, sizes = make_trainer(config), []
        gradients = record_gradients(trainer)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, sizes=sizes: (sizes.append(x.numel()), x)[1], lambda x: x
        ):
            trainer.run()
        found[recompute] = gradients[0], sum(sizes)
    assert_same_gradients(found[True][0], found[False][0], 1e-6)
    assert found[True][1] < found[False][1] / 3


def test_importance_weights_scale_each_token_and_are_truncated(make_config):
    def gradients(shift, cap):
        trainer = make_trainer(make_config(algorithm={"importance_cap": cap, "entropy_coef": 0}))
        episode = Episode(0, 0, [5, 6, 7, 8], [2, 3], [0, 0])
        batch = trainer.learner.prepare([episode])
        batch.advantages += 1
        batch.engine_logprobs = trainer.parts.policy.logprobs(batch.targets) - shift
        trainer.learner.accumulate_gradients(batch)
        return take_gradients(trainer.parts.policy.decoder.model)

    plain = gradients(5.0, None)
    for shift, weight in ((math.log(0.5), 0.5), (5.0, 2.0)):
        assert_same_gradients(gradients(shift, 2.0), {name: weight * value for name, value in plain.items()}, 1e-5)


@pytest.mark.parametrize("rollout", [{}, {"max_tokens": 2, "think_budget": None}], ids=["kept", "nothing kept"])
def test_an_engine_with_other_weights_stops_the_run(make_config, rollout):
    trainer = make_trainer(make_config(rollout=rollout))
    trainer.driver.engine = NativeEngine(decoder_for(random_model(seed=1)), 1000)
    with pytest.raises(RunError, match="At step 1 the engine's log-probs differ"):
        trainer.run()


def test_a_broken_engine_is_found_though_the_filter_drops_all_that_it_played(make_config):
    trainer = make_trainer(make_config())
    play = trainer.collector.play

    def with_a_broken_engine(*arguments):
        episodes = play(*arguments)
        for episode in episodes[-4:]:
            episode.engine, episode.logprobs = 1, [value - 0.02 for value in episode.logprobs]
            for turn in episode.turns:
                turn.rewards = [0.0]
        return episodes

    trainer.collector.play = with_a_broken_engine
    with pytest.raises(RunError, match=r"by 0\.02 a token on rank 1"):
        trainer.run()


@pytest.mark.parametrize(
    ("method", "setting"), [("accumulate_gradients", "train.token_budget"), ("play", "rollout.max_active")]
)
def test_running_out_of_memory_names_the_setting_to_lower(make_config, method, setting):
    trainer = make_trainer(make_config())
    setattr(trainer.driver if method == "play" else trainer.learner, method, lambda *_, **__: torch.empty(2**60))
    with pytest.raises(RunError, match=f"Out of memory. Lower {setting}"):
        trainer.run()


def test_a_validation_and_all_of_the_next_steps_rollouts_share_one_sync(make_config):
    """Two of Lottery's rewards seldom agree, so DAPO's extra rounds come from the failing tasks."""
    config = make_config(env={"name": "tests.test_trainer:MostlyFine"}, algorithm={"name": "dapo"}, eval={"every": 1})
    trainer, events = make_trainer(config), []
    play, update = trainer.driver.play, trainer.learner.update

    @contextmanager
    def weights():
        events.append("sync")
        yield
        events.append("free")

    trainer.parts.engine.weights = weights
    trainer.driver.play = lambda *given: events.append(given[1]) or play(*given)
    trainer.learner.update = lambda *given: events.append("update") or update(*given)
    trainer.run()
    assert events == ["sync", "val", "train", "train", "free", "update"] * 2 + ["sync", "val", "free"]


def test_a_start_that_fails_does_not_use_up_the_folder(make_config):
    with pytest.raises(UserError, match="No first prompt fits"):
        train(make_config(rollout={"max_context": 10}))
    assert len(train(make_config(seed=1))) == 2


@pytest.mark.parametrize(
    ("wanted", "device", "installed", "engine"),
    [
        ("auto", "cuda", "0.35.0", "vllm"),
        ("auto", "cuda", None, "native"),
        ("auto", "cpu", "0.32.0+cpu", "native"),
        ("native", "cuda", "0.9", "native"),
    ],
)
def test_choice_of_engine(wanted, device, installed, engine, monkeypatch):
    monkeypatch.setattr(preflight, "version", lambda _: installed or version("no-such-package"))
    assert preflight.choose_engine(wanted, torch.device(device)) == engine
