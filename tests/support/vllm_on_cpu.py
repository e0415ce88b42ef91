"""Run the official CUDA wheel of vLLM 0.32 or 0.36 on a CPU: `python -m tests.support.vllm_on_cpu MODULE ...`.

The wheel has all of the CPU back end's Python but none of its C++ operators, so vllm_operators.py has those in
PyTorch. The scheduler, the cache, the models and the loading of weights are vLLM's own.
"""

import os
import runpy
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import torch

from tests.support.vllm_operators import OPERATORS, gumbel_argmax, map_slots

# What `rollout.vllm` must hold for these operators to be enough.
OPTIONS = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 26,
    "block_size": 32,
    "compilation_config": {"custom_ops": ["none"]},
}


def is_oldest():
    return version("vllm").startswith("0.32.")


def add_torchvision():
    """vLLM's Qwen3.5 and Gemma 4 import torchvision, which the Makefile keeps apart in the environment of 0.32.

    Beside PyTorch's CPU build its C++ does not load, and importing it fails until these operators are declared.
    """
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    sys.path.append(str(Path(sys.prefix, "vision")))


def use_cpu_runner():
    """0.32 has a model runner for CPUs that needs no Triton."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # if it is empty, vLLM expects a GPU later and turns to Triton

    def slot_kernel(_tokens, _most, starts, positions, block_table, _stride, slots, KV_CACHE_BLOCK_SIZE, *_, **__):
        """In 0.32.0 the CPU's version of this has an outdated signature."""
        map_slots(starts, positions, block_table, slots, KV_CACHE_BLOCK_SIZE)

    from vllm.utils import cpu_triton_utils

    cpu_triton_utils._compute_slot_mapping_kernel_impl = slot_kernel

    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    def keep_books(runner, *arguments, original=CPUModelRunner._bookkeeping_sync):
        """After a part of a prompt, vLLM would rewind the request's generator, which only CUDA's can do."""
        with patch.object(runner.input_batch, "generators", {}):
            return original(runner, *arguments)

    CPUModelRunner._bookkeeping_sync = keep_books


def use_gpu_runner():
    """0.36 takes the GPU's model runner on a CPU too. Its Triton kernels are interpreted, except for two."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")  # vLLM then accepts Triton without a driver

    def sample(logits, requests, temperatures, seeds, positions, apply_temperature, **_):
        assert not apply_temperature
        drawn = gumbel_argmax(logits, seeds[requests] ^ (positions * 0x9E3779B1))  # so that near seeds share no noise
        return torch.where(temperatures[requests] == 0, logits.argmax(-1), drawn)

    import vllm.v1.worker.cpu.shm  # noqa: F401 (it patches helpers that the sampler imports by name)
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker import mamba_utils
    from vllm.v1.worker.gpu.sample import sampler

    mamba_utils._TEMPORAL_TILES = 1  # the programs that copy one recurrent state, which the interpreter runs in turn
    topk_topp_sampler.HAS_TRITON = False  # the interpreter fails on this kernel, and vLLM has it in PyTorch too
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    sampler.gumbel_sample = sample  # interpreted, it takes as long as all the others, and more with a real vocabulary


def allow_delta_rule_in_fp32():
    """vLLM insists on bf16 for the sake of its C++, whose rounding would hide a small error in the weights."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    def core(mixed_qkv, b, a, out, layer_name):
        name = gdn_attention._resolve_layer_name(layer_name)
        context = get_forward_context()
        if context.attn_metadata is not None:  # it is None while vLLM warms up
            layer = context.no_compile_layers[name]
            gdn_attention._cpu_gdn_attention_nonspec(layer, context.attn_metadata[name], mixed_qkv, b, a, out)

    gdn_attention.register_cpu_gdn_attention_ops()  # now, as registering fails once the operator is replaced
    torch.ops.vllm.cpu_gdn_attention_core = core
    torch.cpu._is_avx512_bf16_supported = lambda: False  # or vLLM would call other operators on such a processor


def split_mamba_prefills():
    """Have the scheduler end a pass where a Mamba2 state is cached, as it does for the other recurrent layers.

    On a GPU that state is taken from within a pass. vLLM asks its CPU scan for it too, which returns only the last.
    """
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    delattr(MambaMixer2, "get_kv_cache_spec" if is_oldest() else "get_cache_checkpoint_alignment")


def inspect_models_in_this_process():
    """vLLM would start an interpreter for each new architecture, which takes longer than a test."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def install(gpu_runner=False):
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    for name, function in OPERATORS.items():
        setattr(torch.ops._C, name, function)
    if is_oldest():
        add_torchvision()
    if is_oldest() and not gpu_runner:
        use_cpu_runner()
    else:
        use_gpu_runner()
    allow_delta_rule_in_fp32()
    split_mamba_prefills()
    inspect_models_in_this_process()


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
