"""Load the models and start the engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fastragen.config import Config
from fastragen.errors import UserError
from fastragen.model.decoder import Decoder
from fastragen.model.loading import load_model
from fastragen.model.scoring import Scorer
from fastragen.model.sharding import Placement, ShardedModel, checkpoint_activations
from fastragen.preflight import Plan
from fastragen.rollout.engine import Engine
from fastragen.rollout.native import NativeEngine
from fastragen.rollout.vllm import VllmEngine
from fastragen.world import World


@dataclass(frozen=True)
class Parts:
    policy: Scorer
    reference: Scorer | None
    engine: Engine

    def whole_model(self) -> Any:
        """The trained fp32 model, on rank 0. Every rank must ask."""
        return self.policy.decoder.model if self.policy.shards is None else self.policy.shards.on_host()


def assemble(config: Config, plan: Plan, world: World) -> Parts:
    def weights() -> Iterator[tuple[str, Tensor]]:
        return iter(policy.decoder.model.state_dict().items()) if policy.shards is None else policy.shards.stream()

    engine: Engine | None = None
    if plan.engine == "vllm":  # first, while the GPU is empty: it sizes its cache from what is free
        engine = VllmEngine(config, world, plan.device, plan.dtype, plan.context, weights)
    placement = _placement(config, plan, world) if plan.sharded else None
    policy = _scorer(config, plan, placement, trainable=True)
    reference = _scorer(config, plan, placement, trainable=False) if config.algorithm.kl_coef else None
    if plan.recompute_activations:
        checkpoint_activations(policy.decoder.model)
    return Parts(policy, reference, engine or _native_engine(policy))


def connect(config: Config, plan: Plan, world: World) -> None:
    if plan.sharded or plan.engine == "vllm":
        world.connect(plan.device, timedelta(seconds=config.parallel.timeout))


def _placement(config: Config, plan: Plan, world: World) -> Placement:
    if config.parallel.shard_size is None and len(set(world.gather(world.local_size))) > 1:
        raise UserError("The nodes have different numbers of ranks. Make them equal, or set parallel.shard_size.")
    shards = config.parallel.shard_size or world.local_size
    if shards == world.size:
        mesh = init_device_mesh(plan.device.type, (shards,))
    else:
        # init_device_mesh would give these groups PyTorch's default time-out.
        grid, timeout = torch.arange(world.size).view(-1, shards), timedelta(seconds=config.parallel.timeout)
        groups = [dist.new_subgroups_by_enumeration(ranks.tolist(), timeout)[0] for ranks in (grid.T, grid)]
        mesh = DeviceMesh.from_group(groups, plan.device.type, grid, mesh_dim_names=("replicate", "shard"))
    return Placement(world, mesh, plan.device, plan.dtype, config.parallel.cpu_offload)


def _scorer(config: Config, plan: Plan, placement: Placement | None, trainable: bool) -> Scorer:
    shards = None if placement is None else ShardedModel(config.model.location, placement, trainable)
    model = load_model(config.model.location) if shards is None else shards.model
    decoder = Decoder(model, plan.device)
    return Scorer(decoder, config.train.token_budget, config.rollout.temperature, plan.kernels, shards)


def _native_engine(policy: Scorer) -> NativeEngine:
    if policy.shards is None:
        return NativeEngine(policy.decoder, policy.token_budget)
    # Ranks sample at their own pace, so they cannot gather layers together: each borrows a whole copy.
    twin = policy.shards.skeleton()
    return NativeEngine(Decoder(twin, policy.decoder.device), policy.token_budget, partial(policy.shards.lend, twin))
