"""Whether a model's decoding step could be captured as a CUDA graph, found out on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastragen.model.anatomy import expert_count
from fastragen.model.attention.sources import Options
from fastragen.model.decoder import Decoder, Inputs
from fastragen.model.recurrence import Steps


def stays_on_device(decoder: Decoder) -> bool:
    """Whether a pass neither waits for the device, as routing tokens to experts does, nor copies from the host."""
    if expert_count(decoder.model.config.get_text_config()):  # some call `tolist`, which a CPU does unseen
        return False
    tokens = torch.arange(2)
    with decoder.engaged(), _Watch() as watch:
        decoder.hidden_states(Inputs(tokens, tokens), _Unmixed())
    return not watch.saw_the_host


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


class _Watch(TorchDispatchMode):
    saw_the_host = False

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator is torch.ops.aten.index.Tensor:  # its tags are for a mask
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
        self.saw_the_host |= waits or operator is torch.ops.aten.lift_fresh.default
        return operator(*arguments, **keywords or {})
