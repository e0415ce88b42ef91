"""Distillation and the exact KL, against transformers' own forward pass on one episode at a time."""

import copy
import json
from itertools import count, pairwise
from pathlib import Path

import pytest
import torch
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM

import fastragen
from fastragen.cli.program import main
from fastragen.collapse.diagnosis import finding_of
from fastragen.config.loading import dump_config
from fastragen.config.purposes import for_warm_start
from fastragen.errors import RunError, UserError
from fastragen.model.io.loading import Pretrained
from tests.support.agents import client_of
from tests.support.families import make_model
from tests.support.helpers import ROOT, assert_same_gradients, read_lines, take_gradients, write_rows
from tests.support.reference import divergence_of
from tests.support.stale import start_early
from tests.support.synthetic import QWEN25_3B, byte_tokenizer, random_model, save_model
from tests.support.tiers import slow_case
from tests.support.training import make_trainer, train
from tests.support.vision import vision_folder

WIDER = {"hidden_size": 48, "num_hidden_layers": 3}
TRAIN = {"lr": 3e-3, "token_budget": 40, "max_grad_norm": 1e9}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), make_model("gemma2", seed=1, **WIDER))


def run_and_watch(config):
    """Return the rows, the starting model, and the weights and gradients at each optimizer step."""
    trainer = make_trainer(config)
    model, seen = trainer.parts.policy.decoder.model, []
    start = copy.deepcopy(model)
    trainer.learner.optimizer.register_step_pre_hook(
        lambda *_: seen.append((copy.deepcopy(model), take_copies(model))),
    )
    return trainer.run(), start, seen


def take_copies(model):
    return {name: own.grad.clone() for name, own in model.named_parameters() if own.grad is not None}


def logits_of(model, episode, temperature=1.0):
    tokens = torch.tensor([episode["tokens"]]).clamp(max=model.config.vocab_size - 1)
    bounds = sorted({*(turn["context"] for turn in episode["turns"]), tokens.shape[1]})
    logits = torch.cat([model(tokens[:, start:stop], use_cache=False).logits[0] for start, stop in pairwise(bounds)])
    return logits[[i - 1 for i in episode["sampled"]]] / temperature


def divergences(model, other, episode, kind="reverse", temperature=1.0):
    with torch.no_grad():
        theirs = logits_of(other, episode, temperature)
    return divergence_of(logits_of(model, episode, temperature), theirs, kind)


def logprobs_and_entropy(model, episode, temperature=1.0):
    logprobs = logits_of(model, episode, temperature).log_softmax(1)
    labels = [episode["tokens"][i] for i in episode["sampled"]]
    return logprobs[range(len(labels)), labels], -(logprobs.exp() * logprobs).sum(1)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def episodes_of(config, step):
    return read_lines(f"{config.output_dir}/rollouts/train_{step:06d}.jsonl")


def advantages_of(kept):
    returns = torch.tensor([sum(r for turn in e["turns"] for r in turn["rewards"]) for e in kept]).view(-1, 4)
    return ((returns - returns.mean(1, keepdim=True)) / (returns.std(1, keepdim=True) + 1e-6)).flatten()


