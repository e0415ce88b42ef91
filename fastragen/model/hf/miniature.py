"""A narrow copy of a model with random weights, which shows in a moment how its architecture behaves.

It has all the layers, and heads of the same size. What starts only at some length, such as a window, starts early.
"""

import inspect
import re
from types import MethodType
from typing import Any

import torch
from torch import nn

from fastragen.model.hf.anatomy import language_model, with_globals

VOCAB = 128
_MOST_WEIGHTS = 400_000_000
# The most that a size may be, by the name that configs give it.
_LIMITS = {
    r".*vocab_size.*": VOCAB,
    r".*(intermediate|ffn_hidden).*size.*|ffn_dim|.*_ffn_dim|d_ff|dff|n_inner|.*ff_dim": 32,
    r"(moe_)?(num|n)_(local_|routed_|zero_)?experts|zero_expert_num": 2,
    r"num_experts_per_tok.*|top_k_experts|moe_topk|moe_k": 2,
    r"n_group|topk_group|(mamba_)?n_?groups|num_expert_group": 1,
    r".*window.*(?<!pattern)(?<!layers)|attention_chunk_size|floor_scale|index_topk": 5,
    r"(mamba_)?chunk_size": 8,
    r"hidden_size_per_layer_input|(mamba_d|ssm)_state(_size)?|state_size|linear_(key|value)_head_dim": 16,
    r"attn_logit_softcapping": 1.0,
}
_WIDTHS = re.compile(r"hidden_size|n_embd|d_model|embed(ding)?_(dim|size)|word_embed_proj_dim|mamba_d_ssm|lru_width")
_HEADS = re.compile(r".*(_heads|n_head)")
_QUERY_HEADS = "num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads"
_TOKEN_IDS = "token_id", "token_index"
_IRRELEVANT = "_name_or_path", "architectures", "dtype", "quantization_config", "transformers_version", "use_cache"


def small_settings(config: Any) -> dict[str, Any]:
    """The config of a model's miniature, as a dict."""
    settings = _without_irrelevant(config.to_dict())
    text = next((name for name, part in vars(config).items() if part is config.get_text_config()), None)
    if text is None:
        return _shrunk(settings)
    placeholders = {name: value for name, value in settings.items() if name.endswith(_TOKEN_IDS)}
    return settings | _shrunk(placeholders) | {text: _shrunk(_without_irrelevant(settings[text]))}


def build_miniature(model_class: Any, config_class: Any, settings: dict[str, Any]) -> Any:
    """Only the language model and its head get weights. This draws from PyTorch's global generator."""
    config = config_class.from_dict(settings, attn_implementation="eager", experts_implementation="eager")
    with torch.device("meta"):
        model = model_class(config).float().eval()
    parts = nn.ModuleList([language_model(model), model.get_output_embeddings()])
    if sum(parameter.numel() for parameter in parts.parameters()) > _MOST_WEIGHTS:
        raise ValueError("its config names its sizes in ways of its own")
    parts.to_empty(device="cpu")
    for tensor in (*parts.parameters(), *parts.buffers()):
        tensor.data.zero_()
    _draw_weights(model, parts)
    for parameter in model.parameters():
        if parameter.is_meta:  # a model takes its device from its first parameter, which may be a tower's
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros(()).expand(parameter.shape), False))
    module: Any
    for module in parts.modules():
        _use_plain_functions(module)
        # Gemma 4 leaves this to its norms' weights. With random ones, each layer would multiply the rounding errors.
        if isinstance(getattr(module, "scaling", None), float) and hasattr(module, "head_dim"):
            module.scaling = min(module.scaling, module.head_dim**-0.5)
    return model.requires_grad_(False)


def _without_irrelevant(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _IRRELEVANT}


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """Widths and counts of heads are divided alike, so that the sizes that follow from them stay as they are."""
    heads = next((settings[name] for name in _QUERY_HEADS if isinstance(settings.get(name), int)), 0)
    left = min(heads, 2)

    def shrink(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shrink(str(key), member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(shrink(name, member) for member in value)
        if isinstance(value, bool) or not isinstance(value, int | float):
            return value
        if name.endswith(_TOKEN_IDS):
            return min(value, VOCAB - 1)
        if _WIDTHS.fullmatch(name):
            return value // heads * left if heads else min(value, 64)
        if _HEADS.fullmatch(name) and heads and value:
            return max(1, value * left // heads)
        return min([value, *(limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))])

    return shrink("", settings)


@torch.no_grad()
def _draw_weights(model: Any, parts: nn.Module) -> None:
    """The usual weights are so small, and so many gates start closed, that a token's context would hardly matter."""
    for parameter in parts.parameters():
        parameter._is_hf_initialized = parameter.ndim > 1  # type: ignore[attr-defined]
    model.initialize_weights()
    for name, parameter in parts.named_parameters():
        if name.endswith("A_log"):  # a state that fades slowly
            parameter.fill_(-3)
        elif parameter.ndim > 1:
            bound = max(parameter.shape[1:]) ** -0.5
            parameter.uniform_(-bound, bound)
        else:
            parameter.add_(torch.rand_like(parameter), alpha=0.2)


def _use_plain_functions(module: nn.Module) -> None:
    """Where a package of GPU kernels is installed, transformers would call it on a CPU too."""
    forward: Any = inspect.unwrap(type(module).forward)
    called = {name: forward.__globals__.get(name) for name in forward.__code__.co_names}
    functions = {name: value for name, value in called.items() if inspect.isfunction(value)}
    plain = {name: inspect.unwrap(function) for name, function in functions.items() if "__wrapped__" in vars(function)}
    if plain and forward.__code__.co_name == "forward" and not hasattr(module, "config_class"):
        module.forward = MethodType(with_globals(forward, plain), module)
