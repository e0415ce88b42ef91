"""The sizes that decide a model's memory, read from its config alone."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fastragen.config.schema import Config
from fastragen.model.decoder import Abilities
from fastragen.model.hf.anatomy import (
    decoder_layers,
    expert_count,
    towers,
    unfreeze_towers,
    visited_experts,
    weights_used,
)
from fastragen.model.hf.architecture import empty_model
from fastragen.model.hf.fusion import is_fusable_norm, is_gated_mlp
from fastragen.model.hf.layer_sizes import AttentionSizes, RecurrenceSizes, attention_sizes, recurrence_sizes
from fastragen.model.hf.probe import abilities_of
from fastragen.model.lora import add_checked_adapters
from fastragen.vision.processor import SEEING

# Activation functions that are a formula and not one operator, with how many tensors they save.
_WRITTEN_OUT = {"NewGELUActivation": 4, "FastGELUActivation": 4, "GptOssExperts": 5}


@dataclass(frozen=True)
class Weights:
    """Counts of parameters."""

    trained: int
    frozen: int

    @property
    def total(self) -> int:
        return self.trained + self.frozen

    def __sub__(self, other: "Weights") -> "Weights":
        return Weights(self.trained - other.trained, self.frozen - other.frozen)


@dataclass(frozen=True)
class Shape:
    """Widths count the numbers that one token has in one layer."""

    whole: Weights
    root: Weights  # what lies outside the layers: embeddings, final norm and head
    layer: Weights  # the largest
    head: Weights
    encoder: int  # the weights of a vision encoder that can be run
    head_width: int
    head_has_bias: bool
    is_tied: bool
    layers: int
    context: int | None
    window: int | None  # of the layers that have one
    vocab: int
    width: int
    attention: tuple[AttentionSizes, ...]  # one for each layer that has it
    recurrences: tuple[RecurrenceSizes, ...]
    mlp_width: int  # of all the experts that a token visits
    visited_experts: int  # 0 for a dense model
    is_gated: bool
    activation_steps: int  # of the MLP's activation function, each of which saves a tensor
    norm_width: int  # summed over a layer's norms
    norm_steps: int  # likewise, or 0 for PyTorch's own norms, which are one kernel
    adapter_width: int  # summed over a layer's adapters
    caps_attention: bool
    abilities: Abilities
    teacher: "Shape | None" = None

    @property
    def shares_prefixes(self) -> bool:
        return self.abilities.obstacle is None

    def splits_among(self, ranks: int) -> bool:
        """Whether tensor parallelism can deal every layer's heads out to so many ranks."""
        heads = [layer.heads for layer in self.attention] + [layer.heads for layer in self.recurrences]
        keys_split = all(layer.key_heads % ranks == 0 or ranks % layer.key_heads == 0 for layer in self.attention)
        return keys_split and all(count % ranks == 0 for count in heads)

    @property
    def query_width(self) -> int:
        """The mean over all layers."""
        return sum(layer.heads * layer.head_size for layer in self.attention) // self.layers

    @property
    def key_width(self) -> int:
        """The mean over all layers."""
        return sum(layer.key_heads * layer.head_size for layer in self.attention) // self.layers


def model_shape(config: Config, model_config: Any, frozen: bool = False, teachers_config: Any = None) -> Shape:
    """Build the model without weights, with any adapters, and measure it. A `frozen` model is not trained."""
    teacher = teachers_config and model_shape(config.changed(lora={"rank": None}), teachers_config, frozen=True)
    model = empty_model(model_config)
    if config.vision.train:
        unfreeze_towers(model)
    if frozen:
        model.requires_grad_(False)
    text = model_config.get_text_config()
    layers = decoder_layers(model)
    layer = max(layers, key=lambda layer: _weights(layer).total)
    width = model.get_input_embeddings().weight.shape[1]
    abilities = abilities_of(model)
    # Nothing is known of the attention of one that does not share, so it is taken to be of the usual kind.
    attention = tuple(attention_sizes(model)) if abilities.obstacle is None else (_usual_attention(text),) * len(layers)

    mlp = next((getattr(layer, name) for name in ("mlp", "feed_forward") if hasattr(layer, name)), layer)
    is_gated = bool(expert_count(text)) or is_gated_mlp(mlp) or hasattr(mlp, "w3")
    mlp_width = weights_used(mlp, text) // (width * (3 if is_gated else 2))
    named = [(name, part) for member in layers for name, part in member.named_modules()]
    norms = [part for _, part in named if isinstance(part, nn.LayerNorm) or type(part).__name__.endswith("Norm")]
    queries = max((layer.heads * layer.head_size for layer in attention), default=0)
    keys = max((layer.key_heads * layer.head_size for layer in attention), default=0)
    head_norms = {"q_norm": queries, "q_layernorm": queries, "k_norm": keys, "k_layernorm": keys, "v_norm": keys}
    norm_width = sum(head_norms.get(name.rpartition(".")[2], width) for name, part in named if part in norms)

    if config.lora.rank is not None:
        add_checked_adapters(config, model)
    root = _weights(model)
    head = model.get_output_embeddings()
    for member in (*layers, *towers(model).values()):
        root -= _weights(member)
    encoder = sum(_weights(tower).total for tower in towers(model).values())
    return Shape(
        whole=_weights(model),
        root=root,
        layer=_weights(layer),
        head=_weights(head),
        encoder=encoder if model_config.model_type in SEEING else 0,
        head_width=head.weight.shape[1],
        head_has_bias=getattr(head, "bias", None) is not None,
        is_tied=head.weight is model.get_input_embeddings().weight,
        layers=len(layers),
        context=_size(text, "max_position_embeddings") or None,
        window=_size(text, "sliding_window") or None,
        vocab=len(head.weight),
        width=width,
        attention=attention,
        recurrences=tuple(recurrence_sizes(model)),
        mlp_width=mlp_width,
        visited_experts=visited_experts(text),
        is_gated=is_gated,
        activation_steps=max(_WRITTEN_OUT.get(type(module).__name__, 1) for module in mlp.modules()),
        norm_steps=max(map(_norm_steps, norms), default=0),
        norm_width=norm_width // len(layers),
        adapter_width=(config.lora.rank or 0) * sum(hasattr(module, "lora_A") for module in layer.modules()),
        caps_attention=getattr(text, "attn_logit_softcapping", None) is not None,
        abilities=abilities,
        teacher=teacher,
    )


def _usual_attention(model_config: Any) -> AttentionSizes:
    heads = _size(model_config, "num_attention_heads")
    head_size = _size(model_config, "head_dim") or _size(model_config, "hidden_size") // max(heads, 1)
    key_heads = _size(model_config, "num_key_value_heads") or heads
    return AttentionSizes(heads, key_heads, head_size, is_windowed=False, has_sinks=False)


def _norm_steps(norm: nn.Module) -> int:
    if not is_fusable_norm(norm):
        return 0
    return 2 if "RMS" in type(norm).__name__ else 3


def _weights(module: nn.Module) -> Weights:
    parameters = list(module.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return Weights(trained, sum(parameter.numel() for parameter in parameters) - trained)


def _size(model_config: Any, name: str) -> int:
    """Return a size from the config: 0 if it has none, and the largest if it has one for each layer."""
    if getattr(model_config, "is_heterogeneous", False):
        return max(_size(layer_config, name) for layer_config in model_config.per_layer_config)
    value = getattr(model_config, name, None) or 0
    return max(value) if isinstance(value, list | tuple) else value
