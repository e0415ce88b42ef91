"""Put a run's parts together: load the models, start the engine, try a pass, and at the end gather the export."""

import logging
import random
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fastragen.config.schema import Config
from fastragen.distributed.world import World
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.protocol import Engine
from fastragen.engines.vllm.engine import VllmEngine
from fastragen.engines.vllm.weights import weights_for_vllm
from fastragen.episode import Episode, Turn, has_images
from fastragen.errors import UserError
from fastragen.model import lora
from fastragen.model.hf.anatomy import unfreeze_towers
from fastragen.model.hf.fusion import fuse_layers
from fastragen.model.hf.probe import abilities_of, decoder_for
from fastragen.model.io.loading import end_tokens, load_model
from fastragen.model.io.lora_files import Adapter
from fastragen.model.io.processor_files import read_processor_files, write_processor_files
from fastragen.model.io.saving import save_model
from fastragen.model.lora import whole
from fastragen.model.scoring import Frozen, Recomputation, Scorer
from fastragen.model.sharding import Placement, ShardedModel
from fastragen.rollout.driver import Driver
from fastragen.startup.choices import recomputation_rule
from fastragen.startup.estimate import Estimate, Settings
from fastragen.startup.fingerprint import Fingerprint
from fastragen.startup.images import Encoders, count_images, make_encoders
from fastragen.startup.preflight import Plan
from fastragen.startup.teacher import naming_the_teacher
from fastragen.startup.trained import open_base_of_run, processor_of_run
from fastragen.update.critic import add_value_head
from fastragen.update.learner import Learner

logger = logging.getLogger(__name__)


_TRIAL_EPISODE_TOKENS = 1024


@dataclass(frozen=True)
class Parts:
    policy: Scorer
    reference: Frozen | None
    teacher: Frozen | None
    critic: Scorer | None
    engine: Engine
    encoders: Encoders | None  # if the model can see
    context: int  # the longest episode that the model and the engine both take

    def metrics(self, episodes: list[Episode], world: World) -> dict[str, float]:
        """Return what these have counted since the last step, beyond tokens and time. All ranks must call this."""
        if self.encoders is None or not any(has_images(episode.tokens) for episode in episodes):
            return {}
        return count_images(self.encoders, episodes, world)


def connect(config: Config, plan: Plan, world: World) -> None:
    if plan.sharded or plan.engine == "vllm":
        world.connect(plan.device, timedelta(seconds=config.parallel.timeout))


def assemble(config: Config, plan: Plan, estimate: Estimate, world: World) -> Parts:
    """Load what a run needs, with the settings that its memory `estimate` was made for."""
    settings = estimate.settings

    def adapt_policy(model: Any, config: Config = config) -> None:
        if config.vision.train:
            unfreeze_towers(model)
        if not plan.shape.whole.trained:
            model.requires_grad_(False)
        if config.lora.rank is not None:
            lora.add_adapters(config, model)

    def adapt_critic(model: Any) -> None:
        adapt_policy(model, config.changed(vision={"train": False}))
        add_value_head(model)

    def freeze(model: Any) -> None:
        model.requires_grad_(False)

    def load(adapt: Callable[[Any], object], name: str = config.model.location) -> Scorer:
        shards = None if placement is None else ShardedModel(name, placement, adapt)
        model = load_model(name) if shards is None else shards.model
        if shards is None:
            adapt(model)
        if settings.fuse_layers and abilities_of(model).can_fuse:
            fuse_layers(model)
        rule = recomputation_rule(estimate)
        recomputation = None if rule is None else Recomputation(model, rule)
        decoder = decoder_for(model, plan.device)
        decoder.flash = plan.flash
        return Scorer(decoder, settings.token_budget, config.rollout.temperature, plan.kernels, shards, recomputation)

    def weights(stacked: bool) -> Iterator[tuple[str, Tensor]]:
        return weights_for_vllm(policy.decoder.model, plan.device, plan.dtype, stacked)

    engine: Engine | None = None
    vllm = None
    sees = plan.images.obstacle is None
    context = plan.context
    if plan.engine == "vllm":  # first, while the GPU is empty: it sizes its cache from what is free
        limit = None if plan.shape.context == plan.context and config.rollout.max_context is None else plan.context
        share = settings.vllm_share
        vllm = VllmEngine(config, world, plan.device, plan.dtype, limit, weights, share, settings.vllm_sleeps, sees)
        engine = vllm
        context = min(context, vllm.context)
        if context < plan.context:
            logger.warning(
                "vLLM's cache holds %d tokens, of the model's context of %d, so an episode ends there. For longer "
                "ones, raise rollout.gpu_memory from %g, or rollout.tensor_parallel.",
                context,
                plan.context,
                share,
            )
    placement = _placement(config, plan, settings, world) if plan.sharded else None
    policy = load(adapt_policy)
    encoders = None
    if sees:
        whole_policy = None if plan.sharded else policy.decoder.model
        encoders = make_encoders(config, plan.images, whole_policy, plan.device, plan.dtype)
        policy.encoder = encoders.policy
        if vllm is not None:
            vllm.encoder = encoders.policy

    def with_starting_encoder(scorer: Scorer) -> Scorer:
        scorer.encoder = None if encoders is None else encoders.starting
        return scorer

    reference = teacher = None
    if config.algorithm.kl_coef and config.lora.rank is not None:
        reference = Frozen(with_starting_encoder(copy(policy)), partial(lora.without_adapters, policy.decoder.model))
    elif config.algorithm.kl_coef:
        reference = Frozen(with_starting_encoder(load(freeze)))
    if config.teacher.location is not None:
        with naming_the_teacher():
            teacher = Frozen(load(freeze, config.teacher.location), divergence=config.teacher.divergence)
    critic = with_starting_encoder(load(adapt_critic)) if config.algorithm.traits.has_critic else None
    return Parts(
        policy, reference, teacher, critic, engine or _native_engine(policy, plan, estimate), encoders, context
    )


