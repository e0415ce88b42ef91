"""The simulated device catches planted faults, and lets the right code beside each pass."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.support.helpers import assert_near
from tests.support.simulated.device import simulated_device


def ones(*shape, **options):
    return torch.ones(shape or 3, device="cuda", **options)


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@triton.jit
def doubling_kernel(source, target):
    places = tl.arange(0, 4)
    tl.store(target + places, 2 * tl.load(source + places))


def doubled(values):
    result = torch.empty(4, device="cuda")
    doubling_kernel[(1,)](values, result)
    return result


class LeavingTheDevice(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.ones(3)


def test_tensors_say_where_they_are_and_compute_as_usual(gpu):
    host = torch.arange(3.0, requires_grad=True)
    with torch.device("cuda"):
        layer = torch.nn.Linear(3, 2)
    there = [
        host.cuda(),
        host.to("cuda", torch.float64),
        host.type_as(ones()),
        torch.tensor([1], device="cuda"),
        torch.as_tensor(np.ones(2), device="cuda"),
        ones().new_tensor([1]),
        torch.zeros_like(host, device="cuda"),
        ones()[1:].sum(),
        copy.deepcopy(ones()),
        layer.weight,
        torch.nn.Linear(3, 2).cuda().weight,
    ]
    assert {(tensor.device, tensor.is_cuda, tensor.is_cpu) for tensor in there} == {
        (torch.device("cuda:0"), True, False)
    }
    here = [host, ones().cpu(), torch.zeros_like(ones(), device="cpu"), torch.as_tensor(ones(), device="cpu")]
    assert {tensor.device.type for tensor in here} == {"cpu"}
    layer(host.cuda())[1].square().backward()
    assert (host.grad.device.type, layer.weight.grad.device.type) == ("cpu", "cuda")
    weight, bias = layer.weight[1].detach().cpu(), layer.bias[1].item()
    torch.testing.assert_close(host.grad, 2 * (weight @ host.detach() + bias) * weight)


def test_nothing_of_it_is_left_afterwards():
    with simulated_device():
        left = ones()
    assert (torch.cuda.is_available(), left.device.type, left.numpy().sum()) == (False, "cpu", 3)
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


REFUSED = {
    "mixed devices": (lambda: ones() + torch.ones(3), "same device"),
    "mixed devices in a list": (lambda: torch.cat([ones(), torch.ones(3)]), "same device"),
    "a host index in index_select": (lambda: ones().index_select(0, torch.tensor([0])), "same device"),
    "a device index into the host": (lambda: torch.ones(3)[ones(dtype=torch.long)], "same device"),
    "adding into a host scalar": (lambda: torch.zeros(()).add_(ones().sum()), "same device"),
    "mixed devices in a backward pass": (
        lambda: LeavingTheDevice.apply(ones(requires_grad=True)).sum().backward(),
        "same device",
    ),
    "numpy": (lambda: ones().numpy(), "to numpy"),
    "numpy by the array protocol": (lambda: np.asarray(ones()), "to numpy"),
    "the host's generator": (lambda: torch.randn(3, device="cuda", generator=torch.Generator()), "generator"),
    "the device's generator": (lambda: torch.randn(3, generator=torch.Generator("cuda")), "generator"),
    "another rank's device": (lambda: torch.ones(3, device="cuda:1"), "this process's device"),
    "a host tensor given to Triton": (lambda: doubled(torch.ones(4)), "cannot be accessed from Triton"),
    "an operator of the CPU's": (
        lambda: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*[ones(1, 1, 2, 8)] * 3),
        "'CUDA' backend",
    ),
    "an operator of CUDA's on the host": (
        lambda: torch.mm(*[torch.ones(2, 2).bfloat16()] * 2, out_dtype=torch.float32),
        "'CPU' backend",
    ),
    "an integer matmul": (lambda: ones(2, 2, dtype=torch.long) @ ones(2, 2, dtype=torch.long), "not implemented"),
    "pinning the device's memory": (lambda: ones().pin_memory(), "can be pinned"),
}


@pytest.mark.parametrize(("fault", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cuda_refuses_is_refused(gpu, fault, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        fault()


def test_what_cuda_allows_is_allowed(gpu):
    assert (ones() * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]
    assert torch.randn(3, device="cuda", generator=torch.Generator("cuda")).is_cuda
    assert doubled(ones(4)).tolist() == [2] * 4
    assert ones().numpy(force=True).tolist() == [1] * 3


def test_a_thread_sees_the_device_too(gpu):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: ones() * 2).result().is_cuda
        assert "same device" in str(pool.submit(lambda: ones() + torch.ones(3)).exception())


def test_memory_that_was_never_written_is_not_zeros(gpu):
    assert torch.empty(1000, device="cuda").isnan().all()


def grouped(dtype):
    offsets = torch.arange(1, 3, device="cuda", dtype=torch.int32)
    return torch._grouped_mm(ones(2, 8, dtype=dtype), ones(2, 8, 8, dtype=dtype), offsets)


WAITING = {
    "item": lambda values: values.sum().item(),
    "a condition": lambda values: bool(values.any()),
    "tolist": lambda values: values.tolist(),
    "a download": lambda values: values.cpu(),
    "a download to pageable memory": lambda values: torch.empty(3).copy_(values, non_blocking=True),
    "a blocking upload": lambda values: torch.ones(3).cuda(),
    "a tensor from a list": lambda values: values.new_tensor([1.0]),
    "a list as an index": lambda values: values[[0, 2]],
    "a mask": lambda values: values[values > 0],
    "nonzero": lambda values: values.nonzero(),
    "repeats without a size": lambda values: values.repeat_interleave(values.long()),
    "grouped_mm in fp32": lambda values: grouped(torch.float32),
    "synchronize": lambda values: torch.cuda.synchronize(),
}
NOT_WAITING = {
    "arithmetic": lambda values: values * 2,
    "an index on the device": lambda values: values[values.long()],
    "filling by a mask": lambda values: values.__setitem__(values > 1, 0),
    "filling a slice": lambda values: values.__setitem__(slice(1, None), 1),
    "repeats with a size": lambda values: values.repeat_interleave(values.long(), output_size=3),
    "grouped_mm in bf16": lambda values: grouped(torch.bfloat16),
    "a copy within the device": lambda values: values.to("cuda", copy=True),
}


@pytest.mark.parametrize("use", WAITING.values(), ids=WAITING)
def test_a_wait_is_counted_at_its_line_and_breaks_a_capture(gpu, use):
    values = ones()
    use(values)
    ((line, count),) = gpu.waits.items()
    assert line.startswith("simulated/test_device.py:") and count == 1
    with pytest.raises(RuntimeError, match="when stream is capturing"):
        captured(lambda: use(values))


@pytest.mark.parametrize("use", NOT_WAITING.values(), ids=NOT_WAITING)
def test_other_work_neither_waits_nor_breaks_a_capture(gpu, use):
    values = ones()
    use(values)
    assert not gpu.waits
    captured(lambda: use(values))[0].replay()
    assert gpu.replayed


def test_an_upload_from_pageable_memory_need_not_wait_but_cannot_be_captured(gpu):
    host = torch.ones(3)
    there = host.to("cuda", non_blocking=True)
    host.zero_()
    assert not gpu.waits
    assert there.tolist() == [1] * 3
    with pytest.raises(RuntimeError, match="when stream is capturing"):
        captured(lambda: host.to("cuda", non_blocking=True))


def test_a_capture_runs_nothing_and_a_replay_runs_no_python(gpu):
    values, total, factors = ones(4), torch.zeros(4, device="cuda"), [3]
    graph, result = captured(lambda: total.add_(doubled(values)) * factors[0])
    assert result.isnan().all() and not total.any()
    factors[0] = 100
    for value, expected in ((1, 6), (5, 36)):
        values.fill_(value)
        graph.replay()
        assert result.tolist() == [expected] * 4
    assert gpu.graphs == {"captures": 1, "replays": 2}
    assert gpu.replayed == {"doubling_kernel": 2, "add_": 2, "mul": 2}


@pytest.mark.parametrize("use", [torch.neg, doubled])
def test_a_graph_replayed_over_freed_memory(gpu, use):
    pool = [ones(4)]
    use(pool[0])
    graph, _ = captured(lambda: use(pool[0]))
    graph.replay()
    pool[0] = torch.cat([pool[0], ones(4)])
    with pytest.raises(RuntimeError, match="freed memory"):
        graph.replay()


def test_a_graph_copies_what_pinned_memory_holds_at_each_replay(gpu):
    inputs, outputs = torch.zeros(2, 3, pin_memory=True)
    graph, _ = captured(lambda: outputs.copy_(inputs.to("cuda", non_blocking=True) + 1, non_blocking=True))
    for value in (1, 2):
        inputs.fill_(value)
        graph.replay()
        torch.cuda.current_stream().synchronize()
        assert outputs.tolist() == [value + 1] * 3


ORDERINGS = {
    "wait_stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "wait_event": lambda side: side.record_event().wait(),
    "the host's wait": lambda side: side.synchronize(),
}


@pytest.mark.parametrize("use", [torch.neg, doubled, torch.Tensor.cpu])
@pytest.mark.parametrize("order", ORDERINGS.values(), ids=ORDERINGS)
def test_another_streams_result_must_be_waited_for(gpu, order, use):
    side = torch.cuda.Stream()
    too_early = side.record_event()
    with torch.cuda.stream(side):
        values = ones(4)
    too_early.wait()
    with pytest.raises(RuntimeError, match="another stream wrote"):
        use(values)
    order(side)
    use(values)


def test_a_non_blocking_download_arrives_only_when_the_host_has_waited_for_it(gpu):
    first, second = torch.zeros(2, 3).pin_memory()
    in_numpy = first.numpy()
    first.copy_(ones(), non_blocking=True)
    (event := torch.cuda.Event()).record()
    later = ones().to("cpu", non_blocking=True)
    assert np.isnan(in_numpy).all() and second.tolist() == [0] * 3 and later.is_pinned()
    for read in (first.tolist, first.sum):
        with pytest.raises(RuntimeError, match="has not waited"):
            read()
    event.synchronize()
    assert first.tolist() == [1] * 3
    with pytest.raises(RuntimeError, match="has not waited"):
        later.sum()


def test_pinned_memory_must_not_change_until_its_upload_has_ended(gpu):
    staging = torch.ones(3, pin_memory=True)
    there = staging.to("cuda", non_blocking=True)
    assert there.tolist() == [1] * 3  # which waits
    staging.numpy()[:] = 2
    there.copy_(staging, non_blocking=True)
    staging.numpy()[:] = 3
    with pytest.raises(RuntimeError, match="changed pinned memory"):
        there.copy_(staging, non_blocking=True)


@pytest.mark.parametrize("is_causal", [False, True])
def test_flash_attention_runs_on_the_device_alone(gpu, is_causal):
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, 5, 8, device="cuda").half().requires_grad_() for heads in (4, 2, 2)]
    output, normalizers, *_ = flash(*inputs, 0.0, is_causal, scale=0.3)
    key, value = (tensor.double().repeat_interleave(2, 1) for tensor in inputs[1:])
    scores = (inputs[0].double() @ key.mT * 0.3).masked_fill(ones(5, 5).triu(1).bool() & is_causal, -torch.inf)
    expected = scores.softmax(3) @ value
    gradients = [torch.autograd.grad(result.square().sum(), inputs) for result in (output, expected)]
    for actual, plain in [(output, expected), (normalizers, scores.logsumexp(3)), *zip(*gradients, strict=True)]:
        assert actual.is_cuda
        assert_near(actual, plain, 2e-3)
    with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
        flash(*(tensor.float() for tensor in inputs))
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        flash(*(tensor.cpu() for tensor in inputs))
