"""Every algorithm, through the one loop."""

import copy
import zlib
from statistics import fmean, stdev

import pytest
import torch

from fastragen.startup import assembly
from tests.support.helpers import assert_same_gradients, read_lines, take_gradients
from tests.support.jobs import results
from tests.support.reference import sequence_logprobs
from tests.support.synthetic import random_model, save_model
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import assert_really_trained, make_trainer, spy, train

WORDS = ["up", "down", "left", "right"]


class Match:
    """Each of four words wants its own quarter of the answers, so a policy that ignores the word gets 25% at most."""

    max_actions = 1

    def reset(self, *, seed, options):
        self.wanted = seed % 4
        return f" {WORDS[self.wanted]}" * 30, {}

    def step(self, action):
        right = zlib.crc32(action.encode()) % 4 == self.wanted
        return "", float(right), True, False, {"success": right}


NO_PENALTY = {"invalid_penalty": 0}


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"name": "grpo"}},
        *(exhaustive_case({"algorithm": {"name": name}}) for name in ("dr_grpo", "dapo", "rloo")),
        slow_case({"algorithm": {"name": "ppo"}, "critic": {"lr": 3e-3}}),
        slow_case({"lora": {"rank": 8, "alpha": 16}}),
    ],
    ids=["grpo", "dr_grpo", "dapo", "rloo", "ppo", "lora"],
)
def test_it_learns_a_task_whose_answer_depends_on_the_input(make_config, changes):
    rollout = {"prompts": 4, "group_size": 16, "max_turns": 1, "max_tokens": 1, "think": False, "think_budget": None}
    rows = train(
        make_config(
            env={"name": "tests.update.test_algorithms:Match"},
            rollout=rollout | {"save_every": 0},
            train={"steps": 40, "lr": 5e-3, "mini_batch": 64},
            eval={"every": 40, "episodes": 64},
            **changes,
        )
    )
    assert rows[0]["val/success"] < 0.45
    assert rows[-1]["val/success"] > 0.9


def values_of(critic, episode):
    return critic(torch.tensor([episode["tokens"]])).logits[0, [i - 1 for i in episode["sampled"]], 0]


def last_tokens(episode):
    """For each turn, the index of its last sampled token."""
    return [sum(position < turn["end"] for position in episode["sampled"]) - 1 for turn in episode["turns"]]


