"""The fused head beside its bare matmuls, full logits and each installed peer."""

import pytest
import torch

from bench.conftest import DEVICE
from bench.contenders import HEAD_WIDTHS, VOCAB, Case, Unavailable, head_contenders

SHAPES = (
    [(16384, width, torch.bfloat16) for width in HEAD_WIDTHS.values()]
    if DEVICE == "cuda"
    else [(1024, 896, torch.float32)]
)


@pytest.fixture(scope="module", params=SHAPES, ids=lambda shape: f"H={shape[1]}")
def case(request):
    tokens, width, dtype = request.param
    return Case(tokens, width, VOCAB, dtype, DEVICE)


@pytest.mark.parametrize("contender", list(head_contenders()), ids=lambda contender: ": ".join(contender[:2]))
def test_head(race, case, contender):
    direction, name, role, prepare = contender
    try:
        error = race(f"head, {direction}: {case}", name, role, prepare(case), case.exact)
    except Unavailable as reason:
        pytest.skip(f"{name}: {reason}")
    except torch.OutOfMemoryError:
        if role == "ours":
            raise
        pytest.skip(f"{name} does not fit in this GPU")
    # A peer is only checked for having been asked the same question.
    assert role == "floor" or error < (0.1 if role != "ours" else 1e-4 if case.dtype == torch.float32 else 1e-2)
