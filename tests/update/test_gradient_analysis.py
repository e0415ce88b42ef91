import copy
from statistics import fmean, variance

import pytest
import torch

from tests.support.helpers import read_lines
from tests.support.jobs import results
from tests.support.reference import sequence_logprobs
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import make_trainer, spy, train


@pytest.mark.slow
def test_each_terms_norm_in_each_bucket_of_the_unfiltered_batch(make_config, tmp_path):
    trainer = make_trainer(
        make_config(
            rollout={"prompts": 6},
            filter={"strategy": "top_k_abs", "value": 1},
            algorithm={"name": "dr_grpo", "kl_coef": 0.1},
            gradients={"every": 2, "buckets": 3},
            train={"steps": 3, "token_budget": 100},
        )
    )
    reference = copy.deepcopy(trainer.parts.policy.decoder.model)
    seen = spy(trainer.learner.optimizer, trainer.parts.policy.decoder.model)
    rows = trainer.run()
    assert ["gradients/1/task" in row for row in rows] == [True, True, False]

    model, episodes = seen[1][0], read_lines(tmp_path / "run/rollouts/train_000002.jsonl")
    groups = sorted((episodes[i : i + 4] for i in range(0, 24, 4)), key=lambda g: variance(e["return"] for e in g))
    for bucket in range(3):
        members, terms = groups[2 * bucket : 2 * bucket + 2], dict.fromkeys(("task", "kl", "entropy"), 0)
        for group in members:
            for e in group:
                logprobs, entropy = sequence_logprobs(model, e["tokens"], e["sampled"])
                gap = logprobs - sequence_logprobs(reference, e["tokens"], e["sampled"])[0].detach()
                terms["task"] += (e["return"] - fmean(other["return"] for other in group)) * logprobs.sum() / 8
                terms["kl"] += ((-gap).exp() + gap - 1).sum() / 8
                terms["entropy"] += entropy.sum() / 8
        for name, term in terms.items():
            gradients = torch.autograd.grad(term, list(model.parameters()), retain_graph=True)
            norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
            assert rows[1][f"gradients/{bucket + 1}/{name}"] == pytest.approx(norm, rel=1e-3)
        expected = fmean(variance(e["return"] for e in group) for group in members)
        assert rows[1][f"gradients/{bucket + 1}/reward_variance"] == pytest.approx(expected)


def test_buckets_are_of_one_size_and_a_kl_penalty_is_no_task_signal(make_config):
    _, row = train(
        make_config(
            env={"name": "tests.support.tasks:Flat", "period": 2},
            rollout={"prompts": 8, "invalid_penalty": 0},
            algorithm={"kl_coef": 0.01, "kl_in": "reward"},
            gradients={"every": 1},
        )
    )
    variances = sorted(row[f"rollout/group_variance/{group}"] for group in range(8))
    assert [row[f"gradients/{n}/reward_variance"] for n in range(1, 7)] == [variances[i] for i in (0, 1, 2, 4, 5, 7)]
    assert row["gradients/1/task"] == 0 < row["gradients/1/kl"]


@pytest.mark.parametrize("sharded", [exhaustive_case(False), slow_case(True)])
def test_training_is_bit_for_bit_the_same_with_it(make_config, tmp_path, sharded):
    found = []
    for every in (0, 1):
        config = make_config(
            algorithm={"name": "ppo", "kl_coef": 0.1},
            gradients={"every": 1, "buckets": 3} if every else {},
            train={"steps": 3, "mini_batch": 5},
            parallel={"cpu_offload": sharded},
            output_dir=str(tmp_path / str(every)),
        )
        train(config)
        found.append(results(config))
    (plain_rows, plain_weights), (rows, weights) = found
    assert all(row["train/updates"] and row["gradients/3/task"] > 0 for row in rows)
    assert [{key: row[key] for key in row if not key.startswith("gradients/")} for row in rows] == plain_rows
    torch.testing.assert_close(weights, plain_weights, rtol=0, atol=0)
