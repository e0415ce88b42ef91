"""Recurrent layers for a pass of any shape. Autograd goes through all of it."""

from collections.abc import Hashable, Sequence
from functools import cache, cached_property, partial
from typing import Protocol

import torch
from torch import Tensor, nn

from fastragen.model.attention.sources import summing_dtype
from fastragen.model.forest import Indices
from fastragen.model.recurrence import Steps
from fastragen.model.recurrence.runs import Schedule, plan_scan, plan_windows
from fastragen.model.recurrence.scans import choose_scan


class States(Protocol):
    """Where a pass finds the states that it starts from, and leaves those that are kept."""

    def read(self, name: Hashable, like: Tensor, needs_gradient: bool) -> Tensor:
        """Return the starting states, stacked. `like` is a stack of none."""

    def write(self, name: Hashable, states: Tensor, output: Tensor) -> Tensor:
        """Keep the `states`, and return the layer's `output`, through whose backward pass their gradients come."""


class TreeRecurrence:
    """`parents` and `kept` are as `runs` describes them."""

    def __init__(self, parents: Indices, kept: Indices, states: States, device: torch.device, backend: str) -> None:
        self._parents = parents
        self._kept = kept
        self._states = states
        self._device = device
        self._backend = backend
        self._windows = cache(partial(plan_windows, parents, kept, device=device))

    def convolve(self, layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        name = layer, "convolution"
        channels, width = weight.shape
        starts = self._states.read(name, inputs.new_empty(0, width - 1, channels), inputs.requires_grad)
        windows = self._windows(len(starts), width - 1)
        table = torch.cat([starts.flatten(0, 1), inputs])
        laid_out = windows.inputs(table).to(weight.dtype).T[None]
        output = windows.outputs(nn.functional.conv1d(laid_out, weight[:, None], bias, groups=channels).squeeze(0).T)
        return self._states.write(name, windows.kept(table).view(len(self._kept), width - 1, channels), output)

    def scan(self, layer: nn.Module, steps: Steps) -> Tensor:
        name = layer, "scan"
        schedule = self._schedule
        scan = choose_scan(self._backend, self._device, steps.value.dtype, steps.rate is not None)
        like = steps.value.new_empty(0, *steps.state_shape, dtype=summing_dtype(steps.value.dtype))
        states = self._states.read(name, like, any(tensor is not None and tensor.requires_grad for tensor in steps))
        sizes = [sum(wave.lengths) for level in schedule.levels for wave in level.waves]
        columns = [schedule.rows(tensor).split(sizes) for tensor in steps if tensor is not None]
        inputs = (Steps(*row) for row in zip(*columns, strict=True))
        outputs = []
        kept = []
        for level in schedule.levels:
            results = [scan(next(inputs), wave.parents(states), wave.lengths) for wave in level.waves]
            outputs += [output for output, _ in results]
            states = _joined([final for _, final in results])
            kept.append(level.kept(states))
        return self._states.write(name, schedule.kept_back(_joined(kept)), schedule.rows_back(_joined(outputs)))

    @cached_property
    def _schedule(self) -> Schedule:
        return plan_scan(self._parents, self._kept, self._device)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