@pytest.mark.parametrize(
    ("kind", "mini_batch", "changes"),
    [
        ("reverse", 12, {}),
        ("jsd", 3, {"algorithm": {"kl_coef": 0.3, "kl_estimator": "exact"}}),
        slow_case("forward", 6, {"algorithm": {"kl_coef": 0.3, "kl_estimator": "exact"}, "lora": {"rank": 4}}),
    ],
)
def test_the_filter_decides_where_the_policys_term_applies(make_config, teacher, kind, mini_batch, changes):
    """The second step, in which the policy has left the reference. Some mini-batches hold no kept episode."""
    config = make_config(
        **changes | {"algorithm": {"entropy_coef": 0.05} | changes.get("algorithm", {})},
        teacher={"name": teacher, "coef": 0.4, "divergence": kind},
        filter={"strategy": "top_k_abs", "value": 1},
        rollout={"temperature": 0.8},
        train=TRAIN | {"mini_batch": mini_batch},
    )
    rows, start, seen = run_and_watch(config)
    episodes, updates, frozen = episodes_of(config, 2), 12 // mini_batch, load(teacher)
    kept = [episode for episode in episodes if episode["kept"]]
    assert (len(kept), len(seen), rows[-1]["train/updates"]) == (4, 2 * updates, updates)
    for episode, advantage in zip(kept, advantages_of(kept), strict=True):
        episode |= {"advantage": advantage, "old": logprobs_and_entropy(seen[updates][0], episode, 0.8)[0].detach()}
    losses, means, kls, entropies = [], [], [], []
    for index, (model, gradients) in enumerate(seen[updates:]):
        model.zero_grad()
        batch = episodes[index * mini_batch :][:mini_batch]
        mean = sum(divergences(model, frozen, episode, kind, 0.8).mean() for episode in batch) / len(batch)
        loss, own_kls = 0.4 * mean, []
        for episode in filter(lambda episode: episode["kept"], batch):
            logprobs, entropy = logprobs_and_entropy(model, episode, 0.8)
            ratio, advantage = (logprobs - episode["old"]).exp(), episode["advantage"]
            clipped = ratio.clamp(0.8, 3) if advantage < 0 else ratio.clamp(max=1.28)
            own_kls.append(divergences(model, start, episode, "reverse", 0.8).mean())
            entropies.append(entropy.mean().item())
            own = (-advantage * clipped - 0.05 * entropy).mean() + config.algorithm.kl_coef * own_kls[-1]
            loss = loss + own * updates / len(kept)
        loss.backward()
        assert_same_gradients(gradients, take_gradients(model), 2e-4)
        losses.append(loss.item())
        means.append(mean.item())
        kls += [own.item() for own in own_kls]
    row = rows[-1]
    assert row["train/entropy"] == pytest.approx(sum(entropies) / 4, rel=1e-4)
    parts = row["train/policy_loss"] - 0.05 * row["train/entropy"] + config.algorithm.kl_coef * row.get("train/kl", 0)
    assert row["train/loss"] == pytest.approx(parts + 0.4 * row["train/teacher_divergence"], rel=1e-4)
    assert rows[-1]["train/loss"] == pytest.approx(sum(losses) / updates, rel=1e-4)
    assert rows[-1]["train/teacher_divergence"] == pytest.approx(sum(means) / updates, rel=1e-4)
    if config.algorithm.kl_coef:
        assert rows[-1]["train/kl"] == pytest.approx(sum(kls) / len(kls), rel=1e-3)


@pytest.mark.parametrize(
    "algorithm",
    [{"name": "dr_grpo"}, slow_case({"name": "ppo"}), slow_case({"aggregation": "token-mean", "loss": "gspo"})],
)
def test_a_negligible_teacher_leaves_the_gradient_of_rl(make_config, teacher, tmp_path, algorithm):
    settings = {"algorithm": algorithm, "filter": {"strategy": "top_k_abs", "value": 2}, "train": TRAIN | {"steps": 1}}
    (_, plain), (_, taught) = (
        run_and_watch(make_config(teacher=own, output_dir=str(tmp_path / str(len(own))), **settings))[2][0]
        for own in ({}, {"name": teacher, "coef": 1e-9})
    )
    assert_same_gradients(taught, plain, 1e-4)


def assert_pure(config, teacher, rows, seen, kind="reverse", step=1):
    (model, gradients), frozen = seen[step - 1], load(teacher)
    model.zero_grad()
    episodes = episodes_of(config, step)
    parts = [divergences(model, frozen, episode, kind) for episode in episodes]
    loss = torch.cat(parts).mean() if config.is_supervised else sum(own.mean() for own in parts) / len(parts)
    loss.backward()
    assert_same_gradients(gradients, take_gradients(model), 2e-4)
    row = next(row for row in rows if row["step"] == step)
    assert config.is_supervised or row.get("rollout/logprob_gap", 0) < 1e-4
    assert (row["train/loss"], row["train/teacher_divergence"]) == pytest.approx([loss.item()] * 2, rel=1e-4)
    return episodes


