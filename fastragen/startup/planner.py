"""Search for the smallest changes to a config with which a run would fit in memory. `fastragen plan` prints them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from fastragen.config.schema import Config
from fastragen.distributed.world import World
from fastragen.errors import UserError
from fastragen.model.hf.architecture import read_model_config
from fastragen.model.hf.probe import captures_on
from fastragen.startup.choices import choose
from fastragen.startup.estimate import OBSERVATION_TOKENS, Estimate
from fastragen.startup.machine import GIB, Machine, device_memory
from fastragen.startup.preflight import check_ranks, choose_dtype, choose_engine, choose_kernels, context_length
from fastragen.startup.shape import Shape, model_shape
from fastragen.startup.teacher import teachers_config
from fastragen.startup.trained import base_of, starting_model

_USUAL_GPU_GIB = 80
_GPUS_IN_A_NODE = 8
_MOST_GPUS = 512
_MOST_REMEDIES = 5
_GPUS = "--gpus"
_AUTOMATIC_KEYS = (
    "train.token_budget",
    "train.activation_checkpointing",
    "train.fuse_layers",
    "parallel.keep_gathered",
    "rollout.vllm_sleep",
)

Change = dict[str, Any]  # config keys, or `--gpus`, with their new values
Remedies = list[tuple[Change, Estimate]]


class Planner:
    """Estimates a config, and variations of it, on one kind of device."""

    def __init__(self, config: Config, gpus: int | None, gpu_gib: float | None) -> None:
        """Plan for `gpus` GPUs of `gpu_gib` each, or with neither for this machine."""
        self.config = config
        self.ranks = gpus or 1
        is_asked = gpus is not None or gpu_gib is not None
        if is_asked and config.model.device == "cpu":
            raise UserError("model.device is cpu, so the run would use no GPU. Add model.device=auto.")
        has_gpu = torch.cuda.is_available() and config.model.device != "cpu"
        self.is_gpu = is_asked or has_gpu or config.model.device == "cuda"
        device = torch.device("cuda", 0) if self.is_gpu else torch.device("cpu")
        is_here = gpu_gib is None and has_gpu == self.is_gpu
        self._own_gpu = device if is_here and self.is_gpu else None
        if is_here:
            memory, available = device_memory(device, World())
            dtype = choose_dtype(config.model.dtype, device)
            kernels = choose_kernels(config.train.kernels, device)
        else:  # a GPU that is not here, which is taken to be Ampere or later
            memory = available = int((gpu_gib or _USUAL_GPU_GIB) * GIB)
            dtype = torch.float32 if config.model.dtype == "float32" else torch.bfloat16
            kernels = "torch" if config.train.kernels == "torch" else "triton"
        wanted = config.rollout.engine
        self.engine = choose_engine(wanted, device, config.rollout.demands_drafts) if wanted == "auto" else wanted
        self._machine = Machine(self.is_gpu, 1, 1, memory, available, dtype, self.engine, kernels)
        self._model_config = read_model_config(base_of(starting_model(config)))
        self._teachers_config = teacher = teachers_config(config)
        # This refuses a context that is too long.
        context_length(config, self._model_config.get_text_config(), teacher and teacher.get_text_config())
        self._shapes: dict[int | None, Shape] = {}

    def estimate(self, change: Change) -> Estimate:
        config = _changed(self.config, change)
        ranks = change.get(_GPUS, self.ranks)
        engine = change.get("rollout.engine", self.engine)
        check_ranks(config, World(size=ranks), engine)
        if config.lora.rank not in self._shapes:
            self._shapes[config.lora.rank] = model_shape(config, self._model_config, False, self._teachers_config)
        node = max(count for count in range(1, _GPUS_IN_A_NODE + 1) if ranks % count == 0)
        shards = config.parallel.shard_size or node
        machine = replace(self._machine, ranks=ranks, shards=shards, engine=engine)
        shape = self._shapes[config.lora.rank]
        if self._own_gpu is not None:
            machine = replace(machine, can_capture=captures_on(shape.abilities, self._own_gpu, machine.dtype))
        return choose(config, shape, machine)

    def remedies(self, is_cured: Callable[[Estimate], bool]) -> Remedies:
        """Return minimal sets of changes after which the run `is_cured`, the simplest first."""
        return list(itertools.islice(self._search(is_cured), _MOST_REMEDIES))

    def _search(self, is_cured: Callable[[Estimate], bool]) -> Iterator[tuple[Change, Estimate]]:
        options = list(self._options())
        found: list[set[int]] = []
        for size in (1, 2, 3):
            for indices in itertools.combinations(range(len(options)), size):
                if any(smaller <= set(indices) for smaller in found):
                    continue
                if remedy := self._mildest([options[index] for index in indices], is_cured):
                    found.append(set(indices))
                    yield remedy

    def _mildest(
        self, options: list[list[Change]], is_cured: Callable[[Estimate], bool]
    ) -> tuple[Change, Estimate] | None:
        """Return the first values of these options that cure the run. Any that also feed vLLM's cache come first."""
        starving = None
        for parts in itertools.product(*options):
            change = {key: value for part in parts for key, value in part.items()}
            try:
                estimate = self.estimate(change)
            except UserError:  # these values do not go together, as when the GPUs cannot be divided so
                continue
            if is_cured(estimate) and not estimate.cache_starves:
                return change, estimate
            if is_cured(estimate) and starving is None:
                starving = change, estimate
        return starving

    def _options(self) -> Iterator[list[Change]]:
        """Yield each setting that could be changed, cheapest first, as a list of its values from the mildest on."""
        config = self.config
        rollout = self.config.rollout
        estimate = self.estimate({})
        keys = [*_AUTOMATIC_KEYS, *(["rollout.gpu_memory"] if self.engine == "vllm" else [])]
        if not self.is_gpu:  # where `auto` does not look at memory
            yield [{"train.token_budget": budget} for budget in (2048, 1024, 512)]
            yield [{"train.activation_checkpointing": True}]
        elif pinned := {key: "auto" for key in keys if _value(config, key) not in ("auto", None)}:
            yield [*({key: "auto"} for key in pinned), pinned]
        if self.is_gpu and self.engine == "vllm":
            yield self._larger_engines(estimate.shape)
        yield [{"rollout.max_active": count} for count in (64, 32, 16, 8) if count < rollout.max_active]
        if self.is_gpu:
            sizes = range(estimate.machine.shards + 1, self.ranks + 1)
            yield [{"parallel.shard_size": size} for size in sizes if self.ranks % size == 0]
        if self.is_gpu and self.engine == "native" and rollout.engine == "auto":  # it holds a whole copy on each GPU
            to_vllm = {"rollout.engine": "vllm"} | ({"rollout.drafts": "auto"} if rollout.demands_drafts else {})
            yield [to_vllm | change for change in self._larger_engines(estimate.shape)]
        if self.is_gpu:
            yield list(self._more_gpus())
        if config.lora.rank is None and find_spec("peft") is not None:
            yield [{"lora.rank": 32}]
        if self.is_gpu and not config.parallel.cpu_offload:
            yield [{"parallel.cpu_offload": True}]
        longest = rollout.max_context or estimate.episode_tokens
        least = estimate.prompt_tokens + OBSERVATION_TOKENS + rollout.max_tokens  # for a first turn
        yield [{"rollout.max_context": tokens} for tokens in (32768, 16384, 8192, 4096) if least <= tokens < longest]

    def _larger_engines(self, shape: Shape) -> list[Change]:
        """Spread each vLLM engine over more GPUs of its node."""
        sizes = (size for size in (2, 4, _GPUS_IN_A_NODE) if size > self.config.rollout.tensor_parallel)
        return [{"rollout.tensor_parallel": size} for size in sizes if shape.splits_among(size)]

    def _more_gpus(self) -> Iterator[Change]:
        """Double the GPUs again and again, and shard over them all."""
        ranks = 2 * self.ranks
        while ranks <= _MOST_GPUS:
            is_by_default = ranks <= _GPUS_IN_A_NODE and self.config.parallel.shard_size is None
            yield {_GPUS: ranks} if is_by_default else {_GPUS: ranks, "parallel.shard_size": ranks}
            ranks *= 2


def _changed(config: Config, change: Change) -> Config:
    values = config.model_dump()
    for key in change.keys() - {_GPUS}:
        section, name = key.split(".")
        values[section][name] = change[key]
    return Config.model_validate(values)


def _value(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)