def make_driver(config: Config, plan: Plan, parts: Parts) -> Driver:
    plan.formats.add_end_tokens(end_tokens(parts.policy.decoder.model))  # these are known once the model is loaded
    return Driver(parts.engine, plan.formats, plan.tasks, config.rollout, parts.context)


def trial_pass(learner: Learner, tokens: int, context: int) -> None:
    """Run about `tokens` tokens on each rank through each model. No weight or optimizer state changes.

    This compiles and checks every fused function that training will use, and on a GPU shows that an update fits.
    """
    learner = learner.without_own_functions()
    length = max(2, min(tokens, learner.policy.token_budget, context, _TRIAL_EPISODE_TOKENS))
    vocab = learner.policy.decoder.head.out_features
    rng = random.Random(0)
    episodes = []
    for _ in range(max(1, tokens // length) * learner.world.size):
        episode = Episode(0, 0, rng.choices(range(vocab), k=1))
        episode.append_sampled(rng.choices(range(vocab), k=length - 1), [0.0] * (length - 1))
        episode.turns.append(Turn(1, length, length, "", "", rewards=[rng.random()]))
        episodes.append(episode)
    batch = learner.prepare(episodes)
    if learner.critic is not None:
        learner.critic.accumulate_gradients(batch)
        learner.critic.optimizer.zero_grad()
    learner.accumulate_gradients(batch)
    learner.optimizer.zero_grad()
    learner.policy.costs.take()  # these tokens belong to no step


def gather_export(config: Config, policy: Scorer, tokenizer: Any) -> Callable[[Path], None]:
    """Return a function for rank 0 to save the trained model with. All ranks must call this.

    Rank 0 gathers each weight as it comes to write it. The others stay in this call until it has had them all.
    """
    model = policy.decoder.model
    trained = (
        (name, whole(parameter, policy.decoder.device, torch.float32))
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    )

    def gather_the_rest() -> None:
        for _ in trained:
            pass

    def save(folder: Path) -> None:
        try:
            # It is read again, as the trainer may hold what it does not train rounded to bf16.
            base = open_base_of_run(config.model.location, Path(config.output_dir).expanduser(), config)
            if config.lora.rank is None:
                save_model(base, trained, folder)
            elif config.lora.export == "merged":
                save_model(base, Adapter.of_parameters(base, lora.settings_of(model), trained).merged_weights(), folder)
            else:
                Adapter.of_parameters(base, lora.settings_of(model), trained).save(folder)
                Fingerprint.of(base).save(folder)
            write_processor_files(processor_of_run(read_processor_files(base.name), tokenizer, config), folder)
        finally:
            gather_the_rest()  # after a failed write, the others would otherwise wait here

    if not policy.world.is_main:
        gather_the_rest()
    return save


def _placement(config: Config, plan: Plan, settings: Settings, world: World) -> Placement:
    if config.parallel.shard_size is None and len(set(world.gather(world.local_size))) > 1:
        raise UserError("The nodes have different numbers of ranks. Make them equal, or set parallel.shard_size.")
    shards = config.parallel.shard_size or world.local_size
    if shards == world.size:
        mesh = init_device_mesh(plan.device.type, (shards,))
    else:
        # init_device_mesh would give these groups PyTorch's default time-out.
        grid = torch.arange(world.size).view(-1, shards)
        timeout = timedelta(seconds=config.parallel.timeout)
        groups = [dist.new_subgroups_by_enumeration(ranks.tolist(), timeout)[0] for ranks in (grid.T, grid)]
        mesh = DeviceMesh.from_group(groups, plan.device.type, grid, mesh_dim_names=("replicate", "shard"))
    return Placement(world, mesh, plan.device, plan.dtype, config.parallel.cpu_offload, settings.keep_gathered)


def _native_engine(policy: Scorer, plan: Plan, estimate: Estimate) -> NativeEngine:
    settings = estimate.settings
    engine = partial(
        NativeEngine,
        token_budget=settings.prefill_tokens,
        cuda_graphs=plan.cuda_graphs,
        backend=plan.kernels,
        encoder=policy.encoder,
        drafts=estimate.config.rollout.drafts,
        cache_limit=estimate.cache_limit,
    )
    if policy.shards is None:
        return engine(policy.decoder)
    # Ranks sample at their own pace, so they cannot gather layers together: each borrows a whole copy.
    twin = policy.shards.skeleton()
    if settings.fuse_layers:
        fuse_layers(twin)
    decoder = decoder_for(twin, policy.decoder.device)
    decoder.flash = plan.flash
    weights = partial(policy.shards.with_full_weights, twin, settings.keeps_engine)
    return engine(decoder, weights=weights, kept_cache=estimate.kept_cache)