@pytest.mark.parametrize(
    ("student", "other", "vocab"),
    [
        ("qwen2", "llama", 400),
        ("granite", "qwen2", 362),
        slow_case("qwen3_5_text", "lfm2", 384),
        slow_case("llama", "gpt_oss", 384),
        slow_case("bloom", "mamba", 384),
    ],
)
def test_with_no_reward_it_is_pure_distillation(make_config, tmp_path, student, other, vocab, capsys):
    """The vocabularies are padded differently, and a random student samples its padding too."""
    teacher = save_model(tmp_path / "teacher", make_model(other, seed=1, vocab_size=vocab))
    questions = write_rows(tmp_path, [{"prompt": "Say something. " * 12 + str(n)} for n in range(40)])
    config = make_config(
        model={"name": save_model(tmp_path / "student", make_model(student))},
        teacher={"name": teacher},
        env={"name": "dataset", "data": questions},
        rollout={"prompts": 8, "group_size": 1, "max_tokens": 12},
        train=TRAIN | {"steps": 1},
        eval={"every": 1},
    )
    rows, start, seen = run_and_watch(config)
    episodes = assert_pure(config, teacher, rows, seen)
    assert any(token >= 362 for episode in episodes for token in episode["tokens"][:-1])
    assert all(episode["logprob_gap"] is not None for episode in episodes)
    assert all(episode["unrewarded"] and not episode["kept"] for episode in episodes)
    validated = read_lines(tmp_path / "run/rollouts/val_000000.jsonl")
    expected = torch.stack([divergences(start, load(teacher), episode).mean() for episode in validated]).mean()
    assert rows[0]["val/teacher_divergence"] == pytest.approx(expected.item(), rel=1e-4)
    output = capsys.readouterr().out
    assert "with distillation" in output and "val divergence" in output and "success" not in output
    for command in (["report", tmp_path / "run"], ["show", tmp_path / "run"]):
        assert main(list(map(str, command))) == 0


def silent_agent(row, endpoint):
    """It rewrites its history, and returns no reward."""
    for text in ("Say something.", "Walk."):
        client_of(endpoint).chat.completions.create(model=endpoint.model, messages=[{"role": "user", "content": text}])


def test_an_agent_that_gives_no_reward(make_config, teacher):
    config = make_config(
        teacher={"name": teacher},
        env={"name": "agent", "run": silent_agent},
        rollout={"think_budget": None},
        filter={"strategy": "none"},
        train=TRAIN | {"steps": 1},
    )
    rows, _, seen = run_and_watch(config)
    assert all(episode["turns"][1]["context"] for episode in assert_pure(config, teacher, rows, seen))


@pytest.mark.slow
def test_stale_batches(make_config, teacher, monkeypatch):
    """The divergence is that of the present weights, at whatever tokens the older ones sampled."""
    start_early(monkeypatch.setattr)
    config = make_config(teacher={"name": teacher, "alone": True}, rollout={"staleness": 2}, train=TRAIN | {"steps": 3})
    rows, _, seen = run_and_watch(config)
    assert rows[-1]["rollout/stale_tokens"]
    assert_pure(config, teacher, rows, seen, step=3)


@pytest.mark.slow
def test_images_are_refused_but_go_with_the_exact_kl(make_config, tmp_path_factory):
    seeing = {
        "model": {"name": vision_folder(tmp_path_factory, "qwen3_vl")},
        "env": {"name": "tests.support.vision:Gallery"},
    }
    rows = train(make_config(algorithm={"kl_coef": 0.1, "kl_estimator": "exact"}, train=TRAIN, **seeing))
    assert abs(rows[0]["train/kl"]) < 1e-6 < rows[1]["train/kl"]
    with pytest.raises(UserError, match="cannot be shown images"):
        train(make_config(teacher=seeing["model"], output_dir=str(tmp_path_factory.mktemp("run")), **seeing))


@pytest.mark.slow
def test_a_teacher_alone_on_a_task_with_rewards(make_config, teacher, caplog):
    config = make_config(teacher={"name": teacher, "alone": True, "divergence": "forward"}, train=TRAIN | {"steps": 7})
    rows, _, seen = run_and_watch(config)
    assert_pure(config, teacher, rows, seen, "forward")
    assert rows[-1]["train/teacher_divergence"] < 0.8 * rows[0]["train/teacher_divergence"]
    assert "stuck" not in caplog.text
    returns = torch.tensor([episode["return"] for episode in episodes_of(config, 1)]).view(3, 4)
    assert rows[0]["rollout/reward_variance"] == pytest.approx(returns.var(1).mean().item())


