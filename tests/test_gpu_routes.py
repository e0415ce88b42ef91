"""What a CPU can show of the GPU-only code. The CUDA kernels themselves are left to `make gpu-check`."""

import itertools
import json
import subprocess
import sys
import types

import pytest
import torch

from fastragen import selfcheck
from fastragen.errors import RunError
from fastragen.model import attention
from fastragen_kernels._triton import head as triton_head
from tests.helpers import ROOT
from tests.test_scoring import check_against_plain_scoring, make_model

CPU = torch.device("cpu")


def flash_contract(q, k, v, cu_q, cu_k, max_q, max_k, softmax_scale, causal, window_size, softcap=0.0):
    """FlashAttention-2's documented semantics: query i of n sees keys i + m − n − left to i + m − n + right of m."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    left, right = window_size[0], 0 if causal else window_size[1]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outputs = []
    for (a, b), (c, d) in zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * softmax_scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        ahead = torch.arange(d - c) - (torch.arange(b - a)[:, None] + (d - c) - (b - a))
        hidden = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v[c:d]))
    return torch.cat(outputs)


@pytest.fixture
def cuda_op_on_cpu():
    """PyTorch's own `varlen_attn` and its autograd run as they are, down to the two CUDA operators."""

    def attend(q, k, v, bounds, causal, options):
        window = options["window_size_left"], options["window_size_right"]
        return flash_contract(q, k, v, *bounds, options["scale"], causal, window)

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
        output = attend(q, k, v, (cu_q, cu_k, max_q, max_k), causal, options)
        return output, *(torch.empty(0) for _ in range(4))

    def backward(d_out, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng, unused, **options):
        _, pull_back = torch.func.vjp(lambda *x: attend(*x, (cu_q, cu_k, max_q, max_k), causal, options), q, k, v)
        return pull_back(d_out)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2"])
@pytest.mark.usefixtures("cuda_op_on_cpu")
def test_the_varlen_route_asks_pytorch_for_the_right_attention(model_type):
    check_against_plain_scoring(make_model(model_type), [30, 1000], route="varlen")


@pytest.mark.parametrize("model_type", ["qwen2", "gemma2"])
def test_the_flash_route_asks_for_the_right_attention(model_type, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_func=flash_contract))
    check_against_plain_scoring(make_model(model_type), [30, 1000], route="flash")


@pytest.mark.parametrize(
    ("fits", "installed", "softcap", "route"),
    [
        (True, True, 50.0, "flash"),
        (True, False, None, "varlen"),
        (True, False, 50.0, "sdpa"),
        (False, True, None, "sdpa"),
    ],
)
def test_choice_of_route(fits, installed, softcap, route, monkeypatch):
    monkeypatch.setattr(attention, "_fits_flash_kernels", lambda *_: fits)
    monkeypatch.setattr(attention, "has_flash_attn", lambda: installed)
    assert attention.choose_route(torch.empty(1, 1, 64), softcap) == route


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_start_up_check_passes_good_kernels_and_stops_a_wrong_one(dtype, monkeypatch):
    selfcheck.check_kernels(CPU, dtype, 48, None)
    original = triton_head.logit_grads
    monkeypatch.setattr(triton_head, "logit_grads", lambda *arguments: original(*arguments) * 1.05)
    with pytest.raises(RunError, match=r"(?s)disagree on the gradient of the hidden states.*train.kernels=torch"):
        selfcheck.check_kernels(CPU, dtype, 48, None)


@pytest.mark.usefixtures("cuda_op_on_cpu")
def test_the_start_up_check_stops_attention_that_ignores_its_window(monkeypatch):
    assert selfcheck.check_attention(CPU, torch.float32, 64, None, "varlen") == "varlen"
    varlen = attention.ROUTES["varlen"]
    monkeypatch.setitem(attention.ROUTES, "varlen", lambda *arguments: varlen(*arguments[:5], None, None))
    with pytest.raises(RunError, match="window 16"):
        selfcheck.check_attention(CPU, torch.float32, 64, None, "varlen")


@pytest.mark.slow
def test_gpu_check_rehearsal(tmp_path):
    command = ["-m", "tests.interpreter", "bench.gpu_check", "--rehearse", "--output", tmp_path / "results.json"]
    result = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "results.json").read_text())
    assert {check["status"] for check in report["checks"].values()} == {"passed"}
    assert report["checks"]["speed toy bf16"]["forward: linear_logprobs"] == "not timed"
