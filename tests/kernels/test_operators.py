"""The kernels under `torch.compile`, and as well-behaved operators."""

from functools import partial

import pytest
import torch
from torch.profiler import profile

from fastragen_kernels import cross_scores, linear_logprobs, linear_loss, logits_logprobs
from tests.support.heads import both_backends, both_backends_triton_slow, make_inputs
from tests.support.tiers import exhaustive_case, slow_case


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize("dtype", [exhaustive_case(torch.float32), slow_case(torch.bfloat16)])
def test_opcheck(triton, dtype):
    hidden, weight, labels = make_inputs((5,), 16, 40, dtype)
    bias, logits, terms, ops = torch.randn(40), (hidden @ weight.T)[None], torch.rand(5, 5), torch.ops.fastragen
    allowed = torch.full((5, 2), -1, dtype=torch.int32)
    leaf = partial(torch.asarray, copy=True, requires_grad=True)
    for operator, arguments in [
        (ops.head, (leaf(hidden), leaf(weight), leaf(bias), labels, allowed, 0.7, 5.0, True, triton)),
        (ops.head, (leaf(hidden), weight, None, labels, None, 1.0, None, False, triton)),
        (ops.head_backward, (hidden, weight, bias, labels, allowed, terms, 0.7, 5.0, triton, [True, False, True])),
        (ops.cell_sums, (leaf(terms[0]), labels % 3, 4, triton)),
        (ops.logits_summary, (leaf(logits), labels, 0.7, triton, False)),
        (ops.logits_backward, (logits, labels, terms, 0.7, triton)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def everything(hidden, weight, labels, backend):
    logprobs, entropy = linear_logprobs(hidden, weight, labels, temperature=0.7, backend=backend)
    matrix = cross_scores(hidden, weight, labels, labels % 6, (2, 3), softcap=5.0, backend=backend)
    return logprobs, entropy, matrix, *logits_logprobs(hidden @ weight.T, labels, backend=backend)


@pytest.mark.parametrize(
    ("backend", "compiler"),
    [exhaustive_case("torch", "aot_eager"), slow_case("triton", "aot_eager"), exhaustive_case("torch", "inductor")],
)
def test_one_full_graph_serves_every_token_count(backend, compiler):
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (7, 21, 33):
        hidden, weight, labels = make_inputs((2, tokens), 16, 50)
        labels[0, : tokens // 2] = -100
        leaves = hidden.requires_grad_(), weight.requires_grad_()
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            actual, expected = compiled(*leaves, labels, backend), everything(*leaves, labels, backend)
        upstream = [torch.randn_like(output) for output in expected]
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(outputs, leaves, upstream) for outputs in (actual, expected)))
    labels[1, 0] = 50
    with pytest.raises(RuntimeError, match="labels holds a value that is out of range"):
        compiled(*leaves, labels, backend)


def test_compiled_under_autocast_with_rubbish_in_ignored_rows():
    hidden, weight, labels = make_inputs()
    labels[3], hidden[3] = -100, torch.nan
    compiled = torch.compile(linear_logprobs, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (f(hidden, weight.requires_grad_(), labels)[0] for f in (compiled, linear_logprobs))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), weight) for output in (actual, expected)))


@both_backends
def test_the_host_waits_once_for_the_labels_and_never_again(backend, monkeypatch):
    """Counts the operations whose result the host needs. The profiler also sees those inside our operators."""
    hidden, weight, labels = make_inputs()
    labels[::3] = -100
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: (reads.append(1), tolist(tensor))[1])
    with profile() as profiler:
        sum(output.sum() for output in everything(hidden.requires_grad_(), weight, labels, backend)).backward()
        linear_loss(hidden, weight, labels, torch.add, backend=backend)
    waits = [e for e in profiler.events() if e.name in ("aten::item", "aten::nonzero", "aten::masked_select")]
    # What PyTorch's own CPU operators read inside themselves says nothing of a GPU.
    ours = [
        e.name
        for e in waits
        if e.cpu_parent is None
        or not e.cpu_parent.name.startswith("aten::")
        or e.cpu_parent.name in ("aten::is_nonzero", "aten::index")
    ]
    assert (len(reads), ours) == (4, [])


@both_backends_triton_slow
def test_every_run_gives_the_same_bits(backend):
    hidden, weight, labels = make_inputs((150,), 24, 700, torch.bfloat16)
    leaves = hidden.requires_grad_(), weight.requires_grad_()

    def run():
        outputs = *everything(*leaves, labels, backend), linear_loss(*leaves, labels, torch.add, backend=backend)[0]
        return *outputs, *torch.autograd.grad(sum(output.sum() for output in outputs), leaves)

    torch.testing.assert_close(run(), run(), rtol=0, atol=0)
