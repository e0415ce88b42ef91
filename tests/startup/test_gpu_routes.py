"""What a CPU can show of the GPU-only code. The CUDA kernels themselves are left to `make gpu-check`."""

import os
import types
from functools import partial

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllocMixin
from transformers import FalconConfig, FalconForCausalLM
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from fastragen.distributed.world import World
from fastragen.engines.vllm import engine as vllm
from fastragen.errors import RunError, UserError
from fastragen.model import cpu_linear
from fastragen.model.hf.probe import decoder_for
from fastragen.startup import selfcheck
from fastragen.startup.preflight import preflight
from fastragen_kernels.head.triton_backend import linear as triton_head
from fastragen_kernels.tree import launchers as triton_attention
from fastragen_kernels.tree.flash import PackageFlash, TorchFlash
from fastragen_kernels.tree.recurrence import scans
from tests.support.flash import CpuFlash
from tests.support.simulated.device import simulated_device
from tests.support.simulated.jobs import FEW_HEADS, assert_decoded_under_graphs
from tests.support.synthetic import TINY, random_model, save_model
from tests.support.tiers import slow_case
from tests.support.training import make_trainer, train

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [slow_case(torch.float32), torch.bfloat16])
def test_the_start_up_check_passes_good_kernels_and_stops_a_wrong_one(dtype, monkeypatch):
    selfcheck.check_kernels(CPU, dtype, 48, None)
    original = triton_head.logit_grads
    monkeypatch.setattr(triton_head, "logit_grads", lambda *arguments: original(*arguments) * 1.05)
    with pytest.raises(RunError, match=r"(?s)disagree on the gradient of the hidden states.*train.kernels=torch"):
        selfcheck.check_kernels(CPU, dtype, 48, None)


def test_the_start_up_check_stops_attention_that_ignores_its_window(monkeypatch):
    check = partial(selfcheck.check_attention, CPU, torch.float32, 64, None, heads=(2, 1), length=12)
    check()
    common = triton_attention._common
    monkeypatch.setattr(triton_attention, "_common", lambda *arguments: common(*arguments[:4], None, None))
    with pytest.raises(RunError, match="window 4"):
        check()


@pytest.mark.slow
def test_the_start_up_checks_compile_every_binary_that_the_run_uses(make_config, tmp_path, monkeypatch):
    """Triton specializes on constants, and on which arguments 16 divides. This model has a head with a bias."""
    backend, launched, run = make_backend(GPUTarget("cuda", 90, 32)), [], InterpretedFunction.run

    def recording(kernel, *arguments, grid, warmup, **keywords):
        jitted = JITFunction(kernel.fn, **kernel.kwargs)
        bind = create_function_from_signature(jitted.signature, jitted.params, backend)
        launched.append((kernel.fn.__name__, str(bind(*arguments, **keywords)[1])))
        return run(kernel, *arguments, grid=grid, warmup=warmup, **keywords)

    monkeypatch.setattr(InterpretedFunction, "run", recording)
    model = random_model("phi", num_hidden_layers=1, **FEW_HEADS)
    config = make_config(
        model={"name": save_model(tmp_path / "m", model)},
        rollout={"prompts": 2, "group_size": 2, "max_turns": 1, "max_tokens": 3, "think_budget": 2, "max_context": 99},
        algorithm={"kl_coef": 0.1},
        train={"steps": 1, "token_budget": 64},
        collapse={"every": 1},
    )
    with simulated_device() as gpu:
        trainer = make_trainer(config)
        checked = set(launched)
        launched.clear()
        (row,) = trainer.run()
        trainer.world.disconnect()
    assert_decoded_under_graphs(gpu)
    assert row["train/grad_norm"] > 0
    names = {name for name, _ in launched}
    assert {"decode_attention_kernel", "key_gradients_kernel", "summarize_kernel", "kept_grads_kernel"} <= names
    assert set(launched) - checked == set()


def test_one_gpus_gradients_are_allocated_on_the_stream_that_freed_their_room(make_config, tmp_path, gpu, monkeypatch):
    streams, allocate = set(), DefaultAllocMixin.allocate

    def noting(*arguments, **keywords):
        streams.add(torch.cuda.current_stream())
        return allocate(*arguments, **keywords)

    monkeypatch.setattr(DefaultAllocMixin, "allocate", noting)
    config = make_config(rollout={"max_context": 32, "cuda_graphs": False}, train={"kernels": "torch"})
    make_trainer(config).world.disconnect()  # which has run a trial pass
    assert streams == {torch.cuda.default_stream()}


