"""Run the trainer in this process, and check what it did."""

import copy
import math

import torch
from transformers import AutoModelForCausalLM

from fastragen.config.purposes import for_reinforcement
from fastragen.distributed.world import World
from fastragen.trainer import Trainer, run_to_the_end
from tests.support.helpers import read_lines


def make_trainer(config):
    return Trainer(config, World())


def train(config, resume=False):
    run_to_the_end(for_reinforcement(config), resume)
    return read_lines(f"{config.output_dir}/metrics.jsonl")


def assert_really_trained(config, rows):
    steps = [row for row in rows if row["step"]]
    updated = [row for row in steps if row["train/updates"]]
    assert len(steps) == config.train.steps
    assert all(math.isfinite(row["train/loss"]) for row in steps)
    assert updated
    assert all(row["train/grad_norm"] > 0 for row in updated)
    # A batch that had ended before the last update may leave the present weights nothing to sample, and so no gap.
    checked = [row for row in updated if "rollout/logprob_gap" in row or row.get("rollout/stale_tokens") != 1]
    assert checked and all(row["rollout/logprob_gap"] < 1e-3 for row in checked)
    before = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32).state_dict()
    model, report = AutoModelForCausalLM.from_pretrained(f"{config.output_dir}/model", output_loading_info=True)
    assert not any(report.values())
    after = model.state_dict()
    assert all(not torch.equal(weight, before[name]) for name, weight in after.items() if weight.ndim == 2)


def spy(optimizer, model):
    """The weights and gradients at each of its steps."""
    seen = []
    optimizer.register_step_pre_hook(
        lambda *_: seen.append((copy.deepcopy(model), {k: p.grad.clone() for k, p in model.named_parameters()}))
    )
    return seen