def test_entropy_that_rises_on_the_way_to_a_teacher_is_no_harm(make_config):
    def finding(divergences):
        rows = [
            {"step": n + 1, "rollout/entropy": 0.1 + n / 4, "train/teacher_divergence": own}
            for n, own in enumerate(divergences)
        ]
        return finding_of(rows, make_config(teacher={"name": "t"}))

    assert all(finding([20 / (n + 1) for n in range(count)]) is None for count in range(1, 14))
    assert "entropy" in finding([1 + n / 4 for n in range(13)]).kind


def test_the_guides_config_from_the_command_line(tiny_model, teacher, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs/guides/distillation.md").read_text()
    Path("config.yaml").write_text(guide.split("```yaml\n")[1].split("```")[0])
    write_rows(tmp_path, [{"prompt": [{"role": "user", "content": f"Say {n}."}]} for n in range(40)], "prompts.jsonl")
    small = f"model.name={tiny_model}", f"teacher.name={teacher}", "rollout.prompts=4", "rollout.max_tokens=4"
    assert main(["train", "config.yaml", *small, "train.steps=1", "sft.data=elsewhere.jsonl"]) == 0
    assert main(["show", "runs/fastragen"]) == 0
    assert ": no reward" in capsys.readouterr().out
    assert main(["eval", "config.yaml", *small]) == 2
    assert "Only training with a teacher can go without" in capsys.readouterr().err


@pytest.mark.slow
def test_an_agent_whose_reward_is_missing_or_malformed(make_config, teacher, tmp_path):
    def config(name, reward_of):
        def agent(row, endpoint):
            silent_agent(row, endpoint)
            return reward_of(next(calls))

        calls = count()
        return make_config(
            teacher={"name": teacher},
            env={"name": "agent", "run": agent},
            rollout={"think_budget": None},
            train={"steps": 1},
            gradients={"every": 1, "buckets": 1},
            output_dir=str(tmp_path / name),
        )

    (row,) = train(config("sometimes", lambda call: 1.0 if call % 2 else None))
    assert (row["train/unrewarded_episodes"], row["train/reward"], row["train/success"]) == (6, 1, 1)
    assert (row["rollout/reward_variance"], row["gradients/1/task"]) == (0, 0)
    with pytest.raises(RunError, match="must return its reward"):
        train(config("malformed", lambda _: {"correct": 1.0, "text": "so"}))


@pytest.mark.parametrize("alone", [False, True])
def test_in_sft(make_config, teacher, tmp_path, alone):
    chats = [
        [("user", f"Walk {n}."), ("assistant", "up" * n), ("user", "Go."), ("assistant", "left")] for n in (1, 5, 9)
    ]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    config = for_warm_start(
        make_config(
            teacher={"name": teacher, "alone": alone},
            sft={"data": write_rows(tmp_path, rows)},
            train=TRAIN | {"steps": 1},
        )
    )
    rows, _, seen = run_and_watch(config)
    if alone:
        assert_pure(config, teacher, rows, seen)
        return
    (model, gradients), frozen = seen[0], load(teacher)
    model.zero_grad()
    parts = [divergences(model, frozen, own) - logprobs_and_entropy(model, own)[0] for own in episodes_of(config, 1)]
    torch.cat(parts).mean().backward()
    assert_same_gradients(gradients, take_gradients(model), 2e-4)


@pytest.mark.slow
def test_the_exact_kl_has_no_gradient_at_the_start_and_shows_in_the_dominance(make_config):
    exact = {"kl_coef": 5.0, "kl_estimator": "exact", "entropy_coef": 0}
    first, second = train(make_config(algorithm=exact, train=TRAIN, gradients={"every": 1, "buckets": 1}))
    assert (first["train/kl"], first["gradients/1/kl"], first["train/dominance"]) == pytest.approx((0, 0, 0), abs=1e-4)
    assert min(second["train/kl"], second["gradients/1/kl"], second["train/dominance"]) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("entropy_coef", [0.3, -0.3])
def test_the_dominance_of_an_exact_kl_beside_an_entropy_term(make_config, entropy_coef):
    """It is an estimate from the sampled tokens, of these norms at the logits."""
    algorithm = {"kl_coef": 0.3, "kl_estimator": "exact", "entropy_coef": entropy_coef}
    settings = {
        "filter": {"strategy": "none"},
        "rollout": {"prompts": 16},
        "train": TRAIN | {"mini_batch": 64, "token_budget": 4096, "lr": 1e-2},
    }
    rows, start, seen = run_and_watch(config := make_config(algorithm=algorithm, **settings))
    episodes, norms = episodes_of(config, 2), torch.zeros(2)
    for episode, advantage in zip(episodes, advantages_of(episodes), strict=True):
        logits = logits_of(seen[1][0], episode).detach().requires_grad_()
        logprobs, labels = logits.log_softmax(1), [episode["tokens"][i] for i in episode["sampled"]]
        kl = divergence_of(logits, logits_of(start, episode).detach(), "reverse")
        terms = (
            advantage * logprobs[range(len(labels)), labels],
            0.3 * kl + entropy_coef * (logprobs.exp() * logprobs).sum(1),
        )
        norms += torch.stack(
            [torch.autograd.grad(own.mean(), logits, retain_graph=True)[0].square().sum() for own in terms]
        )
    assert rows[1]["train/dominance"] == pytest.approx((norms[1].sqrt() / norms.sqrt().sum()).item(), rel=0.2)


def retokenized(change):
    def build(folder):
        random_model().save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        file = Path(folder) / "tokenizer.json"
        change(saved := json.loads(file.read_text()))
        file.write_text(json.dumps(saved))
        return str(folder)

    return build


def swap_two_tokens(saved):
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]


