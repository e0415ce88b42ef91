"""Send a model's attention through a pass's layout, by way of transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from fastragen.model.hf.anatomy import names_used_by
from fastragen_kernels.tree import Layout, Options

_IMPLEMENTATION = "fastragen_forest"
# Each module of an engaged model finds its layout here. Some layers drop the model's keywords, so those cannot carry
# it. Nor can a thread-local, which would not reach the threads in which a backward pass reruns layers.
_layouts: dict[nn.Module, Callable[[], Layout]] = {}


@contextmanager
def attending_through(model: Any, current: Callable[[], Layout], part: nn.Module | None = None) -> Iterator[None]:
    """Inside, the language model attends through the layout of the `current` pass. If only a `part` runs, name it."""
    modules = list((model if part is None else part).modules())
    # A vision encoder keeps its own attention. A layer that was copied, as peft can do, has a copy of the config.
    text = model.config.get_text_config()
    configs: list[Any] = [text, *(own for module in modules if type(own := vars(module).get("config")) is type(text))]
    implementations = {id(config): (config, config._attn_implementation) for config in configs}.values()
    outer = {module: _layouts[module] for module in modules if module in _layouts}
    _layouts.update(dict.fromkeys(modules, current))
    try:
        for config, _ in implementations:
            config._attn_implementation = _IMPLEMENTATION
        yield
    finally:
        for config, own in implementations:
            config._attn_implementation = own
        for module in modules:
            _layouts.pop(module, None)
        _layouts.update(outer)


def is_attention(module: nn.Module) -> bool:
    """Whether this layer's class calls transformers' attention interface."""
    return "ALL_ATTENTION_FUNCTIONS" in names_used_by(module)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """Take [1, heads, tokens, size] and return [1, tokens, heads, size], as transformers' interface has it."""
    if attention_mask is not None:
        raise NotImplementedError("its attention has a mask of its own")
    if dropout and module.training:
        raise ValueError("shared prefixes cannot have attention dropout. Set it to 0, or call model.eval()")
    layout = _layouts[module]()
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if not query.dtype == key.dtype == value.dtype:  # under autocast, rotary embeddings leave these two in fp32
        query, key = query.to(value.dtype), key.to(value.dtype)
    options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux)
    if (missing := key.shape[2] - value.shape[2]) > 0:  # latent attention's values are narrower than its keys
        padded = nn.functional.pad(value, (0, missing))
        return layout.attend(module, query, key, padded, options)[None, ..., :-missing], None
    return layout.attend(module, query, key, value, options)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
