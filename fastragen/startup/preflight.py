"""Everything that can be checked, or decided, before weights are loaded."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from fastragen.config.objects import name_of
from fastragen.config.schema import Config
from fastragen.distributed.world import World
from fastragen.envs.agent.task import Agent
from fastragen.envs.task.data import forget_shared
from fastragen.envs.task.mixture import Mixture, config_key, kept_apart
from fastragen.envs.task.protocol import LoadedTask
from fastragen.envs.task.registry import load_task
from fastragen.errors import UserError, requirement, suggest
from fastragen.model.hf.anatomy import final_softcap
from fastragen.model.hf.probe import captures_on
from fastragen.rollout.batch import player_of
from fastragen.rollout.formats.choice import Formats
from fastragen.startup.choices import choose, describe_cache
from fastragen.startup.estimate import Estimate, is_sharded
from fastragen.startup.images import check_images, image_processor
from fastragen.startup.machine import Machine, device_memory
from fastragen.startup.selfcheck import (
    check_attention,
    check_decoding,
    check_divergence,
    check_fla,
    check_flash,
    check_kernels,
    check_recurrent_decoding,
    check_sampling,
    check_truncation,
)
from fastragen.startup.shape import Shape, model_shape
from fastragen.startup.teacher import check_teacher, teachers_config
from fastragen.startup.trained import inspect_start
from fastragen.update.own_functions import find_advantage, find_loss
from fastragen.vision.processor import ImageProcessor
from fastragen_kernels.devices import uses_triton
from fastragen_kernels.tree import Flash, flashes_on, obstacle_to_fla, suits_fla, suits_flash

logger = logging.getLogger(__name__)

_OLDEST_VLLM = (0, 32)
_NEWEST_VLLM = (0, 36)
VLLM_REQUIREMENT = requirement("vllm", _OLDEST_VLLM, _NEWEST_VLLM)
_CONTEXT_IF_UNBOUNDED = 32768


@dataclass(frozen=True)
class Plan:
    mixture: Mixture
    tasks: dict[str, LoadedTask]
    formats: Formats
    images: ImageProcessor
    model_config: Any
    teachers_config: Any  # None without a teacher
    shape: Shape
    device: torch.device
    dtype: torch.dtype
    context: int
    engine: str
    kernels: str
    flash: Flash | None  # for large rectangles of attention
    sharded: bool
    max_logprob_gap: float
    cuda_graphs: bool  # of the native engine


def preflight(config: Config, world: World, frozen: bool = False) -> Plan:
    """Check the config against the tasks, the model and the machine, without using a GPU.

    A `frozen` model is not trained.
    """
    mixture, tasks = load_tasks(config)
    find_advantage(config)
    find_loss(config)
    device = choose_device(config, world)
    dtype = choose_dtype(config.model.dtype, device)
    engine = choose_engine(config.rollout.engine, device, config.rollout.demands_drafts)
    check_ranks(config, world, engine)
    kernels = choose_kernels(config.train.kernels, device)
    model, tokenizer = inspect_start(config)
    images = image_processor(config, model, tokenizer)
    check_images(config, tasks, images)
    formats = Formats(tokenizer, config.rollout, images)
    for task in tasks.values():  # a class of the user's shows its tools and messages only when it is played
        formats.choose(task.gives_tools, task.gives_messages)
    teacher = teachers_config(config)
    shape = model_shape(config, model, frozen, teacher)
    check_teacher(config, tokenizer, shape, tasks)
    model, teacher = model.get_text_config(), teacher and teacher.get_text_config()
    context = context_length(config, model, teacher)
    graphs_can_run = (device.type, engine, kernels) == ("cuda", "native", "triton")
    return Plan(
        mixture,
        tasks,
        formats,
        images,
        model,
        teacher,
        shape,
        device,
        dtype,
        context,
        engine,
        kernels,
        choose_flash(config.train.flash_attention, shape, model, device, dtype, kernels),
        sharded=is_sharded(config, device.type == "cuda", world.size, dtype),
        max_logprob_gap=config.rollout.max_logprob_gap or (0.01 if dtype == torch.float32 else 0.2),
        cuda_graphs=config.rollout.cuda_graphs and graphs_can_run and captures_on(shape.abilities, device, dtype),
    )


def load_tasks(config: Config) -> tuple[Mixture, dict[str, LoadedTask]]:
    """Load the config's tasks, by their labels, and check the rest of it against them."""
    mixture = Mixture(config.env)
    forget_shared()
    tasks = kept_apart(mixture.each(partial(load_task, needs_a_reward=config.needs_a_reward)))
    _check_tasks(config, mixture, tasks)
    return mixture, tasks