def an_adapter(folder):
    folder.mkdir()
    (folder / "adapter_config.json").write_text("{}")
    return str(folder)


@pytest.mark.parametrize(
    ("build", "changes", "message"),
    [
        (retokenized(swap_two_tokens), {}, r"another tokenizer .* is 'a' for the student, and 'b' for the teacher"),
        (lambda folder: save_model(folder, make_model("bloom")), {}, "the teacher cannot share prefixes"),
        (an_adapter, {}, "--merged"),
        (lambda folder: str(folder), {}, "teacher.name: cannot find a model"),
        (
            lambda folder: save_model(folder, random_model(max_position_embeddings=512)),
            {"rollout": {"max_context": 1024}},
            "the teacher's context is 512",
        ),
    ],
)
def test_an_unsuitable_teacher_is_refused_before_any_weights_load(
    make_config, tmp_path, monkeypatch, build, changes, message
):
    config = make_config(teacher={"name": build(tmp_path / "teacher")}, **changes)
    monkeypatch.delattr(Pretrained, "__init__")
    with pytest.raises(UserError, match=message):
        fastragen.train(config)


@pytest.mark.slow
def test_a_teacher_may_have_further_special_tokens_and_a_shorter_context(make_config, tmp_path):
    random_model(max_position_embeddings=512).save_pretrained(tmp_path / "teacher")
    (tokenizer := byte_tokenizer()).add_tokens([AddedToken("<tool>", special=True)])
    tokenizer.save_pretrained(tmp_path / "teacher")
    assert make_trainer(make_config(teacher={"name": str(tmp_path / "teacher")})).parts.context == 512


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": {"coef": 2}}, "teacher.coef has no effect without a teacher.name"),
        ({"teacher": {"name": "t"}, "train": {"early_stop": True}}, "a teacher still teaches"),
        ({"teacher": {"name": "t", "alone": True}, "algorithm": {"name": "ppo"}}, "algorithm.name=ppo has no effect"),
        ({"algorithm": {"kl_coef": 1, "kl_estimator": "exact", "kl_in": "reward"}}, "kl_in=loss"),
    ],
)
def test_conflicts(make_config, changes, message):
    with pytest.raises(ValueError, match=message):
        make_config(**changes)


def test_plan_counts_the_teacher(make_config, tmp_path, capsys):
    AutoConfig.for_model("qwen2", **QWEN25_3B).save_pretrained(tmp_path / "teacher")
    (tmp_path / "config.yaml").write_text(dump_config(make_config(teacher={"name": str(tmp_path / "teacher")})))
    for gpus in (1, 4):
        assert main(["plan", str(tmp_path / "config.yaml"), "--gpus", str(gpus), "--json"]) == 0
        phases = json.loads(capsys.readouterr().out)["phases"]
        assert phases["rollout"]["the teacher"] == pytest.approx(3.086e9 * 2 / 2**30 / gpus, abs=0.01)
        assert (phases["update"]["the teacher"] > phases["rollout"]["the teacher"]) == (gpus > 1)