@pytest.mark.parametrize(("credit", "kl_in", "estimator"), [("episode", "loss", "k2"), ("turn", "reward", "k1")])
def test_ppo_is_the_textbooks(make_config, tmp_path, credit, kl_in, estimator):
    """The second step, when policy and critic have moved: by episode, on transformers' own forward pass."""
    config = make_config(
        filter={"strategy": "top_k_abs", "value": 2},
        algorithm={"name": "ppo", "gamma": 0.9, "lam": 0.8, "entropy_coef": 0.05, "credit": credit}
        | {"kl_coef": 0.3, "kl_in": kl_in, "kl_estimator": estimator},
        critic={"lr": 1e-2, "value_clip": 0.05},
        train={"lr": 3e-3, "mini_batch": 4, "token_budget": 100, "max_grad_norm": 1e9},
    )
    trainer = make_trainer(config)
    reference = copy.deepcopy(trainer.parts.policy.decoder.model)
    policies = spy(trainer.learner.optimizer, trainer.parts.policy.decoder.model)
    critics = spy(trainer.learner.critic.optimizer, trainer.parts.critic.decoder.model)
    row = trainer.run()[-1]

    episodes = [e for e in read_lines(tmp_path / "run/rollouts/train_000002.jsonl") if e["kept"]]
    with torch.no_grad():
        for e in episodes:
            e["old"], e["ref"] = (
                sequence_logprobs(m, e["tokens"], e["sampled"])[0] for m in (policies[2][0], reference)
            )
            e["values"], ends = values_of(critics[2][0], e), last_tokens(e)
            rewards = -0.3 * (e["old"] - e["ref"]) * (kl_in == "reward")
            for end, turn in zip(ends, e["turns"], strict=True):
                rewards[end if credit == "turn" else -1] += sum(turn["rewards"])
            e["advantages"], following, value = torch.zeros(len(rewards)), 0, 0
            for t in reversed(range(len(rewards))):
                gamma = 0.95 if credit == "turn" and t in ends else 0.9
                following = rewards[t] + gamma * value - e["values"][t] + gamma * 0.8 * following
                e["advantages"][t], value = following, e["values"][t]
    everyone, value_losses, clipped_values = torch.cat([e["advantages"] for e in episodes]), [], 0
    for index, batch in ((2, episodes[:4]), (3, episodes[4:])):
        (policy, policy_gradients), (critic, critic_gradients) = policies[index], critics[index]
        policy.zero_grad(), critic.zero_grad()
        tokens, loss, value_loss = sum(len(e["sampled"]) for e in batch), 0, 0
        for e in batch:
            new, entropy = sequence_logprobs(policy, e["tokens"], e["sampled"])
            ratio, advantage = (new - e["old"]).exp(), (e["advantages"] - everyone.mean()) / everyone.std()
            surrogate = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.28))
            surrogate = torch.where(advantage < 0, torch.minimum(surrogate, -3 * advantage), surrogate)
            loss += (surrogate - 0.05 * entropy + 0.3 * (new - e["ref"]) ** 2 / 2 * (kl_in == "loss")).sum() / tokens
            values, target = values_of(critic, e), e["advantages"] + e["values"]
            clipped = e["values"] + (values - e["values"]).clamp(-0.05, 0.05)
            clipped_values += ((clipped - target).abs() > (values - target).abs() + 1e-4).sum()
            value_loss += torch.maximum((values - target) ** 2, (clipped - target) ** 2).sum() / 2 / tokens
        (loss + value_loss).backward()
        value_losses.append(value_loss.item())
        assert_same_gradients(policy_gradients, take_gradients(policy), 1e-4)
        assert_same_gradients(critic_gradients, take_gradients(critic), 1e-4)
    assert clipped_values > 0
    assert row["critic/loss"] == pytest.approx(fmean(value_losses), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dr_grpo", {}),
        ("rloo", {}),
        ("dapo", {}),
        ("grpo", {"filter": {"strategy": "none", "soft_weights": True}}),
        ("rloo", {"filter": {"strategy": "none", "extremes": 1, "loss_scale": "sqrt"}}),
    ],
)
def test_the_group_algorithms_are_their_formulas(make_config, tmp_path, name, changes):
    settings = {"algorithm": {"name": name, "entropy_coef": 0}, "train": {"steps": 1, "max_grad_norm": 1e9}}
    trainer = make_trainer(make_config(**settings, **changes, rollout={"max_tokens": 30, "think_budget": 25}))
    seen = spy(trainer.learner.optimizer, trainer.parts.policy.decoder.model)
    trainer.run()
    ((model, actual),), played = seen, read_lines(tmp_path / "run/rollouts/train_000001.jsonl")
    kept, loss = [e for e in played if e["kept"]], 0
    assert len({len(e["sampled"]) for e in kept}) > 1
    spreads = [stdev(e["return"] for e in played if e["group"] == group) for group in range(3)]
    for e in kept:
        others = [other["return"] for other in kept if other["group"] == e["group"] and other is not e]
        group, tokens = [*others, e["return"]], sum(len(other["sampled"]) for other in kept)
        standardized = (e["return"] - fmean(group)) / (stdev(group) + 1e-6)
        weight = {
            "dr_grpo": (e["return"] - fmean(group)) / len(kept),
            "rloo": (e["return"] - fmean(others)) / tokens * (0.5**0.5 if changes else 1),
            "dapo": standardized / tokens,
            "grpo": standardized * spreads[e["group"]] / max(spreads) / len(e["sampled"]) / len(kept),
        }[name]
        loss -= weight * sequence_logprobs(model, e["tokens"], e["sampled"])[0].sum()
    model.zero_grad()
    loss.backward()
    assert_same_gradients(actual, take_gradients(model), 1e-4)


@pytest.mark.parametrize(
    ("period", "resamples", "played", "kept"), [(1, 3, 3, 3), (2, 3, 6, 3), (3, 1, 6, 2), (0, 2, 9, 0)]
)
def test_dapo_refills_its_batch_with_new_tasks_within_a_bound(make_config, tmp_path, period, resamples, played, kept):
    rows = train(
        make_config(
            env={"name": "tests.support.tasks:Flat", "period": period},
            algorithm={"name": "dapo", "max_resamples": resamples},
            filter={"strategy": "none"},
            rollout=NO_PENALTY,
        )
    )
    assert [(row["rollout/groups_played"], row["rollout/groups_kept"]) for row in rows] == [(played, kept)] * 2
    episodes = [e for path in sorted(tmp_path.glob("run/rollouts/train_*")) for e in read_lines(path)]
    assert [e["seed"] - episodes[0]["seed"] for e in episodes[::4]] == list(range(2 * played))
    assert all(e["seed"] % period == 0 for e in episodes if e["kept"])