@pytest.mark.parametrize(
    ("chip", "triton_version", "refused"), [((9, 0), "3.6.0", [False]), ((9, 0), "3.7.1", []), ((8, 0), "3.6.0", [])]
)
def test_fla_is_refused_only_for_mamba_on_hopper_with_an_old_triton(chip, triton_version, refused, monkeypatch):
    monkeypatch.setattr(scans, "find_spec", lambda _: True)
    monkeypatch.setattr("triton.__version__", triton_version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: chip)
    obstacle = partial(scans.obstacle_to_fla.__wrapped__, torch.device("cuda"))
    assert [is_delta_rule for is_delta_rule in (False, True) if obstacle(is_delta_rule)] == refused


@pytest.mark.parametrize(
    ("wanted", "is_installed", "chip", "expected"),
    [
        ("auto", True, (9, 0), PackageFlash),
        ("auto", True, (8, 0), type(None)),
        ("auto", False, (9, 0), type(None)),
        (True, False, (9, 0), TorchFlash),
        (True, True, (12, 0), TorchFlash),
        (False, True, (9, 0), type(None)),
    ],
)
def test_which_flash_attention_a_run_takes(make_config, tmp_path, monkeypatch, wanted, is_installed, chip, expected):
    monkeypatch.setattr("fastragen_kernels.tree.flash.distributions", lambda name: [name] * is_installed)
    model = {"name": save_model(tmp_path / "m", random_model(head_dim=64))}
    with simulated_device(capability=chip):
        assert type(preflight(make_config(model=model, train={"flash_attention": wanted}), World()).flash) is expected


def test_flash_attention_is_refused_where_it_would_do_nothing(make_config):
    with pytest.raises(UserError, match=r"train\.flash_attention needs Triton on an NVIDIA GPU"):
        preflight(make_config(train={"flash_attention": True}), World())


def test_the_start_up_check_stops_flash_attention_that_counts_in_bits():
    class InBits(CpuFlash):
        def forward(self, *arguments):
            output, normalizers = super().forward(*arguments)
            return output, normalizers * 1.4427

    check = partial(selfcheck.check_flash, CPU, torch.bfloat16, 64, (2, 1), False)
    check(flash := CpuFlash(shortest_side=5))
    assert flash.pairs == 2 * 78 + 24 * 12  # the branches' triangles and the trunk, without a window
    with pytest.raises(RunError, match=r"(?s)disagree on the output.*train.flash_attention=false"):
        check(InBits(shortest_side=5))


@pytest.mark.parametrize(("device", "swapped"), [("cpu", True), ("cuda", False)])
def test_onednn_is_not_used_for_weights_that_only_rest_on_the_cpu(device, swapped, monkeypatch):
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(cpu_linear, "_is_available", lambda: True)
    with decoder_for(model := random_model(), torch.device(device)).engaged():
        assert ("forward" in vars(model.lm_head)) == swapped


def test_cudnns_attention_is_off_in_every_pass_and_on_again_afterwards(make_config, tmp_path, monkeypatch):
    seen, attend = set(), torch.nn.functional.scaled_dot_product_attention

    def watching(*arguments, **keywords):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **keywords)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watching)
    falcon = FalconConfig(
        **{name: size for name, size in TINY.items() if name != "head_dim"}
    )  # it runs its own attention
    model = {"name": save_model(tmp_path / "m", FalconForCausalLM(falcon))}
    train(make_config(model=model, train={"steps": 1, "activation_checkpointing": True}, collapse={"every": 1}))
    assert seen == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


class GpuOnlyVllm:
    """What vLLM 0.34 does to its process on a GPU alone, by its source. test_vllm.py has the real one, on a CPU."""

    llm_engine = types.SimpleNamespace(
        apply_model=lambda _: [False],
        model_config=types.SimpleNamespace(max_model_len=99),
        vllm_config=types.SimpleNamespace(speculative_config=None, use_v2_model_runner=True),
        engine_core=types.SimpleNamespace(shutdown=None),
    )

    def __init__(self, *_):
        self.collective_rpc()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)

    def collective_rpc(self, *_, **__):
        torch.cuda.set_per_process_memory_fraction(0.65, None)

    def sleep(self, level):
        pass

    def wake_up(self, tags):
        pass

    def reset_prefix_cache(self):
        return True


@pytest.mark.parametrize("sleeps", [True, False])
def test_the_trainer_gets_its_memory_and_threads_back_from_vllm(make_config, monkeypatch, request, sleeps):
    limits = [0.9]  # the user's own
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: limits[-1])
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda fraction, _: limits.append(fraction))
    monkeypatch.setattr(vllm, "_start", GpuOnlyVllm)
    monkeypatch.setattr(vllm.VllmEngine, "_carry_out", lambda *_: [])
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    engine = vllm.VllmEngine(
        make_config(), World(), torch.device("cuda"), torch.bfloat16, 99, lambda _: [], 0.5, sleeps
    )
    assert (limits[-1], torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]) == (0.9, 2, "2")
    with engine.awake():
        assert (limits[-1], torch.get_num_threads()) == (0.65, 1)
    assert (limits[-1], torch.get_num_threads()) == (0.9, 2)
