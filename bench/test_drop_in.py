"""Prefix sharing in other people's loops: TRL's update with and without it, and a batch that has nothing to share."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM

from bench import steps
from bench.conftest import DEVICE, timed
from bench.steps import Workload
from fastragen import shared_logprobs
from tests.support.helpers import take_gradients
from tests.support.memory import workspace

SHORT, LONG = Workload(2, 272, 48, steps=2), Workload(1, 1967, 48)
UPDATES = {
    "2 prompts of 305 × 8 × 48": (SHORT, {}),
    "the same with bnpo, which takes a further forward pass": (replace(SHORT, steps=1), {"loss_type": "bnpo"}),
    "1 prompt of 2,000 × 8 × 48, checkpointed": (LONG, {"gradient_checkpointing": True}),
}


@pytest.mark.parametrize("name", UPDATES)
def test_trls_update(name, note):
    if find_spec("trl") is None:
        pytest.skip("TRL is not installed; run `make bench`")
    workload, settings = UPDATES[name]
    plain, shared = (steps.measure("TRL", workload, shares=shares, **settings) for shares in (False, True))
    note(
        f"TRL's update, {name}, {DEVICE}\n  by itself: {steps.describe(plain)}\n"
        f"  with share_prefixes: {steps.describe(shared)}\n"
        f"    {plain['time/update'] / shared['time/update']:.2f}× as fast, "
        f"in {shared['GiB'] / plain['GiB']:.2f}× the memory"
    )


@pytest.mark.parametrize("scored", [48, 255])
def test_nothing_to_share(scored, note):
    """transformers is at its best: no padding, logits only where they are scored, and no entropy."""
    model = AutoModelForCausalLM.from_pretrained(steps.MODEL, dtype=torch.float32).to(DEVICE)
    input_ids = torch.randint(100, 49152, (4, 256), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    loss_mask = (torch.arange(256, device=DEVICE) >= 256 - scored).expand(4, -1)

    def plain():
        logits = model(input_ids[:, :-1], use_cache=False, logits_to_keep=scored).logits
        return -torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), input_ids[:, -scored:].flatten(), reduction="sum"
        )

    def update(score):
        (total := score()).backward()
        take_gradients(model)
        return total.item()

    ways = plain, lambda: shared_logprobs(model, input_ids, None, loss_mask)[0].sum()
    (expected, plain_bytes), (total, our_bytes) = (workspace(lambda way=way: update(way), DEVICE) for way in ways)
    rounds = [[timed(lambda way=way: update(way))[0] for way in ways] for _ in range(5)]
    plain_time, our_time = map(min, zip(*rounds, strict=True))
    note(
        f"nothing to share, 4 × 256 tokens with {scored} scored, {DEVICE}: transformers {plain_time:.2f} s, "
        f"shared_logprobs {our_time:.2f} s: {our_time / plain_time:.3f}× the time, "
        f"{our_bytes / plain_bytes:.2f}× the memory"
    )
    assert total == pytest.approx(expected, rel=1e-5)