@pytest.mark.slow
def test_the_critic_warms_up_alone_and_then_each_learning_rate_does(make_config):
    config = make_config(
        algorithm={"name": "ppo"}, critic={"warmup": 2, "lr": 3e-3}, train={"steps": 6, "lr_warmup": 3}
    )
    trainer, rates = make_trainer(config), []
    trainer.learner.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    )
    rows = trainer.run()
    assert [(row["critic/updates"], row["train/updates"]) for row in rows] == [(1, 0)] * 2 + [(1, 1)] * 4
    assert rates == [row["train/lr"] for row in rows[2:]] == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3, 1e-3])
    assert [row["critic/lr"] for row in rows] == pytest.approx([1e-3, 2e-3] + [3e-3] * 4)
    assert all(row["rollout/logprob_gap"] < 1e-3 for row in rows)


def test_gradients_are_clipped_and_their_norm_is_logged_from_before(make_config):
    trainer = make_trainer(make_config(train={"steps": 1, "max_grad_norm": 0.01}))
    seen = spy(trainer.learner.optimizer, trainer.parts.policy.decoder.model)
    assert trainer.run()[0]["train/grad_norm"] > 0.1
    assert torch.cat([g.flatten() for g in seen[0][1].values()]).norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "models"),
    [
        ({}, 1),
        ({"algorithm": {"kl_coef": 0.1}}, 2),
        ({"algorithm": {"kl_coef": 0.1}, "lora": {"rank": 2}}, 1),
        ({"algorithm": {"name": "ppo"}}, 2),
    ],
)
def test_no_model_is_loaded_that_is_not_needed(make_config, monkeypatch, changes, models):
    loads, load = [], assembly.load_model
    monkeypatch.setattr(assembly, "load_model", lambda name: (loads.append(name), load(name))[1])
    make_trainer(make_config(**changes))
    assert len(loads) == models


def test_a_critic_whose_values_are_near_0_on_a_model_that_cannot_share_prefixes(make_config, tmp_path):
    model = {"name": save_model(tmp_path / "m", random_model("olmo")), "dtype": "bfloat16"}
    rows = train(
        make_config(model=model, algorithm={"name": "ppo"}, critic={"lr": 1e-3}, train={"mini_batch": 2}, seed=1)
    )
    assert all(row["critic/updates"] for row in rows)


@pytest.mark.slow
def test_no_early_stop_before_the_policy_has_been_trained(make_config):
    stuck = {
        "env": {"name": "tests.support.tasks:Flat", "period": 0},
        "rollout": NO_PENALTY,
        "eval": {"every": 1},
    }
    config = make_config(
        algorithm={"name": "ppo"}, critic={"warmup": 6}, train={"steps": 20, "early_stop": True}, **stuck
    )
    assert train(config)[-1]["step"] == 11


def test_ppo_needs_no_groups(make_config):
    config = make_config(algorithm={"name": "ppo"}, rollout={"group_size": 1}, filter={"strategy": "none"})
    assert_really_trained(config, train(config))


@pytest.mark.parametrize(("level", "verdict"), [(1, "Solved: "), (0, "Stopped early: ")])
def test_an_early_stop_evaluates_saves_and_tells_a_solved_task_from_a_stuck_one(
    make_config, tmp_path, capsys, level, verdict
):
    config = make_config(
        env={"name": "tests.support.tasks:Flat", "period": 0, "level": level},
        rollout=NO_PENALTY | {"think": False, "think_budget": None, "max_turns": 4, "max_tokens": 3},
        train={"steps": 20, "early_stop": True},
        eval={"every": 100},
    )
    rows = train(config)
    assert (rows[-1]["step"], "val/success" in rows[-1]) == (5, True)
    assert (tmp_path / "run/checkpoints/step_000005").is_dir()
    assert results(config)[1]
    (ending,) = read_lines(tmp_path / "run/model/fastragen.json")
    assert ending["reason"].startswith(f"{verdict}the filter has kept nothing for 5 steps")
    assert ending["reason"] in capsys.readouterr().out
