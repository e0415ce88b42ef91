"""Whole commands on the simulated device, at the settings that `auto` picks for an H100.

What they compute in bf16 is compared with transformers, on the CPU and in fp32.
"""

import copy
import json
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastragen import shared_logprobs
from fastragen.cli.program import main
from fastragen.config.loading import load_config
from fastragen_kernels import tree_attention
from fastragen_kernels.tree.flash import TorchFlash
from tests.support.agents import assert_trained_on_what_it_sent
from tests.support.families import make_model
from tests.support.helpers import assert_near, assert_same_gradients, read_lines, take_gradients, write_rows
from tests.support.jobs import assert_identical
from tests.support.padded import padded_batch, some_loss
from tests.support.reference import divergence_of, row_by_row, sequence_logprobs
from tests.support.simulated.device import simulated_device
from tests.support.simulated.jobs import FEW_HEADS, assert_decoded_under_graphs, run_on_h100s, train_on_h100s
from tests.support.synthetic import byte_tokenizer, random_model, save_model
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import make_trainer
from tests.support.vision import Reference, save_vision_model

slow = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

# bf16 rounds each layer's values by up to 0.4%, and these models' logits are a few units large.
MEAN_LOGPROB_ERROR = 0.02
GRADIENT_ERROR = 0.05
SHORT = {"prompts": 2, "group_size": 2, "max_tokens": 4, "think_budget": 2, "max_context": 256}


@pytest.fixture
def configure(make_config, tmp_path):
    def make(family="qwen2", **changes):
        if "model" not in changes:
            changes["model"] = {"name": save_model(tmp_path / "model", make_model(family, **FEW_HEADS))}
        rollout = SHORT | changes.pop("rollout", {})
        return make_config(**{"train": {"steps": 1}, "filter": {"strategy": "none"}, "rollout": rollout} | changes)

    return make


def rows_of(config):
    return [row for row in read_lines(f"{config.output_dir}/metrics.jsonl") if row["step"]]


def episodes_of(config, step=1):
    return read_lines(f"{config.output_dir}/rollouts/train_{step:06d}.jsonl")


def score_text(model, episode):
    return sequence_logprobs(model, episode["tokens"], episode["sampled"])[0]


@torch.no_grad()
def assert_sampled_from(model, episodes, score=score_text):
    """The engine's log-probs are about as near to the model's as transformers' own are in bf16."""
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.bfloat16()
    narrow.lm_head.register_forward_hook(lambda _, __, logits: logits.float())
    exact, rounded = (torch.cat([score(each, episode) for episode in episodes]) for each in (model, narrow))
    sampled = torch.tensor([logprob for episode in episodes for logprob in episode["logprobs"]])
    assert 0 < (sampled - exact).abs().mean() < 3 * (rounded - exact).abs().mean()


def assert_updated(rows):
    assert rows
    for row in rows:
        assert row["train/updates"] and row["train/grad_norm"] > 0 and not row["train/failed_episodes"]
        assert row["rollout/logprob_gap"] < MEAN_LOGPROB_ERROR


def changed_weights(config):
    before, after = (
        load_file(f"{path}/model.safetensors") for path in (config.model.name, f"{config.output_dir}/model")
    )
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def assert_first_step_is_grpos(config):
    """Compare it with GRPO written out. Return the model, with that step's gradients."""
    model = AutoModelForCausalLM.from_pretrained(config.model.name, attn_implementation="eager")  # for soft caps
    episodes = episodes_of(config)
    assert_sampled_from(model, episodes)
    returns = defaultdict(list)
    for episode in episodes:
        returns[episode["group"]].append(episode["return"])
    kept = [episode for episode in episodes if episode["kept"]]
    assert any(stdev(returns[episode["group"]]) for episode in kept)
    entropies = []
    for episode in kept:
        group = returns[episode["group"]]
        advantage = (episode["return"] - fmean(group)) / (stdev(group) + 1e-6)
        logprobs, entropy = sequence_logprobs(model, episode["tokens"], episode["sampled"])
        (-(advantage * logprobs + config.algorithm.entropy_coef * entropy).mean() / len(kept)).backward()
        entropies.append(entropy.mean().item())
    row = rows_of(config)[0]
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
    assert row["train/grad_norm"] == pytest.approx(norm, rel=GRADIENT_ERROR)
    assert row["train/entropy"] == pytest.approx(fmean(entropies), abs=MEAN_LOGPROB_ERROR)
    return model


