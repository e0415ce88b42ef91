"""A tiny random model of each architecture that the tests cover."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.synthetic import TINY, random_model

# Windows and caps are small, so that getting one wrong shows.
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# With the usual epsilon, a narrow head's norm can blow up an output near 0, and with it fp32's rounding: transformers'
# own gradients are then 2e-4 from those in float64.
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16,
    "head_dim": 16, "rms_norm_eps": 1e-4,
}  # fmt: skip
DELTA_NET_EXPERTS = DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16}
# Its last two layers read the keys of the first two, and its layers without a window have wider heads.
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4, "sliding_window": 6,
    "num_kv_shared_layers": 2, "global_head_dim": 16, "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 384, "final_logit_softcapping": 3.0,
}  # fmt: skip

TEXT = {
    "cohere": {},
    "gemma": {},
    "gemma2": {
        "sliding_window": 6,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 5,
    },
    "gemma3_text": MIXED,
    "gemma4_text": GEMMA4,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072, **MIXED},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3, "block_multiple_of": 16},
    "llama": {},
    "mistral": {"sliding_window": 6},
    "mixtral": {"sliding_window": 6, "num_local_experts": 4},
    "nemotron": {},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mlp", "mamba"],
        "num_hidden_layers": 4,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "olmo2": {},
    "phi": {},
    "phi3": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "tie_word_embeddings": True, **MIXED},
    "qwen3": {"use_sliding_window": True, **MIXED},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET_EXPERTS,
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 6, **EXPERTS},
    "qwen3_next": DELTA_NET_EXPERTS,
    "smollm3": {"use_sliding_window": True, "no_rope_layers": [1, 0], **MIXED},
    "stablelm": {"partial_rotary_factor": 0.5},  # like Nemotron's, its layers drop the model's extra keywords
}
# Their tokens meet outside what sharing knows of: in attention of their own, and in an older recurrence.
UNSHARED = {"bloom": {}, "mamba": {"state_size": 4}}
LONGROPE = {
    "original_max_position_embeddings": 9,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}

RECURRENT = ["lfm2", "nemotron_h", "qwen3_5_text"]  # one for each way of mixing
TODAYS = ["gemma4", "gpt_oss", "lfm2", "nemotron_h", "qwen3_5", "qwen3_5_moe", "qwen3_next"]
WHOLE_LOOP = [*TODAYS, "mamba"]

_QWEN_VISION = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32,
    "num_position_embeddings": 16, "patch_size": 4,
}  # fmt: skip
_GEMMA_VISION = {
    "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 16,
}  # fmt: skip
# Those that are published as a language model beside a vision tower. Their placeholders lie past the vocabulary, so
# a random model never samples one.
COMPOSITE = {
    "gemma4": {"text_config": TINY | GEMMA4 | {"pad_token_id": 0}, "vision_config": _GEMMA_VISION},
    "qwen3_5": {"text_config": TINY | DELTA_NET, "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"text_config": TINY | DELTA_NET_EXPERTS, "vision_config": _QWEN_VISION},
}


def make_model(model_type, seed=0, **changes):
    """`changes` apply to the language model."""
    if model_type in COMPOSITE:
        parts = COMPOSITE[model_type]
        torch.manual_seed(seed)
        sizes = {"text_config": parts["text_config"] | changes, "initializer_range": TINY["initializer_range"]}
        config = AutoConfig.for_model(model_type, **parts | sizes)
        model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    else:
        model = random_model(model_type, seed, **(TEXT | UNSHARED).get(model_type, {}) | changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # as drawn, a state fades within a token or two, and losing it would not show
                parameter.uniform_(-4, -1)
    return model
