"""Which models decode under CUDA graphs, and on which GPUs. tests/engines/test_graphs.py captures them."""

import pytest
import torch
from transformers import LlamaForCausalLM

from fastragen.model.hf.probe import abilities_of, captures_on
from tests.support.families import make_model

GPU = torch.device("cuda")


@pytest.mark.parametrize(
    ("chip", "dtype", "is_rocm", "expected"),
    [
        ((9, 0), torch.bfloat16, False, True),
        ((10, 0), torch.bfloat16, False, True),
        ((9, 0), torch.float32, False, False),
        ((8, 0), torch.bfloat16, False, False),
        ((12, 0), torch.bfloat16, False, False),
        ((9, 4), torch.bfloat16, True, False),
    ],
)
def test_a_mixture_is_captured_only_where_its_grouped_matmul_does_not_wait(chip, dtype, is_rocm, expected, monkeypatch):
    """The cases are those of `_grouped_mm_cuda`, in PyTorch's GroupedBlas.cpp."""
    mixture, dense = abilities_of(make_model("qwen3_moe")), abilities_of(make_model("qwen3"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: chip)
    monkeypatch.setattr(torch.version, "hip", "7.0" if is_rocm else None)
    assert captures_on(mixture, GPU, dtype) == expected
    assert captures_on(dense, GPU, dtype)


@pytest.mark.parametrize(
    ("implementation", "expected"),
    [("grouped_mm", (True, True)), ("batched_mm", (True, False)), ("eager", (False, False))],
)
def test_experts_are_judged_as_the_model_runs_them(implementation, expected):
    model = make_model("qwen3_moe")
    model.set_experts_implementation(implementation)
    abilities = abilities_of(model)
    assert (abilities.can_capture, abilities.groups_matmuls) == expected
    assert abilities.can_fuse


def _write_by_mask(hidden):
    hidden.clone()[hidden > 0] = hidden.sum()


@pytest.mark.parametrize(
    "use",
    [torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero, lambda hidden: hidden.sum().item(), _write_by_mask],
)
def test_a_model_that_waits_for_the_device_is_not_captured(use):
    class Waiting(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.norm.register_forward_hook(self.wait)

        def wait(self, _, __, hidden):
            use(hidden)

    abilities = abilities_of(Waiting(make_model("llama").config))
    assert (abilities.obstacle, abilities.can_capture) == (None, False)
