"""FSDP2: fp32 master weights sharded within a node and replicated across nodes, computed on in a narrower dtype."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from transformers import AutoModelForCausalLM

from fastragen.distributed.world import World
from fastragen.model.anatomy import decoder_layers
from fastragen.model.loading import load_model
from fastragen.model.weights import plain_weights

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
    """Rank 0 reads the checkpoint into host memory and deals it out a parameter at a time."""

    def __init__(self, name: str, placement: Placement, adapt: Callable[[Any], object]) -> None:
        """`adapt` changes a model in place, as by freezing it. What is frozen is held in the compute dtype."""
        self.placement = placement
        world = placement.world
        source: Any = None

        def read() -> tuple[Any, Any, dict[str, Tensor]]:
            nonlocal source
            source = load_model(name)
            adapt(source)
            return source.config, source.generation_config, dict(source.named_buffers())

        self._config, self._generation_config, self._buffers = world.on_main(read)
        self.model = self._empty(torch.float32)
        adapt(self.model)
        frozen = {parameter for parameter in self.model.parameters() if not parameter.requires_grad}
        for parameter in frozen:
            parameter.data = parameter.data.to(placement.dtype)
        self._root: Any = _Root(self.model)
        self._layers: list[Any] = decoder_layers(self.model)
        self._host_gradients: dict[nn.Parameter, Tensor] = {}
        shard = partial(
            fully_shard,
            mesh=placement.mesh,
            mp_policy=MixedPrecisionPolicy(placement.dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(placement.device.type == "cuda") if placement.offload else OffloadPolicy(),
            # These are ready to compute with, and FSDP would only copy them.
            ignored_params=frozen if placement.is_whole else None,
        )
        for layer in self._layers:
            shard(layer, reshard_after_forward=not placement.keep_gathered)
        shard(self._root, reshard_after_forward=False)
        _allocate(self._root, torch.device("cpu") if placement.offload else placement.device)
        self._restore_buffers(self.model, placement.device)
        for key, parameter in self.model.named_parameters():
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=placement.device)
            if world.is_main:
                whole.copy_(source.get_parameter(key).detach())
            _deal_out(whole, parameter, placement.mesh)
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def run(self, work: Callable[[], Result], is_last: bool) -> Result:
        """Call `work` with the model usable, equally often on every rank. Gradients cross nodes after the last call."""
        if self.placement.keep_gathered:
            self._root.set_requires_gradient_sync(is_last)
            self._root.set_reshard_after_backward(is_last)
        else:
            self._root.set_requires_all_reduce(is_last)
        result = self._root(work)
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
        twin = self._empty(self.placement.dtype).requires_grad_(False)
        self._restore_buffers(twin, self.placement.device)
        return twin

    @contextmanager
    def with_full_weights(self, twin: nn.Module) -> Iterator[None]:
        """Fill a `skeleton` with the current weights for the length of the block."""
        empty = dict(twin.named_parameters())
        weights = plain_weights(self.model, self.placement.device, self.placement.dtype, empty)
        pairs = [(empty[name], nn.Parameter(weight, False)) for name, weight in weights]
        for pair in pairs:
            torch.utils.swap_tensors(*pair)
        try:
            yield
        finally:
            for pair in pairs:
                torch.utils.swap_tensors(*pair)

    def on_host(self) -> Any:
        """Return the whole fp32 model in host memory on rank 0, and None on the others. All ranks must call this."""
        twin = self._empty(torch.float32)
        self._restore_buffers(twin, torch.device("cpu"))
        empty = dict(twin.named_parameters())
        for name, weight in plain_weights(self.model, self.placement.device, torch.float32, empty):
            if self.placement.world.is_main:
                torch.utils.swap_tensors(empty[name], nn.Parameter(weight.to("cpu", copy=True)))
        return twin if self.placement.world.is_main else None

    def _empty(self, dtype: torch.dtype) -> Any:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self._config), dtype=dtype).eval()
        model.generation_config = self._generation_config
        return model

    def _restore_buffers(self, model: nn.Module, device: torch.device) -> None:
        """Copy in rotary frequencies and the like, which are in no checkpoint and stay in fp32."""
        for key, buffer in self._buffers.items():
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer.to(device, copy=True))


def _allocate(model: nn.Module, device: torch.device) -> None:
    """Give a meta model's parameters memory. Tied ones stay tied, which `to_empty` ensures only for FSDP's own."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    ties = {name: first_names[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    model.to_empty(device=device)
    for name, first_name in ties.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(first_name))


@torch.no_grad()
def _deal_out(whole: Tensor, parameter: nn.Parameter, mesh: DeviceMesh) -> None:
    """Fill each rank's part of `parameter` from rank 0's `whole`."""
    if isinstance(parameter, DTensor):
        parameter.to_local().copy_(distribute_tensor(whole, mesh, parameter.placements).to_local())
    else:
        parameter.copy_(distribute_tensor(whole, mesh, [Replicate()] * mesh.ndim).to_local())