def save_guesser(folder, questions, answers):
    """Save a tiny model that replies in the right form, with one of these answers at random."""
    tokenizer = byte_tokenizer().train_new_from_iterator(questions, 1000, show_progress=False)
    tokenizer.add_tokens([AddedToken(tag) for tag in ("<think>", "</think>", "<answer>", "</answer>")])
    model = random_model(vocab_size=1024, initializer_range=0.05, tie_word_embeddings=True, **FEW_HEADS)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    replies = [f"<think> {word}</think><answer>{answer}</answer>" for word in ("so", "if") for answer in answers]
    replies = torch.tensor(tokenizer(replies * 2).input_ids)
    for _ in range(80):
        tokens = torch.cat([torch.randint(1000, (len(replies), 24)), replies], 1)
        model(tokens, labels=tokens.masked_fill(torch.arange(tokens.shape[1]) <= 24, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@slow
def test_the_main_job(data, tmp_path):
    """The `math` preset on GSM8K. It takes the rows whose answer is 2 or 3, so that a tiny model earns rewards."""
    rows = read_lines(data / "gsm8k/train_1000.jsonl")
    name = save_guesser(tmp_path / "model", [row["question"] for row in rows], "23")
    answers = {row["question"]: row["answer"].rpartition("#### ")[2] for row in rows}
    file = write_rows(tmp_path, [row for row in rows if answers[row["question"]] in ("2", "3")])
    overrides = [
        *(f"model.name={name}", f"env.data={file}", f"output_dir={tmp_path / 'run'}"),
        *("rollout.prompts=3", "rollout.group_size=4", "rollout.max_turns=2", "rollout.max_tokens=6"),
        *("rollout.max_context=384", "train.steps=2", "train.lr=1e-3", "eval.episodes=2", "collapse.samples=4"),
        *("checkpoint.every=1", "checkpoint.keep=2"),
    ]
    config = load_config("math", overrides)
    assert "activations kept, fused layers, weights kept gathered" in train_on_h100s(config)

    logged = rows_of(config)
    assert_updated(logged)
    assert [row["train/episodes"] for row in logged] == [12, 12]
    assert "collapse_first_turn_sample/mi_estimate" in logged[0] and "val/success" in logged[1]
    tokenizer = AutoTokenizer.from_pretrained(name)
    for row in logged:
        episodes = episodes_of(config, row["step"])
        for episode in episodes:
            text = tokenizer.decode(episode["tokens"])
            (answer,) = (answer for question, answer in answers.items() if question in text)
            assert episode["success"] == (f"<answer>{answer}</answer>" in text)
        assert 0 < row["train/success"] == pytest.approx(fmean(episode["success"] for episode in episodes))

    model = assert_first_step_is_grpos(config)
    assert main(["export", str(tmp_path / "run/checkpoints/step_000001"), str(tmp_path / "stepped")]) == 0
    stepped = AutoModelForCausalLM.from_pretrained(tmp_path / "stepped")
    for before, after in zip(model.parameters(), stepped.parameters(), strict=True):
        # AdamW's first step is the learning rate, against the gradient's sign. Rounding decides that of a small one.
        is_clear = before.grad.abs() > before.grad.abs().max() / 4
        torch.testing.assert_close(
            (after - before)[is_clear], -config.train.lr * before.grad.sign()[is_clear], rtol=0.05, atol=0
        )
    assert_sampled_from(stepped, episodes_of(config, 2))
    assert changed_weights(config) == dict(model.named_parameters()).keys()


@slow
def test_ppo_with_lora_resumes_to_the_same_bits(configure, tmp_path):
    whole = configure(
        algorithm={"name": "ppo", "kl_coef": 0.1},
        lora={"rank": 4, "export": "merged"},
        rollout={"max_turns": 1, "max_context": 128},
        train={"steps": 2},
        checkpoint={"every": 1, "keep": 2},
    )
    train_on_h100s(whole)
    rows = rows_of(whole)
    assert_updated(rows)
    assert all(row["critic/updates"] for row in rows) and rows[1]["train/kl"] > 0
    assert all(name.endswith("_proj.weight") for name in changed_weights(whole))

    resumed = whole.model_copy(update={"output_dir": str(tmp_path / "resumed")})
    shutil.copytree(whole.output_dir, resumed.output_dir, ignore=shutil.ignore_patterns("step_000002", "model"))
    train_on_h100s(resumed, "--resume")
    assert_identical(whole, resumed)


@slow
def test_a_warm_start_and_an_evaluation_of_its_model(configure, tmp_path):
    chats = [[("user", f"Task {number}."), ("assistant", "go up " * number)] for number in range(1, 5)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    config = configure(sft={"data": write_rows(tmp_path, rows)}, train={"steps": 1, "mini_batch": 4, "lr": 1e-2})
    output, (activity,) = run_on_h100s(config, command="sft")
    assert "1 × cuda, bfloat16, FSDP2" in output and activity.kernels["kept_grads_kernel"]
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    logprobs = [score_text(model, episode) for episode in episodes_of(config)]
    (loss := -torch.cat(logprobs).mean()).backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
    (row,) = rows_of(config)
    assert row["train/loss"] == pytest.approx(loss.item(), abs=MEAN_LOGPROB_ERROR)
    assert row["train/grad_norm"] == pytest.approx(norm, rel=GRADIENT_ERROR)

    trained = f"{config.output_dir}/model"
    _, (activity,) = run_on_h100s(configure(model={"name": trained}, eval={"temperature": 1}), command="eval")
    assert_decoded_under_graphs(activity)
    (folder,) = Path(config.output_dir).glob("eval/*")
    episodes = read_lines(folder / "episodes.jsonl")
    assert_sampled_from(AutoModelForCausalLM.from_pretrained(trained), episodes)
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["val/reward"] == pytest.approx(fmean(episode["return"] for episode in episodes))


@slow
def test_a_schema_under_top_p(configure):
    rollout = {"prompts": 1, "group_size": 3, "think_budget": None, "max_tokens": 4, "top_p": 0.9, "max_context": 512}
    config = configure(env={"name": "agent", "run": "tests.support.forms:counting"}, rollout=rollout)
    train_on_h100s(config)
    assert_updated(rows_of(config))
    assert all(own["turns"][0]["content"].isdigit() for own in episodes_of(config))


@slow
def test_an_agent_trains_a_mixture_of_experts(configure):
    config = configure(
        "qwen3_moe",
        env={"name": "agent", "run": "tests.support.agents:trimming"},
        rollout={"prompts": 1, "think_budget": None, "max_turns": 5, "max_tokens": 3},
    )
    train_on_h100s(config)
    assert_updated(rows_of(config))
    assert_trained_on_what_it_sent(episodes_of(config), AutoTokenizer.from_pretrained(config.model.name))
    assert any("experts" in name for name in changed_weights(config))


@pytest.mark.parametrize(
    ("family", "ranks", "trains_tower", "offloads"),
    [
        pytest.param("qwen3_vl", 1, True, False, marks=slow),
        pytest.param("idefics3", 1, False, True, marks=slow),
        pytest.param("qwen2_5_vl", 1, False, False, marks=exhaustive),
        pytest.param("qwen3_5", 1, True, True, marks=exhaustive),
        pytest.param("idefics3", 2, True, True, marks=exhaustive),
    ],
)
def test_images(configure, tmp_path, family, ranks, trains_tower, offloads):
    """With so small a budget an update takes several passes, as a real one does."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = configure(
        model={"name": save_vision_model(tmp_path / "model", family, **heads)},
        env={"name": "tests.support.vision:Gallery"},
        rollout={"max_turns": 1},
        vision={"train": trains_tower},
        parallel={"cpu_offload": offloads},
        train={"steps": 1, "token_budget": 128},
    )
    assert "weights kept gathered" in train_on_h100s(config, ranks=ranks)
    assert_updated(rows_of(config))
    assert any("vis" in name for name in changed_weights(config)) == trains_tower
    reference = Reference(config.model.name)

    def score(model, episode):
        reference.model = model
        files = (f"{config.output_dir}/rollouts/{image['file']}" for image in episode["images"])
        images = [Image.open(file).convert("RGB") for file in files]
        return reference.logprobs(episode["tokens"], images, episode["sampled"])

    placeholder = reference.model.config.image_token_id  # transformers cannot score an episode that sampled one
    episodes = [
        each for each in episodes_of(config) if all(each["tokens"][at] != placeholder for at in each["sampled"])
    ]
    assert_sampled_from(reference.model, episodes, score)


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        pytest.param("qwen2", 2, {}, marks=slow, id="two ranks"),
        pytest.param("qwen2", 2, {"parallel": {"shard_size": 1}}, marks=exhaustive, id="two replicas"),
        pytest.param("qwen2", 2, {"parallel": {"cpu_offload": True}}, marks=exhaustive, id="two ranks, offloaded"),
        pytest.param(
            "qwen2",
            1,
            {
                "train": {"steps": 1, "token_budget": 64, "activation_checkpointing": True},
                "gradients": {"every": 1, "buckets": 2},
            },
            marks=exhaustive,
            id="trunks, recomputed",
        ),
        # Qwen3.5 runs with images instead: bf16 moves the tiny one's gradient by 7%, in transformers too.
        *(
            pytest.param(family, 1, {}, marks=exhaustive, id=family)
            for family in ("gemma2", "gpt_oss", "lfm2", "nemotron_h")
        ),
    ],
)
def test_a_step_has_the_gradient_of_plain_grpo(configure, family, ranks, changes):
    config = configure(family, collapse={"every": 1}, **changes)
    train_on_h100s(config, ranks=ranks)
    assert_updated(rows_of(config))
    assert_first_step_is_grpos(config)
    assert changed_weights(config)


@slow
def test_a_step_with_pytorchs_flash_attention_has_the_gradient_of_plain_grpo(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(TorchFlash, "shortest_side", 8)
    config = configure(
        model={"name": save_model(tmp_path / "model", make_model("llama", **FEW_HEADS | {"head_dim": 64}))},
        rollout={"max_turns": 1, "max_context": 128},
        train={"steps": 1, "flash_attention": True, "token_budget": 64},
    )
    with simulated_device() as gpu:
        trainer = make_trainer(config)
        gpu.clear()  # of the start-up checks
        trainer.run()
        trainer.world.disconnect()
    assert gpu.operators["_scaled_dot_product_flash_attention_backward"] and gpu.kernels["merge_kernel"]
    assert_updated(rows_of(config))
    assert_first_step_is_grpos(config)


@pytest.mark.slow
def test_shared_logprobs_and_tree_attention_take_tensors_on_the_device(gpu):
    model, batch = make_model("qwen2", **FEW_HEADS), padded_batch()
    expected = row_by_row(model, *batch)
    some_loss(*expected).backward()
    gradients = take_gradients(model)
    model.cuda().train().gradient_checkpointing_enable()
    results = shared_logprobs(model, *(tensor.cuda() for tensor in batch))
    some_loss(*results).backward()
    assert_near(torch.stack(results).cpu(), torch.stack(expected), 1e-5)
    assert_same_gradients({name: own.cpu() for name, own in take_gradients(model).items()}, gradients, 1e-4)

    inputs, parents = torch.randn(3, 5, 1, 16), torch.tensor([-1, 0, 0, 1, 2])
    assert_near(tree_attention(*inputs.cuda(), parents.cuda()).cpu(), tree_attention(*inputs, parents), 1e-5)


@pytest.mark.parametrize("changes", [slow_case({}), exhaustive_case({"lora": {"rank": 4}})])
def test_a_teacher_and_the_exact_kl(configure, tmp_path, changes):
    teacher = make_model("gemma2", seed=1, vocab_size=368, **FEW_HEADS)
    config = configure(
        teacher={"name": save_model(tmp_path / "teacher", teacher)},
        algorithm={"kl_coef": 0.1, "kl_estimator": "exact"},
        **changes,
    )
    train_on_h100s(config)
    student, means = AutoModelForCausalLM.from_pretrained(config.model.name), []
    for episode in episodes_of(config):
        tokens, before = torch.tensor([episode["tokens"]]), [index - 1 for index in episode["sampled"]]
        ours, theirs = student(tokens).logits[0, before], teacher(tokens.clamp(max=367)).logits[0, before]
        means.append(divergence_of(ours, theirs, "reverse").mean().item())
    row = rows_of(config)[0]
    assert row["train/teacher_divergence"] == pytest.approx(fmean(means), abs=MEAN_LOGPROB_ERROR)
    assert (row["train/kl"], row["train/updates"]) == (pytest.approx(0, abs=1e-4), 1)
