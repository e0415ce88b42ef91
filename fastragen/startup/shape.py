"""The sizes that decide a model's memory, read from its config alone."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fastragen.config import Config
from fastragen.model.architecture import empty_model
from fastragen.model.decoder import decoder_layers, obstacle_to_sharing
from fastragen.model.fusion import is_fusable_norm, is_gated_mlp
from fastragen.model.lora import add_checked_adapters

_WRITTEN_OUT = {"NewGELUActivation", "FastGELUActivation"}  # as a formula, and not as one operator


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
    head_width: int
    head_has_bias: bool
    is_tied: bool
    layers: int
    context: int | None
    vocab: int
    width: int
    heads: int
    head_size: int
    key_width: int
    mlp_width: int  # of all the experts that a token visits
    visited_experts: int  # 0 for a dense model
    is_gated: bool
    activation_steps: int  # of the MLP's activation function, each of which saves a tensor
    norm_width: int  # summed over a layer's norms
    norm_steps: int  # likewise, or 0 for PyTorch's own norms, which are one kernel
    adapter_width: int  # summed over a layer's adapters
    caps_attention: bool
    shares_prefixes: bool

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size


def model_shape(config: Config, model_config: Any, frozen: bool = False) -> Shape:
    """Build the model without weights, with any adapters, and measure it. A `frozen` model is only sampled from."""
    model = empty_model(model_config)
    if frozen:
        model.requires_grad_(False)
    text = model_config.get_text_config()
    layers = decoder_layers(model)
    layer = max(layers, key=lambda layer: _weights(layer).total)
    width = model.get_input_embeddings().weight.shape[1]
    heads, head_size, key_heads = _attention_sizes(text)

    mlp = getattr(layer, "mlp", layer)
    experts = _size(text, "num_experts") or _size(text, "num_local_experts")
    visited_experts = _size(text, "num_experts_per_tok") if experts else 0
    is_gated = bool(experts) or is_gated_mlp(mlp)
    mlp_width = _weights(mlp).total // (width * (3 if is_gated else 2))
    norms = {name: module for name, module in layer.named_modules() if type(module).__name__.endswith("Norm")}
    head_norms = {"q_norm": heads * head_size, "k_norm": key_heads * head_size}

    if config.lora.rank is not None:
        add_checked_adapters(config, model)
    root = _weights(model)
    head = model.get_output_embeddings()
    for member in layers:
        root -= _weights(member)
    return Shape(
        whole=_weights(model),
        root=root,
        layer=_weights(layer),
        head=_weights(head),
        head_width=head.weight.shape[1],
        head_has_bias=getattr(head, "bias", None) is not None,
        is_tied=head.weight is model.get_input_embeddings().weight,
        layers=len(layers),
        context=_size(text, "max_position_embeddings") or None,
        vocab=len(head.weight),
        width=width,
        heads=heads,
        head_size=head_size,
        key_width=key_heads * head_size,
        mlp_width=mlp_width * visited_experts // experts if experts else mlp_width,
        visited_experts=visited_experts,
        is_gated=is_gated,
        activation_steps=4 if any(type(module).__name__ in _WRITTEN_OUT for module in mlp.modules()) else 1,
        norm_steps=max(map(_norm_steps, norms.values()), default=0),
        norm_width=sum(head_norms.get(name.rpartition(".")[2], width) for name in norms),
        adapter_width=(config.lora.rank or 0) * sum(hasattr(module, "lora_A") for module in layer.modules()),
        caps_attention=getattr(text, "attn_logit_softcapping", None) is not None,
        shares_prefixes=obstacle_to_sharing(model_config) is None,
    )


def _attention_sizes(model_config: Any) -> tuple[int, int, int]:
    """The query heads, their size, and the key heads. A model without attention has none."""
    heads = _size(model_config, "num_attention_heads")
    head_size = _size(model_config, "head_dim") or _size(model_config, "hidden_size") // max(heads, 1)
    return heads, head_size, _size(model_config, "num_key_value_heads") or heads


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
