"""The MI matrix: prefix sharing and the fused head, against a full forward pass for each cell."""

import random

import pytest
import torch

from bench.conftest import DEVICE
from bench.reference import cell_by_cell
from bench.synthetic import SMOLLM2_135M, random_model
from fastragen import cross_score

GROUP = f"cross_score: 16 reasonings of 36-44 tokens × 2 prompts of 320, SmolLM2-135M's shape, fp32, {DEVICE}"


@pytest.fixture(scope="module")
def case():
    rng = random.Random(0)
    prompts = [rng.choices(range(49152), k=320) for _ in range(2)]
    reasonings = [rng.choices(range(49152), k=rng.randint(36, 44)) for _ in range(16)]
    return random_model("llama", attention="sdpa", **SMOLLM2_135M).to(DEVICE), prompts, reasonings


def test_full_forward_for_each_cell(race, case):
    race(GROUP, "a forward pass for each cell", "plain", lambda: cell_by_cell(*case))


def test_cross_score(race, case):
    race(GROUP, "cross_score", "ours", lambda: cross_score(*case))
    model, prompts, reasonings = case
    expected = cell_by_cell(model, prompts, reasonings[:2])
    torch.testing.assert_close(cross_score(*case)[:2], expected, rtol=1e-4, atol=0)
