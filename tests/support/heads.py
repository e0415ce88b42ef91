"""Inputs and tolerances for the tests of the head's kernels."""

import pytest
import torch

from tests.support.tiers import slow_case

both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])
both_backends_triton_slow = pytest.mark.parametrize("backend", ["torch", slow_case("triton")])
GRADIENT_ERROR = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}


def make_inputs(shape=(37,), width=40, vocab=300, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(*shape, width), torch.randn(vocab, width) * 3 / width**0.5
    return hidden.to(dtype), weight.to(dtype), torch.randint(vocab, shape)
