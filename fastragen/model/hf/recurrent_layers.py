"""Stand-ins for the functions through which transformers' recurrent layers mix tokens.

Its own functions take all rows for one sequence, so branches would leak into each other.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from fastragen.model.hf.anatomy import forward_of, names_used_by, overriding, with_globals
from fastragen_kernels.tree import Recurrence, Steps

_NAMES = ("causal_conv1d_fn", "torch_chunk_gated_delta_rule", "mamba2_chunk_scan")
_NAMES_IN_NEWER_VERSIONS = ("causal_conv1d_forward", "mamba2_scan_forward")


@contextmanager
def mixing_through(model: nn.Module, current: Callable[[], Recurrence]) -> Iterator[None]:
    """Inside, each recurrent layer runs its own `forward`, but mixes through the recurrence of the `current` pass."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        if names := mixing_functions(module):
            stand_ins = _StandIns(module, current)
            forward = with_globals(forward_of(module), {name: getattr(stand_ins, name) for name in names})
            forwards[module] = MethodType(forward, module)
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(overriding(module, "forward", forward))
        yield


def mixing_functions(module: nn.Module) -> list[str]:
    """Return the names of the mixing functions that this module calls. Any other kind of layer has none."""
    return [name for name in (*_NAMES, *_NAMES_IN_NEWER_VERSIONS) if name in names_used_by(module)]


class _StandIns:
    """The methods have transformers' names and arguments. Tensors come as a batch of one."""

    def __init__(self, layer: nn.Module, current: Callable[[], Recurrence]) -> None:
        self._layer = layer
        self._current = current

    def causal_conv1d_fn(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
    ) -> Tensor:
        output = self._current().convolve(self._layer, inputs.squeeze(0).T, weight, bias)
        return (output if activation is None else ACT2FN[activation](output)).to(inputs.dtype).T[None]

    def causal_conv1d_forward(
        self, convolution: nn.Conv1d, inputs: Tensor, _cache: None, _index: int, activation: str | None = None, **_: Any
    ) -> Tensor:
        return self.causal_conv1d_fn(inputs, convolution.weight.squeeze(1), convolution.bias, activation)

    def torch_chunk_gated_delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        if (repeats := value.shape[2] // key.shape[2]) > 1:  # older versions of transformers have done this already
            query, key = (tensor.repeat_interleave(repeats, 2) for tensor in (query, key))
        steps = Steps(*(tensor.squeeze(0) for tensor in (query, key, value, g, beta)))
        return self._current().scan(self._layer, steps)[None], None

    def mamba2_chunk_scan(
        self,
        inputs: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        *,
        D: Tensor,
        dt_bias: Tensor,
        dt_limit: tuple[float, float] = (0, torch.inf),
        **_: Any,
    ) -> Tensor:
        inputs = inputs.squeeze(0)
        durations = nn.functional.softplus(dt.squeeze(0).float() + dt_bias).clamp(*dt_limit)
        query, key = (x.squeeze(0).repeat_interleave(inputs.shape[1] // x.shape[2], 1) for x in (c, b))
        steps = Steps(query, key, (inputs * durations[..., None]).to(inputs.dtype), a * durations, None)
        return torch.addcmul(self._current().scan(self._layer, steps), inputs, D[:, None])[None]

    def mamba2_scan_forward(
        self, layer: Any, inputs: Tensor, b: Tensor, c: Tensor, dt: Tensor, _cache: None, **_: Any
    ) -> Tensor:
        b, c = (x.unflatten(2, (layer.n_groups, -1)) for x in (b, c))
        options = {"D": layer.D, "dt_bias": layer.dt_bias, "dt_limit": layer.time_step_limit}
        by_head = inputs.unflatten(2, (layer.num_heads, -1))
        return self.mamba2_chunk_scan(by_head, dt, -layer.A_log.float().exp(), b, c, **options).flatten(2)
