"""Send a model's attention through a pass's layout, by way of transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from fastragen_kernels.tree import Layout, Options

_IMPLEMENTATION = "fastragen_forest"
# Each module of an engaged model finds its layout here. Some layers drop the model's keywords, so those cannot carry
# it. Nor can a thread-local, which would not reach the threads in which a backward pass reruns layers.
_layouts: dict[nn.Module, Callable[[], Layout]] = {}


@contextmanager
def attending_through(model: Any, current: Callable[[], Layout], part: nn.Module | None = None) -> Iterator[None]:
    """Inside, the language model attends through the layout of the `current` pass. If only a `part` runs, name it."""
    config = model.config.get_text_config()  # a vision encoder keeps its own attention
    own_implementation = config._attn_implementation
    modules = list((model if part is None else part).modules())
    outer = {module: _layouts[module] for module in modules if module in _layouts}
    _layouts.update(dict.fromkeys(modules, current))
    try:
        config._attn_implementation = _IMPLEMENTATION
        yield
    finally:
        config._attn_implementation = own_implementation
        for module in modules:
            _layouts.pop(module, None)
        _layouts.update(outer)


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
    **_: Any,
) -> tuple[Tensor, None]:
    """Take [1, heads, tokens, size] and return [1, tokens, heads, size], as transformers' interface has it."""
    if attention_mask is not None:
        raise NotImplementedError("its attention has a mask of its own")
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
