"""The checks, in named parts, with the most valuable first. New GPU-only code gets its check here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from bench.gpu_check import attention, drop_in, kernels, long_prompts, models, speed, training

BF16, FP32 = torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable  # takes the rig, and returns its figures or raises
    needs: tuple[str, ...] = ()  # packages
    needs_gpu: bool = False  # it cannot be rehearsed
    is_timed: bool = False  # so it runs alone


def _training(name, *overrides, needs=(), needs_gpu=False, **options):
    run = partial(training.two_steps, overrides=overrides, **options)
    return Check(f"two steps, {name}", run, ("pydantic", *needs), needs_gpu)


def essentials(rig):
    """Are the kernels right, does a step run, and is the head faster than its peers?"""
    smallest, *larger = rig.widths.items()
    yield Check(f"head, {smallest[0]}, bf16", partial(kernels.head, width=smallest[1], dtype=BF16))
    yield Check("reward variance, fp32", partial(kernels.reward_variance, dtype=FP32))
    yield Check("attention, bf16", partial(kernels.attention, dtype=BF16))
    yield Check("FlashAttention's rectangles", kernels.flash_attention, needs_gpu=True)
    yield Check("decoding kernel, bf16", partial(kernels.decoding, dtype=BF16))
    yield Check("sampling kernel", kernels.sampling)
    yield Check("fused layers, Qwen2", partial(models.scoring, model_type="qwen2", dtype=BF16, fused=True))
    yield _training("bf16")
    for model, width in [smallest, *larger[-1:]]:
        yield Check(f"head's speed, {model}", partial(speed.head, width=width), is_timed=True)


def paper(rig):
    """The paper's workload on the native engine."""
    workload = partial(training.paper_workload, engine="native")
    yield Check("the paper's workload, native", workload, ("pydantic",), is_timed=True)


def paper_vllm(rig):
    """The paper's workload on vLLM, and the same behind long prompts."""
    workload = partial(training.paper_workload, engine="vllm")
    yield Check("the paper's workload, vLLM", workload, ("pydantic", "vllm"), needs_gpu=True, is_timed=True)
    workload = partial(workload, workload="long")
    yield Check("a step behind long prompts, vLLM", workload, ("pydantic", "vllm"), needs_gpu=True, is_timed=True)


def drafts(rig):
    """The paper's workload with and without drafts, on a model that often repeats a token."""
    yield Check("decoding with wrong drafts, Qwen2", partial(models.decoding, model_type="qwen2", drafts=3))
    for setting in (0, "auto"):
        workload = partial(training.paper_workload, engine="native", drafts=setting)
        yield Check(f"repetitive replies, drafts={setting}", workload, ("pydantic",), is_timed=True)


def long(rig):
    """Long prompts: attention's speed, an update, and a whole step."""
    yield Check("attention's speed", attention.training, is_timed=True)
    yield Check("the decoding kernel's speed", attention.decoding, is_timed=True)
    yield Check("an update behind a long prompt", long_prompts.update, is_timed=True)
    workload = partial(training.paper_workload, engine="native", workload="long")
    yield Check("a step behind long prompts, native", workload, ("pydantic",), is_timed=True)


def imports(rig):
    """Prefix sharing as other trainers import it, and its attention's speed beside FlexAttention's."""
    yield Check("tree_attention, eager and compiled", drop_in.attention)
    yield Check("shared_logprobs, checkpointed", drop_in.logprobs)
    yield Check("tree_attention's speed", drop_in.attention_speed, is_timed=True)


def distillation(rig):
    """The divergence's kernels, their speed, and training with a teacher and the exact KL."""
    for name, dtype in (("bf16", BF16), ("fp32", FP32)):
        yield Check(f"divergences, {name}", partial(kernels.divergence, dtype=dtype))
    yield _training("a teacher and the exact KL", "algorithm.kl_estimator=exact", teacher_type="qwen3")
    for model, width in rig.widths.items():
        yield Check(f"the divergence's speed, {model}", partial(speed.divergence, width=width), is_timed=True)


def sets(rig):
    """Drawing from fewer tokens: the kernels, decoding under a grammar, and training under top-p on each engine."""
    for name, dtype in (("bf16", BF16), ("fp32", FP32)):
        yield Check(f"the head under masks, {name}", partial(kernels.token_sets, dtype=dtype))
    yield Check("decoding from sets", models.restricted_decoding)
    yield _training("top-p", "rollout.top_p=0.9")
    yield _training("top-p, vLLM", "rollout.top_p=0.9", "rollout.engine=vllm", needs=["vllm"], needs_gpu=True)


def layers(rig):
    """Fused layers and each attention route, on several architectures."""
    yield Check("a new token count does not recompile", models.recompiles)
    yield Check("a decoding step never waits for its own pass", models.decoding_waits, needs_gpu=True)
    for model_type in ["qwen3"] if rig.rehearse else ["qwen3", "llama", "gemma3_text", "phi3"]:
        fused = partial(models.scoring, model_type=model_type, dtype=BF16, fused=True)
        yield Check(f"fused layers, {model_type}", fused)
    for backend in ("triton", "torch"):
        scoring = partial(models.scoring, model_type="qwen2", dtype=BF16, backend=backend)
        yield Check(f"shared prefixes, Qwen2, {backend}", scoring)
    yield Check("shared prefixes, Qwen2, fp32", partial(models.scoring, model_type="qwen2", dtype=FP32))
    for name, dtype in (("bf16", BF16), ("fp32", FP32)):
        scoring = partial(models.scoring, model_type="gemma2", dtype=dtype)
        yield Check(f"shared prefixes, Gemma 2, {name}", scoring)


