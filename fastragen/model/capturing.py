"""Whether a model's decoding step can be captured as a CUDA graph, found out on a CPU."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastragen.model.attention.sources import Options
from fastragen.model.decoder import Abilities, Decoder, Inputs
from fastragen.model.recurrence import Steps

_DOWNLOADS = {"tolist", "numpy", "__array__", "cpu"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def captures_on(abilities: Abilities, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a model with these abilities can be captured on this GPU, with its weights in this dtype."""
    return abilities.can_capture and (not abilities.groups_matmuls or _has_grouped_kernel(device, dtype))


def _has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch's `grouped_mm` is one kernel. Otherwise it reads the groups' sizes on the host, and loops."""
    return dtype == torch.bfloat16 and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)


def with_capture_judged(decoder: Decoder, experts_implementation: str | None) -> Abilities:
    """Return a miniature's abilities, with whether a pass neither waits for the device nor copies from the host.

    A miniature's experts are a plain loop, which waits. So for this pass they run as the model's own do.
    """
    config = decoder.model.config.get_text_config()
    own = config._experts_implementation
    config._experts_implementation = experts_implementation
    tokens = torch.arange(2)
    try:
        with decoder.engaged(), _Operators() as operators, _Downloads() as downloads:
            decoder.hidden_states(Inputs(tokens, tokens), _Unmixed())
    except Exception:  # an implementation that needs a GPU, or other sizes, cannot be judged here
        return decoder.abilities
    finally:
        config._experts_implementation = own
    can_capture = not (operators.saw_the_host or downloads.saw_the_host)
    return replace(decoder.abilities, can_capture=can_capture, groups_matmuls=operators.saw_grouped_matmul)


class _Unmixed:
    """A layout that computes nothing, so that only the model's own code is watched."""

    def __init__(self) -> None:
        self.recurrence = self

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return query

    def convolve(self, layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return inputs

    def scan(self, layer: nn.Module, steps: Steps) -> Tensor:
        return steps.value


class _Operators(TorchDispatchMode):
    saw_the_host = False
    saw_grouped_matmul = False

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if name in _INDEXING:  # only a mask makes these wait, whatever their tags say
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
        # transformers' own operator for grouped matmuls calls `tolist`, out of sight.
        self.saw_the_host |= waits or name in ("lift_fresh", "grouped_mm_fallback")
        self.saw_grouped_matmul |= name == "_grouped_mm"
        return operator(*arguments, **keywords or {})


class _Downloads(TorchFunctionMode):
    """Watches for copies to the host. On a CPU they run no operator."""

    saw_the_host = False

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.saw_the_host |= getattr(function, "__name__", "") in _DOWNLOADS
        return function(*arguments, **keywords or {})