def check_device(config: Config, plan: Plan, world: World) -> str:
    """Try the kernels and the attention route on this rank's device, and describe what the run will use."""
    device = plan.device
    dtype = plan.dtype
    model = plan.model_config
    if device.type == "cuda":
        torch.cuda.set_device(device)
    shape = plan.shape
    if plan.kernels == "triton":
        softcap = final_softcap(model)
        check_kernels(device, dtype, shape.head_width, softcap, vocab=shape.vocab, has_bias=shape.head_has_bias)
        if config.may_restrict_tokens:
            check_kernels(device, dtype, shape.head_width, softcap, "triton", shape.vocab, shape.head_has_bias, True)
        if config.rollout.truncates:
            check_truncation(device, shape.vocab)
    if plan.kernels == "triton" and (kinds := _divergences(config)):
        check_divergence(device, dtype, kinds, final_softcap(model), shape.vocab)
    if shape.teacher is not None and shape.shares_prefixes:
        only_scored = replace(
            plan, shape=shape.teacher, model_config=plan.teachers_config, engine="", cuda_graphs=False
        )
        _check_attention_and_recurrence(only_scored)
    attention = _check_attention_and_recurrence(plan) if shape.shares_prefixes else "the model's own"
    engine = f"{plan.engine} with CUDA graphs" if plan.cuda_graphs else plan.engine
    if config.rollout.engine == "auto" and config.rollout.demands_drafts:
        engine += " (for rollout.drafts)"
    elif config.rollout.engine == "auto" and plan.engine == "native":
        engine += " (vLLM is not installed)" if device.type == "cuda" else " (no GPU)"
    lora = " and LoRA" if config.lora.rank else ""
    fsdp = ", FSDP2" if plan.sharded else ""
    return (
        f"Training {config.model.name} on {', '.join(plan.tasks) or name_of(config.env.name)} with {config.method}"
        f"{lora}, into {config.output_dir}\n"
        f"{world.size} × {device.type}, {str(dtype).removeprefix('torch.')}{fsdp}, "
        f"engine {engine}, kernels {plan.kernels}, attention {attention}, convention {config.convention}"
    )


def fit_to_memory(config: Config, plan: Plan, world: World) -> Estimate:
    """Decide the config's automatic settings, by the rank with the least memory. All ranks must call this."""
    memory, available = min(world.gather(device_memory(plan.device, world)), key=lambda sizes: sizes[1])
    shards = config.parallel.shard_size or world.local_size
    is_gpu = plan.device.type == "cuda"
    machine = Machine(
        is_gpu, world.size, shards, memory, available, plan.dtype, plan.engine, plan.kernels, plan.cuda_graphs
    )
    estimate = choose(config, plan.shape, machine)
    if not estimate.fits:
        logger.warning("By its estimate this run may not fit in memory. `fastragen plan` says what to change.")
    elif estimate.cache_starves:
        logger.warning("%s `fastragen plan` says what to change.", describe_cache(estimate))
    return estimate


def choose_kernels(wanted: str, device: torch.device) -> str:
    try:
        return "triton" if uses_triton(wanted, device) else "torch"
    except ValueError as error:
        raise UserError(f"train.kernels: {error}") from None


def choose_flash(
    wanted: bool | str, shape: Shape, model: Any, device: torch.device, dtype: torch.dtype, kernels: str
) -> Flash | None:
    softcap = getattr(model, "attn_logit_softcapping", None)
    is_suited = shape.shares_prefixes and any(suits_flash(dtype, layer.head_size, softcap) for layer in shape.attention)
    usable = flashes_on(device) if kernels == "triton" and is_suited else []
    if wanted is True and not usable:
        raise UserError(
            "train.flash_attention needs Triton on an NVIDIA GPU, in bf16, and a model that shares prefixes and has "
            "attention heads of 64, 128 or 256 without a soft cap. Set train.flash_attention=auto."
        )
    return next((flash for flash in usable if wanted is True or (wanted and flash.is_default)), None)


def choose_engine(wanted: str, device: torch.device, demands_drafts: bool = False) -> str:
    remedy = f"Run `pip install '{VLLM_REQUIREMENT}'`, or set rollout.engine=native."
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        if wanted == "vllm":
            raise UserError(f"vLLM is not installed. {remedy}") from None
        return "native"
    if wanted == "native" or (wanted == "auto" and (demands_drafts or device.type != "cuda")):
        return "native"
    release = tuple(int(part) for part in installed.split(".")[:2])
    if release < _OLDEST_VLLM:
        raise UserError(f"vLLM {installed} is too old. {remedy}")
    if release > _NEWEST_VLLM:
        logger.warning("vLLM %s is newer than any that fastragen was tested with. If it fails: %s", installed, remedy)
    return "vllm"


def choose_device(config: Config, world: World) -> torch.device:
    if config.model.device == "cuda" and not torch.cuda.is_available():
        raise UserError("model.device is cuda, but torch sees no GPU. Set model.device=cpu, or check the driver.")
    if config.model.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if world.local_size > (gpus := torch.cuda.device_count()):
        raise UserError(f"There are {world.local_size} ranks on this node, but {gpus} GPUs. Lower --nproc.")
    return torch.device("cuda", world.local_rank)


