"""What the checks run on, and how they judge an error."""

from dataclasses import dataclass

import torch

from bench.contenders import HEAD_WIDTHS, VOCAB
from tests.support.families import make_model
from tests.support.synthetic import QWEN25_05B, QWEN25_3B, QWEN35_08B

_FOUR_LAYERS = {"num_hidden_layers": 4}
# What each has in place of Qwen2.5-0.5B's sizes, and of the tests' tiny ones.
_REAL_SIZES = {
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24},
    "gemma4_text": {
        "num_attention_heads": 8, "head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": VOCAB, "sliding_window": 24, "final_logit_softcapping": 30.0,
    },
    # A token visits all experts, or else rounding would send some tokens to others.
    "gpt_oss": {
        "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24, "num_experts_per_tok": 4,
        "intermediate_size": 896, "max_position_embeddings": 131072,
    },
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
    "nemotron_h": {"mamba_num_heads": 32, "mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 128},
    "qwen2": {"layer_types": None, "use_sliding_window": False},
    "qwen3": {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 24},
    "qwen3_moe": {
        "use_sliding_window": False, "moe_intermediate_size": 768, "num_experts": 4, "num_experts_per_tok": 4,
    },
    "qwen3_5_text": QWEN35_08B | _FOUR_LAYERS | {"layer_types": None, "vocab_size": VOCAB},
}  # fmt: skip


@dataclass(frozen=True)
class Rig:
    """A GPU at real sizes or, to `rehearse` the checks, a CPU at toy sizes."""

    rehearse: bool

    @property
    def device(self):
        return torch.device("cpu" if self.rehearse else "cuda")

    @property
    def vocab(self):
        return 300 if self.rehearse else VOCAB

    @property
    def widths(self):
        return {"toy": 40} if self.rehearse else HEAD_WIDTHS

    @property
    def small_model(self):
        """Four layers show what 24 would, and are quicker to save and load."""
        return {} if self.rehearse else QWEN25_05B | _FOUR_LAYERS

    def make_model(self, model_type):
        return make_model(model_type, **{} if self.rehearse else self.small_model | _REAL_SIZES.get(model_type, {}))

    @property
    def paper_model(self):
        return {} if self.rehearse else QWEN25_3B


def within(errors, limit):
    wrong = {name: error for name, error in errors.items() if not error <= limit}
    assert not wrong, f"over the limit of {limit:.1e}: {wrong}; all: {errors}"
    return errors
