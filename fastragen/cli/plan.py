"""`fastragen plan`: whether a run fits in memory, from the model's config alone, and what to change if not."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any

import torch

from fastragen.config.schema import Config
from fastragen.distributed.world import World
from fastragen.errors import UserError
from fastragen.model.hf.architecture import read_model_config
from fastragen.startup.choices import choose, describe_cache, describe_settings
from fastragen.startup.estimate import OBSERVATION_TOKENS, USABLE_SHARE, Estimate
from fastragen.startup.machine import GIB, Machine, device_memory
from fastragen.startup.preflight import check_ranks, choose_dtype, choose_engine, choose_kernels, context_length
from fastragen.startup.shape import Shape, model_shape
from fastragen.startup.trained import base_of, starting_model

PLAN_VERSION = 1
_USUAL_GPU_GIB = 80
_GPUS_IN_A_NODE = 8
_MOST_GPUS = 512
_MOST_REMEDIES = 5
_GPUS = "--gpus"
_NO_CURE = "No small change would do."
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
        if gpu_gib is None and has_gpu == self.is_gpu:
            memory, available = device_memory(device, World())
            dtype = choose_dtype(config.model.dtype, device)
            kernels = choose_kernels(config.train.kernels, device)
        else:  # a GPU that is not here, which is taken to be Ampere or later
            memory = available = int((gpu_gib or _USUAL_GPU_GIB) * GIB)
            dtype = torch.float32 if config.model.dtype == "float32" else torch.bfloat16
            kernels = "torch" if config.train.kernels == "torch" else "triton"
        self.engine = choose_engine("auto", device) if config.rollout.engine == "auto" else config.rollout.engine
        self._machine = Machine(self.is_gpu, 1, 1, memory, available, dtype, self.engine, kernels)
        self._model_config = read_model_config(base_of(starting_model(config)))
        context_length(config, self._model_config.get_text_config())  # refuses one that is too long
        self._shapes: dict[int | None, Shape] = {}

    def estimate(self, change: Change) -> Estimate:
        config = _changed(self.config, change)
        ranks = change.get(_GPUS, self.ranks)
        engine = change.get("rollout.engine", self.engine)
        check_ranks(config, World(size=ranks), engine)
        if config.lora.rank not in self._shapes:
            self._shapes[config.lora.rank] = model_shape(config, self._model_config)
        node = max(count for count in range(1, _GPUS_IN_A_NODE + 1) if ranks % count == 0)
        shards = config.parallel.shard_size or node
        machine = replace(self._machine, ranks=ranks, shards=shards, engine=engine)
        return choose(config, self._shapes[config.lora.rank], machine)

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
        """Each thing that could be changed, as its values from the mildest on. What costs least comes first."""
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
            yield [{"rollout.engine": "vllm"} | change for change in self._larger_engines(estimate.shape)]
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


def plan(config: Config, gpus: int | None, gpu_gib: float | None) -> tuple[dict[str, Any], str]:
    """Return the plan twice: as values for JSON, and as text."""
    planner = Planner(config, gpus, gpu_gib)
    estimate = planner.estimate({})
    remedies = [] if estimate.fits else planner.remedies(lambda found: found.fits)
    only_starves = estimate.fits and estimate.cache_starves
    for_cache = planner.remedies(lambda found: found.fits and not found.cache_starves) if only_starves else []
    machine = estimate.machine
    values = {
        "version": PLAN_VERSION,
        "fits": estimate.fits,
        "peak_gib": _gib(estimate.peak),
        "usable_gib": _gib(estimate.usable),
        "host_gib": _gib(estimate.host_memory if machine.is_gpu else estimate.peak),
        "gpus": machine.ranks if machine.is_gpu else 0,
        "engine": machine.engine,
        "episode_tokens": estimate.episode_tokens,
        "settings": asdict(estimate.settings),
        "phases": {name: {part: _gib(size) for part, size in parts.items()} for name, parts in estimate.phases.items()},
        "remedies": _as_values(remedies),
    }
    if estimate.vllm is not None:
        held, needed = estimate.cache_tokens
        cache = {"tokens": held, "needed_tokens": needed, "starves": estimate.cache_starves}
        values["vllm_cache"] = cache | {"remedies": _as_values(for_cache)}
    return values, "\n".join([*_figures(estimate), "", *_verdict(estimate, remedies or for_cache)])


def _as_values(remedies: Remedies) -> list[dict[str, Any]]:
    return [
        {"change": _words(change), "peak_gib": _gib(found.peak), "cache_starves": found.cache_starves}
        for change, found in remedies
    ]


def _figures(estimate: Estimate) -> Iterator[str]:
    config = estimate.config
    machine = estimate.machine
    phases = estimate.phases
    memory = f"{machine.memory / GIB:.3g} GiB"
    gpus = "1 GPU" if machine.ranks == 1 else f"{machine.ranks} GPUs"
    where = f"{gpus} of {memory}" if machine.is_gpu else f"this machine's CPU, with {memory}"
    if machine.shards < machine.ranks:
        where += f", sharded over each {machine.shards}"
    yield f"{config.model.name}, {estimate.shape.whole.total / 1e9:.3g}B parameters, on {where}"
    lora = "" if config.lora.rank is None else " with LoRA"
    yield f"{config.algorithm.name}{lora}, {str(machine.dtype).removeprefix('torch.')}, engine {machine.engine}"
    yield describe_settings(estimate)
    yield ""
    yield f"{'Estimated GiB':<24}" + "".join(f"{name:>9}" for name in phases)
    for part in dict.fromkeys(part for parts in phases.values() for part in parts):
        cells = (f"{parts[part] / GIB:9.1f}" if part in parts else " " * 9 for parts in phases.values())
        yield f"{part:<24}{''.join(cells)}".rstrip()
    yield f"{'total':<24}" + "".join(f"{sum(parts.values()) / GIB:9.1f}" for parts in phases.values())
    yield ""
    yield (
        f"This takes an episode to reach {estimate.episode_tokens:,} tokens, with {OBSERVATION_TOKENS} for each "
        "observation."
    )
    if estimate.vllm is not None and estimate.fits:
        yield describe_cache(estimate)
    if machine.is_gpu:
        yield f"The host needs about {estimate.host_memory / GIB:.0f} GiB besides."


def _verdict(estimate: Estimate, remedies: Remedies) -> Iterator[str]:
    room = f"{estimate.usable / GIB:.1f} GiB, which is {USABLE_SHARE:.0%} of what is available"
    if estimate.fits:
        yield f"It fits: the peak of {estimate.peak / GIB:.1f} GiB is within {room}."
        if estimate.cache_starves:
            yield "But vLLM's cache would starve. " + ("It would not with any one of these:" if remedies else _NO_CURE)
            yield from _listed(remedies)
        return
    if estimate.peak > estimate.usable:
        yield f"It does not fit: the peak of {estimate.peak / GIB:.1f} GiB is over {room}."
    else:
        yield f"It does not fit: vLLM's share is {estimate.vllm_shortfall / GIB:.1f} GiB too small for the model."
    yield "It would with any one of these:" if remedies else f"{_NO_CURE} Take a smaller model."
    yield from _listed(remedies)
    if estimate.config.lora.rank is None and find_spec("peft") is None:
        yield "LoRA saves most of the optimizer's memory. To plan for it, run `pip install peft`."


def _listed(remedies: Remedies) -> Iterator[str]:
    for change, found in remedies:
        notes = [f"{found.peak / GIB:.1f} GiB"]
        if "parallel.cpu_offload" in change:
            notes.append("offloading is several times slower")
        if found.cache_starves:
            notes.append("vLLM's cache would starve")
        yield f"  {' '.join(_words(change))}  ({'; '.join(notes)})"


def _changed(config: Config, change: Change) -> Config:
    values = config.model_dump()
    for key in change.keys() - {_GPUS}:
        section, name = key.split(".")
        values[section][name] = change[key]
    return Config.model_validate(values)


def _value(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def _words(change: Change) -> list[str]:
    """Return a change as the arguments that would be added to the command."""
    return [f"{key}={str(value).lower()}" for key, value in change.items()]


def _gib(size: int) -> float:
    return round(size / GIB, 2)