def choose_dtype(wanted: str, device: torch.device) -> torch.dtype:
    """Choose the dtype that matmuls run in. On most CPUs bf16 is emulated, and a hundred times slower than fp32."""
    if wanted != "auto":
        return getattr(torch, wanted)
    return (
        torch.bfloat16 if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32
    )


def check_ranks(config: Config, world: World, engine: str) -> None:
    tensor_parallel = config.rollout.tensor_parallel
    shards = config.parallel.shard_size or 1
    if tensor_parallel > 1 and engine != "vllm":
        raise UserError("rollout.tensor_parallel needs vLLM. Set rollout.engine=vllm, or remove it.")
    for key, size in (("rollout.tensor_parallel", tensor_parallel), ("parallel.shard_size", shards)):
        if world.size % size:
            raise UserError(f"{key} is {size}, which must divide the number of ranks, {world.size}. See --nproc.")
    if config.filter.screen and config.rollout.prompts < (engines := world.size // tensor_parallel):
        raise UserError(
            f"With filter.screen, each of the {engines} engines completes groups of its own, but rollout.prompts is "
            f"{config.rollout.prompts}. Raise it to {engines} or more."
        )


def context_length(config: Config, model: Any, teacher: Any = None) -> int:
    """Return the longest episode that the config allows, and that the model and any teacher both take."""
    wanted = config.rollout.max_context
    limits = {
        name: getattr(own, "max_position_embeddings", None) for name, own in (("model", model), ("teacher", teacher))
    }
    for name, limit in limits.items():
        if wanted is not None and limit is not None and wanted > limit:
            raise UserError(f"rollout.max_context is {wanted}, but the {name}'s context is {limit}. Lower it.")
    return wanted or min(filter(None, limits.values()), default=_CONTEXT_IF_UNBOUNDED)


def _divergences(config: Config) -> list[str]:
    """Return the kinds of divergence that an update computes, in its order."""
    kinds: list[str] = [] if config.teacher.name is None else [config.teacher.divergence]
    return kinds + ["reverse"] * (config.algorithm.kl_estimator == "exact")


def _check_tasks(config: Config, mixture: Mixture, tasks: dict[str, LoadedTask]) -> None:
    validated = {mixture.draw(number)[0] for number in range(config.eval.episodes)}
    for label, task in tasks.items():
        if config.eval.every and label not in validated:
            raise UserError(f"eval.episodes is too few for the task {label} to be validated. Raise it.")
        player_of(task).check(task, label or name_of(config.env.name), config.rollout)
        names = [reward.name for reward in task.rewards]
        if (wanted := config.filter.reward) not in (None, *names) and not issubclass(task.kind, Agent):
            raise UserError(
                f"filter.reward: {config_key(label)}.reward has no {wanted!r}. {suggest(str(wanted), names)}"
            )


def _check_attention_and_recurrence(plan: Plan) -> str:
    """Try each kind of attention and of recurrence that the model has, and say how they are computed."""
    device = plan.device
    dtype = plan.dtype
    softcap = getattr(plan.model_config, "attn_logit_softcapping", None)
    window = getattr(plan.model_config, "sliding_window", None)
    decodes = plan.cuda_graphs or (plan.engine == "native" and plan.kernels == "triton")
    for *heads, size, _, has_sinks in {layer._replace(is_windowed=False) for layer in plan.shape.attention}:
        sizes = size, softcap, (heads[0], heads[1])
        if plan.kernels == "triton":
            check_attention(device, dtype, *sizes, 300 if device.type == "cuda" else 9, has_sinks)
        if plan.flash is not None and suits_flash(dtype, size, softcap):
            check_flash(device, dtype, size, (heads[0], heads[1]), has_sinks, plan.flash)
        if decodes:
            check_decoding(device, dtype, *sizes, window, has_sinks)
    if decodes and plan.shape.shares_prefixes:
        check_sampling(device, plan.shape.vocab)
    scans = {layer for layer in plan.shape.recurrences if layer.heads}
    for layer in scans if decodes else ():
        check_recurrent_decoding(device, dtype, layer)
    attention = plan.kernels if plan.flash is None else f"{plan.kernels} and {plan.flash.name}"
    if not scans:
        return attention
    if not suits_fla(plan.kernels, device, dtype):
        return f"{attention}, recurrent layers torch"
    routes = set()
    for layer in scans:
        if obstacle := obstacle_to_fla(device, layer.is_delta_rule):
            routes.add(f"torch ({obstacle})")
        else:
            check_fla(device, dtype, layer)
            routes.add("fla")
    return f"{attention}, recurrent layers {' and '.join(sorted(routes))}"