def todays_models(rig):
    """Recurrent layers, wide heads and sinks: their kernels, whole models, decoding, speed and training."""
    yield Check("heads of 512, and sinks", kernels.wide_heads_and_sinks)
    yield Check("recurrent decoding kernel", kernels.recurrent_decoding)
    for name, is_delta_rule in (("the delta rule", True), ("Mamba", False)):
        yield Check(f"fla-core, {name}", partial(kernels.fla, is_delta_rule=is_delta_rule), ("fla",), needs_gpu=True)
    for model_type in ("qwen3_5_text", "gemma4_text", "gpt_oss", "qwen3_moe", "lfm2", "nemotron_h"):
        # A rehearsal has no time to compile them, and the tests do that.
        fused = partial(models.scoring, model_type=model_type, dtype=BF16, fused=not rig.rehearse)
        yield Check(f"fused layers, {model_type}", fused, needs_gpu=model_type != "qwen3_5_text")
        decoding = partial(models.decoding, model_type=model_type)
        yield Check(f"decoding, {model_type}", decoding, needs_gpu=model_type != "qwen3_5_text")


def todays_runs(rig):
    """Qwen3.5: an update's speed, and training on each engine."""
    update = partial(long_prompts.update, model_type="qwen3_5_text", prompt_tokens=1000, reply_tokens=50)
    yield Check("Qwen3.5's update", update, is_timed=True)
    for engine, needs in (("native", []), ("vllm", ["vllm"])):
        yield _training(
            f"Qwen3.5, {engine}", f"rollout.engine={engine}", model_type="qwen3_5_text", needs=needs, needs_gpu=True
        )


def images(rig):
    """Training on images with tiny models, on each engine, with the encoder trained, and offloaded."""
    for model_type, setting in (
        ("qwen3_vl", "rollout.engine=native"),
        ("qwen3_vl", "rollout.engine=vllm"),
        ("qwen2_5_vl", "vision.train=true"),
        ("idefics3", "parallel.cpu_offload=true"),
        ("idefics3", "rollout.engine=vllm"),
    ):
        needs = ["PIL", *(["vllm"] if "vllm" in setting else [])]
        options = {"model_type": model_type, "images": True, "needs_gpu": "native" not in setting}
        yield _training(f"images, {model_type}, {setting}", setting, needs=needs, **options)


def runs(rig):
    """Training with a critic, LoRA, experts, FlashAttention, offloading and resuming, and evaluation."""
    saving = "train.activation_checkpointing=true", "parallel.keep_gathered=false", "train.token_budget=512"
    yield _training("PPO, recomputed", "algorithm.name=ppo", *saving)
    yield _training(
        "LoRA, then eval", "lora.rank=16", "lora.export=merged", "train.lr=1e-4", needs=["peft"], evaluated=True
    )
    yield _training("a mixture of experts", model_type="qwen3_moe", needs_gpu=True)
    yield _training("FlashAttention", "train.flash_attention=true", "env.prompt_words=2200", needs_gpu=True)
    yield _training("resumed from a snapshot of the GPU", resumed=True, needs_gpu=True)
    yield _training("replies that go on after an update", stale=True)
    yield _training("offloaded and resumed", "parallel.cpu_offload=true", resumed=True)
    yield _training("fp32, offloaded in each pass", "parallel.cpu_offload=true", *saving, dtype="float32")


def vllm(rig):
    """Training through vLLM, asleep between rollouts and awake."""
    for name, sleeps in (("asleep between rollouts", "true"), ("awake throughout", "false")):
        overrides = "rollout.engine=vllm", f"rollout.vllm_sleep={sleeps}"
        yield _training(f"vLLM {name}", *overrides, needs=["vllm"], needs_gpu=True)
    yield _training("vLLM across an update", "rollout.engine=vllm", needs=["vllm"], needs_gpu=True, stale=True)


def other_kernels(rig):
    """The kernels at the other widths, in fp32, and at their limits."""
    for name, dtype in (("bf16", BF16), ("fp32", FP32)):
        for model, width in list(rig.widths.items())[1 if dtype == BF16 else 0 :]:
            yield Check(f"head, {model}, {name}", partial(kernels.head, width=width, dtype=dtype))
        odd = partial(kernels.head, width=100, dtype=dtype, odd=True)
        yield Check(f"head with a bias, a soft cap and odd sizes, {name}", odd)
        yield Check(f"held logits and MI rows, {name}", partial(kernels.held_logits, dtype=dtype))
    yield Check("reward variance, bf16", partial(kernels.reward_variance, dtype=BF16))
    yield Check("attention, fp32", partial(kernels.attention, dtype=FP32))
    yield Check("decoding kernel, fp32", partial(kernels.decoding, dtype=FP32))
    yield Check("offsets past 2^31", kernels.large_offsets, needs_gpu=True)
    yield Check("the head waits once", kernels.waits, needs_gpu=True)


def tiles(rig):
    """The head with other tiles, to tune it by."""
    for model, width in rig.widths.items():
        yield Check(f"other tiles, {model}", partial(speed.other_tiles, width=width), is_timed=True)


PARTS = {
    "essentials": essentials,
    "paper": paper,
    "paper-vllm": paper_vllm,
    "drafts": drafts,
    "long": long,
    "imports": imports,
    "distillation": distillation,
    "sets": sets,
    "layers": layers,
    "models": todays_models,
    "qwen3.5": todays_runs,
    "images": images,
    "runs": runs,
    "vllm": vllm,
    "kernels": other_kernels,
    "tiles": tiles,
}
