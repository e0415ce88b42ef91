"""FSDP2: fp32 master weights sharded within a node and replicated across nodes, computed on in a narrower dtype."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from fastragen.distributed.world import World
from fastragen.model.hf.anatomy import decoder_layers, list_towers_last, towers
from fastragen.model.hf.joint_projections import adjacent_like, make_adjacent, sibling_parameters
from fastragen.model.io.loading import Pretrained, set_buffers
from fastragen.model.io.weight_files import ALL_ROWS
from fastragen.model.lora import plain_weights

Result = TypeVar("Result")


@dataclass(frozen=True)
class Placement:
    world: World
    mesh: DeviceMesh
    device: torch.device
    dtype: torch.dtype  # of the gathered weights, and so of the matmuls
    offload: bool
    keep_gathered: bool  # whole weights and gradients stay on the device from a sweep's first pass to its last

    @property
    def is_whole(self) -> bool:
        """Whether each rank holds all the weights on its device."""
        return self.mesh.shape[-1] == 1 and not self.offload


class _Root(nn.Module):
    """FSDP's root. Embeddings and head are gathered only during its forward, so the fused head is called there."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


class ShardedModel:
    """Each rank reads its own rows of each parameter from the files, straight into its shard."""

    def __init__(self, name: str, placement: Placement, adapt: Callable[[Any], object]) -> None:
        """`adapt` changes a model in place, as by freezing it. What is frozen is held in the compute dtype."""
        self.placement = placement
        self._source = source = placement.world.together(partial(Pretrained, name))
        self._buffers = source.buffers()
        self.model = source.empty()
        adapt(self.model)
        if placement.offload:
            # Some models move their inputs to their first parameter's device, and an idle tower stays on the host.
            list_towers_last(self.model)
        frozen = {parameter for parameter in self.model.parameters() if not parameter.requires_grad}
        for parameter in frozen:
            parameter.data = parameter.data.to(placement.dtype)
        self._root: Any = _Root(self.model)
        self._layers: list[Any] = decoder_layers(self.model)
        self._host_gradients: dict[nn.Parameter, Tensor] = {}
        # FSDP cannot shard a scalar. On one rank it would only copy frozen weights, which are ready to compute with.
        ignored = {parameter for parameter in frozen if placement.is_whole or not parameter.ndim}
        shard = partial(
            fully_shard,
            mesh=placement.mesh,
            mp_policy=MixedPrecisionPolicy(placement.dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(placement.device.type == "cuda") if placement.offload else OffloadPolicy(),
            ignored_params=ignored,
        )
        for layer in self._layers:
            shard(layer, reshard_after_forward=not placement.keep_gathered)
        for tower in towers(self.model).values():  # apart from the root, so that a pass on text does not gather them
            if type(tower).forward is not nn.Module.forward:
                # A model casts its pixels to the dtype of the shards.
                shard(tower, mp_policy=MixedPrecisionPolicy(placement.dtype, torch.float32))
        shard(self._root, reshard_after_forward=False)
        self._units_used: set[Any] = set()
        for unit in self._root.modules():
            if isinstance(unit, FSDPModule):
                _record_use(unit, self._units_used)
        _allocate(self._root, torch.device("cpu") if placement.offload else placement.device)
        set_buffers(self.model, self._buffers, placement.device)
        placement.world.together(partial(_fill, self.model, source, adapt))
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def run(self, work: Callable[[], Result], is_last: bool) -> Result:
        """Call `work` with the model usable, equally often on every rank. Gradients cross nodes after the last call."""
        result = self._root(work)
        self._root.set_requires_all_reduce(is_last)
        if self.placement.is_whole and self.placement.device.type == "cuda":
            # There is nothing to scatter. On a stream of FSDP's own, the gradients could not take the memory that the
            # backward pass has just freed, as the allocator keeps each stream's apart.
            self._root._get_fsdp_state()._comm_ctx.reduce_scatter_stream = torch.cuda.current_stream()
        if self.placement.keep_gathered:
            # FSDP fails if it is to hold back the gradients of a unit that it never gathered, such as an idle tower.
            for unit in self._units_used:
                unit.set_requires_gradient_sync(is_last, recurse=False)
                unit.set_reshard_after_backward(is_last, recurse=False)
        if self.placement.offload and torch.is_grad_enabled():
            self._set_gradients_aside()
        return result

    def finish(self) -> None:
        """End a series of `run` calls. This frees the gathered weights, which FSDP does only after a backward pass."""
        for module in (*self._layers, self._root):
            module.reshard()
        if self._host_gradients:
            self._set_gradients_aside()
        for parameter, gradient in self._host_gradients.items():
            parameter.grad = gradient
        self._host_gradients.clear()

    def _set_gradients_aside(self) -> None:
        """Add the offloaded gradients to sums of our own, so that the next backward pass finds none.

        FSDP copies a first gradient to pinned memory while the GPU goes on. To add to one, it stops for each parameter.
        """
        for parameter in self._trained:
            if parameter.grad is None:
                continue
            if parameter in self._host_gradients:
                self._host_gradients[parameter] += parameter.grad
            else:
                self._host_gradients[parameter] = parameter.grad
            parameter.grad = None

    def skeleton(self) -> Any:
        """Return an unsharded twin whose parameters hold nothing yet."""
        twin = self._source.empty(self.placement.dtype).requires_grad_(False)
        set_buffers(twin, self._buffers, self.placement.device)
        return twin

    @contextmanager
    def with_full_weights(self, twin: nn.Module, keeps_memory: bool = False) -> Iterator[None]:
        """Fill a `skeleton` with the current weights for the length of the block.

        It shares the weights that are ready to compute with, and holds copies of the others. If it `keeps_memory`
        afterwards, the next block finds each parameter at the same address, and so can replay the same CUDA graphs.
        """
        parameters = dict(twin.named_parameters())
        try:
            self._lay_out_siblings(twin)
            for name, weight in plain_weights(self.model, self.placement.device, self.placement.dtype, parameters):
                if parameters[name].is_meta:
                    _put(parameters[name], weight)
                elif parameters[name].data_ptr() != weight.data_ptr():
                    parameters[name].copy_(weight)
                del weight  # or it would last as long as the block
            yield
        finally:
            for parameter in () if keeps_memory else parameters.values():
                _put(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))

    def _lay_out_siblings(self, twin: nn.Module) -> None:
        """Make the weights of an empty twin's joint projections adjacent, without adding a copy of any."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in twin.named_parameters()}
        # A layer that has an adapter holds its weight under another name.
        ready = {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if self.placement.is_whole and parameter.dtype == self.placement.dtype
        }
        for siblings in list(sibling_parameters(twin)):
            if not siblings[0].is_meta:
                continue
            shared = [ready[names[sibling]] for sibling in siblings if names[sibling] in ready]
            if len(shared) < len(siblings):
                for sibling, place in zip(siblings, adjacent_like(siblings, self.placement.device), strict=True):
                    _put(sibling, place)
            elif not any(isinstance(parameter, DTensor) for parameter in shared):  # FSDP's own must stay where they are
                make_adjacent(shared)


def _put(parameter: Tensor, memory: Tensor) -> None:
    """Make a frozen parameter a view of `memory`. Setting its `data` could not move it from or to the meta device."""
    torch.utils.swap_tensors(parameter, nn.Parameter(memory, requires_grad=False))


def _record_use(unit: Any, used: set[Any]) -> None:
    unit.register_forward_pre_hook(lambda module, _: used.add(module))


def _allocate(model: nn.Module, device: torch.device) -> None:
    """Give a meta model's parameters memory. Tied ones stay tied, which `to_empty` ensures only for FSDP's own."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    ties = {name: first_names[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    model.to_empty(device=device)
    for name, first_name in ties.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(first_name))


@torch.no_grad()
def _fill(model: nn.Module, source: Pretrained, adapt: Callable[[Any], object]) -> None:
    """Fill this rank's part of each parameter: from the files, or with what `adapt` starts a new one at."""
    # A twin on the CPU, where `adapt` draws real values. Its own weights are one number each, and take no memory.
    twin = source.empty()
    for parameter in twin.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros(()).expand(parameter.shape)))
    stored_names = {parameter: name for name, parameter in twin.named_parameters()}
    adapt(twin)
    for name, parameter in model.named_parameters():
        original = twin.get_parameter(name)
        rows = _own_rows(parameter)
        values = source.read(stored_names[original], rows) if original in stored_names else original[rows]
        (parameter.to_local() if isinstance(parameter, DTensor) else parameter).copy_(values)


def _own_rows(parameter: Tensor) -> slice:
    """FSDP divides the first dimension as `torch.chunk` does, so the last ranks may have fewer rows or none."""
    if not isinstance(parameter, DTensor):
        return ALL_ROWS
    mesh = parameter.device_mesh
    size = math.ceil(len(parameter) / mesh.shape[-1])
    start = size * mesh.get_local_rank(mesh.ndim - 1)
    return slice(start, start + size)
