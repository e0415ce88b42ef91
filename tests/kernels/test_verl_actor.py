"""The recipe for verl beside verl's own engine: its real classes, loss and FSDP2 wrapping, with a CPU for a device."""

import sys
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

from tests.support.helpers import assert_near, assert_same_gradients, take_gradients
from tests.support.padded import padded_batch
from tests.support.synthetic import random_model, save_model

pytestmark = pytest.mark.verl
RECIPE = "fastragen_kernels.compat.verl_actor"
WINDOW = {"use_sliding_window": True, "sliding_window": 6}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "qwen2": WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": WINDOW | {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen3_moe": WINDOW | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
PROMPT_WIDTH = 15


@pytest.fixture(scope="module", autouse=True)
def verl_on_a_cpu():
    from verl.plugin.platform import get_platform

    with pytest.MonkeyPatch.context() as patch:
        platform = type(get_platform())
        patch.setattr(platform, "device_name", "cpu")
        patch.setattr(platform, "current_device", lambda _: "cpu")
        for name in ("verl.workers.engine.fsdp.transformer_impl", "verl.workers.engine.fsdp.utils"):
            patch.setattr(import_module(name), "device_name", "cpu", raising=False)
            patch.setattr(sys.modules[name], "log_gpu_memory_usage", lambda *_, **__: None, raising=False)
        patch.setenv("VERL_ENGINE_DEVICE", "cuda")
        dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
        yield
        dist.destroy_process_group()


def engine_for(folder, shares, **settings):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    # Without FlashAttention, verl's own engine needs padded batches.
    settings |= {"external_lib": RECIPE} if shares else {"use_remove_padding": False}
    model = HFModelConfig(path=folder, override_config={"attn_implementation": "eager"}, **settings)
    in_fp32 = FSDPEngineConfig(strategy="fsdp2", mixed_precision={"param_dtype": "fp32"}, use_torch_compile=False)
    kind = EngineRegistry.get_engine_cls("language_model", "fsdp2") if shares else FSDPEngineWithLMHead
    torch.manual_seed(0)
    engine = kind(model, in_fp32, FSDPOptimizerConfig(total_training_steps=1), CheckpointConfig())
    engine._build_model_optimizer()
    engine.module.train()
    return engine


def make_batch(nested=False, **options):
    from verl.utils import tensordict_utils
    from verl.workers.utils.padding import left_right_2_no_padding

    input_ids, attention_mask, loss_mask = (own[:8] for own in padded_batch(members=4))
    draw = partial(torch.randn, 8, 10, generator=torch.Generator().manual_seed(0))
    tensors = {
        "input_ids": input_ids, "attention_mask": attention_mask, "position_ids": attention_mask.cumsum(1) - 1,
        "prompts": input_ids[:, :PROMPT_WIDTH], "responses": input_ids[:, PROMPT_WIDTH:],
        "response_mask": loss_mask[:, PROMPT_WIDTH:], "advantages": draw(), "old_log_probs": draw() - 6.5,
        "ref_log_prob": draw() - 6.5,
    }  # fmt: skip
    defaults = {
        "temperature": 0.8, "calculate_entropy": True, "use_remove_padding": False, "use_dynamic_bsz": False,
        "micro_batch_size_per_gpu": 4, "global_batch_size": 8, "return_model_output": True,
    }  # fmt: skip
    batch = left_right_2_no_padding(tensordict_utils.get_tensordict(tensors, defaults | options))
    if nested:  # as verl's newer trainer holds it
        masks = batch.pop("attention_mask").bool().split([PROMPT_WIDTH, 10], 1)
        for key in (
            "prompts",
            "responses",
            "response_mask",
            "loss_mask",
            "advantages",
            "old_log_probs",
            "ref_log_prob",
        ):
            rows = [row[mask] for row, mask in zip(batch[key], masks[key != "prompts"], strict=True)]
            batch[key] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        del batch["max_response_len"]
    return batch


def update(engine, mode, loss="vanilla", **options):
    """Return the responses' log-probs and entropies, the loss, the gradients, and the tokens computed."""
    from verl.workers.config import ActorConfig, PolicyLossConfig
    from verl.workers.utils.losses import ppo_loss
    from verl.workers.utils.padding import no_padding_2_padding

    actor = ActorConfig(
        strategy="fsdp2", rollout_n=4, use_dynamic_bsz=True, entropy_coeff=0.1, use_kl_loss=True, kl_loss_coef=0.1,
        loss_agg_mode=mode, policy_loss=PolicyLossConfig(loss_mode=loss, kl_cov_ratio=0.1),
    )  # fmt: skip
    batch, tokens = make_batch(**options), []
    engine.module.get_input_embeddings().register_forward_hook(lambda *call: tokens.append(call[1][0].numel()))
    result = engine.forward_backward_batch(batch, partial(ppo_loss, config=actor))
    scores = torch.stack([no_padding_2_padding(result["model_output"][key], batch) for key in ("log_probs", "entropy")])
    gradients = {name: gradient.full_tensor() for name, gradient in take_gradients(engine.module).items()}
    return scores, sum(result["loss"]), gradients, sum(tokens)


def check(folder, settings, mode="token-mean", **options):
    plain, shared = (update(engine_for(folder, shares, **settings), mode, **options) for shares in (False, True))
    assert_near(shared[0], plain[0], 1e-5)
    assert shared[1] == pytest.approx(plain[1], rel=1e-5)
    assert_same_gradients(shared[2], plain[2], 1e-4)
    return shared[3] / plain[3]


@pytest.mark.parametrize("model_type", MODELS)
def test_each_model_type(model_type, tmp_path):
    assert tuple(MODELS) == import_module(RECIPE).MODEL_TYPES
    assert check(save_model(tmp_path, random_model(model_type, **MODELS[model_type])), {}) < 0.45


@pytest.mark.parametrize(
    ("mode", "loss"),
    [
        ("seq-mean-token-sum-norm", "vanilla"),
        *(("token-mean", loss) for loss in ("vanilla", "kl_cov", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "cispo")),
    ],
)
def test_each_loss_on_nested_rows(mode, loss, tmp_path):
    """The first and kl_cov depend on which rows a micro-batch holds."""
    check(save_model(tmp_path, random_model()), {}, mode, loss=loss, nested=True, micro_batch_size_per_gpu=2)


def test_lora_and_micro_batches_by_tokens(tmp_path):
    dynamic = {"use_dynamic_bsz": True, "max_token_len_per_gpu": 60}
    check(save_model(tmp_path, random_model()), {"lora_rank": 4}, "seq-mean-token-mean", **dynamic)


@pytest.mark.parametrize(
    ("model", "settings", "options", "message"),
    [
        ({"model_type": "gemma2"}, {}, {}, "this is a gemma2 model"),
        ({"attention_dropout": 0.1}, {}, {}, "attention_dropout=0"),
        ({}, {"use_fused_kernels": True}, {}, "use_fused_kernels=False"),
        ({}, {"lora_rank": 4, "target_modules": ["lm_head"]}, {}, "adapter on lm_head"),
        ({}, {}, {"calculate_sum_pi_squared": True}, "needs the logits"),
    ],
)
def test_what_is_refused(model, settings, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        update(engine_for(save_model(tmp_path, random_model(**model)), True, **settings), "token-mean", **options)
