"""The sizes of a model's attention layers and recurrent layers. They can differ from one layer to the next."""

from typing import Any, NamedTuple

from torch import nn

from fastragen.model.hf.anatomy import decoder_layers, first_set
from fastragen.model.hf.attention_layers import is_attention
from fastragen.model.hf.recurrent_layers import mixing_functions


class AttentionSizes(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    is_windowed: bool
    has_sinks: bool


class RecurrenceSizes(NamedTuple):
    channels: int  # of the convolution
    history: int  # how many earlier tokens it sees
    heads: int  # of the linear recurrence, or 0 without one
    key_size: int
    value_size: int
    is_delta_rule: bool

    def state_bytes(self, itemsize: int) -> int:
        return self.channels * self.history * itemsize + 4 * self.heads * self.key_size * self.value_size


def attention_sizes(model: Any) -> list[AttentionSizes]:
    """Return the sizes of each layer that uses transformers' attention interface."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    found = []
    for index, layer in enumerate(decoder_layers(model)):
        own = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        for module in filter(is_attention, layer.modules()):
            heads = own.num_attention_heads
            size = first_set(own, "qk_head_dim", "head_dim") or own.hidden_size // heads
            is_windowed = bool(first_set(own, "sliding_window")) and (not kinds or "sliding" in kinds[index])
            key_heads = first_set(own, "num_key_value_heads") or heads
            found.append(AttentionSizes(heads, key_heads, size, is_windowed, first_set(module, "sinks") is not None))
    return found


def recurrence_sizes(model: Any) -> list[RecurrenceSizes]:
    """Return the sizes of each recurrent layer that can share prefixes."""
    found = []
    for module in model.modules():
        if functions := mixing_functions(module):
            weights = [part.weight for part in module.modules() if isinstance(part, nn.Conv1d)]
            sizes = RecurrenceSizes(
                channels=sum(map(len, weights)),
                history=max((weight.shape[2] - 1 for weight in weights), default=0),
                heads=len(getattr(module, "A_log", ())),
                key_size=first_set(module, "head_k_dim", "ssm_state_size") or 0,
                value_size=first_set(module, "head_v_dim", "head_dim") or 0,
                is_delta_rule="torch_chunk_gated_delta_rule" in functions,
            )
            found.append(sizes)
    return found
