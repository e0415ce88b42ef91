"""The fused divergence beside its bare matmuls and its peers, and a whole step of distillation beside TRL's."""

from importlib.util import find_spec

import pytest
import torch

from bench import steps
from bench.conftest import DEVICE
from bench.contenders import VOCAB, Case, Unavailable
from bench.divergences import Pair, divergence_contenders
from bench.steps import Workload

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
WORKLOADS = {
    "2 prompts of 305 × 8 × 48": Workload(2, 272, 48, steps=2),
    "16 prompts of 305 × 1 × 48": Workload(16, 272, 48, group_size=1),
}


@pytest.fixture(scope="module", params=["reverse", "forward", "jsd"])
def pair(request):
    tokens, dtype = (16384, torch.bfloat16) if DEVICE == "cuda" else (1024, torch.float32)
    return Pair(Case(tokens, 896, VOCAB, dtype, DEVICE), request.param)


@pytest.mark.parametrize("contender", list(divergence_contenders()), ids=lambda contender: contender[0])
def test_divergence(race, pair, contender):
    name, role, prepare = contender
    try:
        error = race(f"{pair.kind} divergence, both ways: {pair.student}", name, role, prepare(pair), pair.exact)
    except Unavailable as reason:
        pytest.skip(f"{name}: {reason}")
    limit = 1e-4 if pair.student.dtype == torch.float32 else 1e-2
    assert role == "floor" or error < (limit if role == "ours" else 0.1)


@pytest.mark.parametrize("name", WORKLOADS)
def test_whole_step(name, note):
    if find_spec("trl") is None:
        pytest.skip("TRL is not installed; run `make bench`")
    ours, peer = (steps.measure(contender, WORKLOADS[name], teacher=TEACHER) for contender in ("fastragen", "TRL"))
    note(
        f"a step of distillation, {name}, {DEVICE}\n  fastragen: {steps.describe(ours)}\n"
        f"  TRL: {steps.describe(peer)}\n"
        f"    fastragen is {peer['time/step'] / ours['time/step']:.2f}× as fast, "
        f"in {ours['GiB'] / peer['GiB']:.2f}× the memory"
    )
