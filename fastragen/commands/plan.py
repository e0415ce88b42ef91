"""`fastragen plan`: whether a run fits in memory, from the model's config alone, and what to change if not."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any

import torch

from fastragen.config import Config
from fastragen.distributed.world import World
from fastragen.errors import UserError
from fastragen.model.architecture import read_model_config
from fastragen.startup.choices import choose, describe_settings
from fastragen.startup.machine import GIB, Machine, device_memory
from fastragen.startup.memory import OBSERVATION_TOKENS, USABLE_SHARE, Estimate
from fastragen.startup.preflight import check_ranks, choose_dtype, choose_engine, choose_kernels, context_length
from fastragen.startup.shape import Shape, model_shape
from fastragen.startup.trained import base_of, starting_model

PLAN_VERSION = 1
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
        check_ranks(config, World(size=self.ranks), self.engine)
        self._machine = Machine(self.is_gpu, 1, 1, memory, available, dtype, self.engine, kernels)
        self._model_config = read_model_config(base_of(starting_model(config)))
        context_length(config, self._model_config.get_text_config())  # refuses one that is too long
        self._shapes: dict[int | None, Shape] = {}

    def estimate(self, change: Change) -> Estimate:
        config = _changed(self.config, change)
        ranks = change.get(_GPUS, self.ranks)
        if config.lora.rank not in self._shapes:
            self._shapes[config.lora.rank] = model_shape(config, self._model_config)
        node = max(count for count in range(1, _GPUS_IN_A_NODE + 1) if ranks % count == 0)
        shards = config.parallel.shard_size or node
        machine = replace(self._machine, ranks=ranks, shards=shards)
        return choose(config, self._shapes[config.lora.rank], machine)

    def remedies(self) -> Iterator[tuple[Change, Estimate]]:
        """Return minimal sets of changes that make the run fit, the simplest first."""
        options = list(self._options())
        found: list[set[int]] = []
        for size in (1, 2, 3):
            for indices in itertools.combinations(range(len(options)), size):
                if any(smaller <= set(indices) for smaller in found):
                    continue
                for parts in itertools.product(*(options[index] for index in indices)):
                    change = {key: value for part in parts for key, value in part.items()}
                    if (estimate := self.estimate(change)).fits:
                        found.append(set(indices))
                        yield change, estimate
                        break

    def _options(self) -> Iterator[list[Change]]:
        """Each thing that could be changed, as its values from the mildest on. What costs least comes first."""
        config = self.config
        rollout = self.config.rollout
        if not self.is_gpu:  # where `auto` does not look at memory
            yield [{"train.token_budget": budget} for budget in (2048, 1024, 512)]
            yield [{"train.activation_checkpointing": True}]
        elif pinned := {key: "auto" for key in _AUTOMATIC_KEYS if _value(config, key) not in ("auto", None)}:
            yield [*({key: "auto"} for key in pinned), pinned]
        if self.engine == "vllm" and self.is_gpu:
            shares = sorted((n / 20 for n in range(2, 19)), key=lambda share: abs(share - rollout.gpu_memory))
            yield [{"rollout.gpu_memory": share} for share in shares if share != rollout.gpu_memory]
        else:
            yield [{"rollout.max_active": count} for count in (64, 32, 16, 8) if count < rollout.max_active]
        if self.is_gpu:
            yield list(self._more_shards())
        if config.lora.rank is None and find_spec("peft") is not None:
            yield [{"lora.rank": 32}]
        if self.is_gpu and not config.parallel.cpu_offload:
            yield [{"parallel.cpu_offload": True}]
        longest = self.estimate({}).episode_tokens
        yield [{"rollout.max_context": tokens} for tokens in (32768, 16384, 8192, 4096) if tokens < longest]

    def _more_shards(self) -> Iterator[Change]:
        """Shard over all the GPUs that there are, and then over twice as many."""
        ranks = self.ranks
        while ranks <= _MOST_GPUS:
            change: Change = {_GPUS: ranks} if ranks > self.ranks else {}
            if ranks > _GPUS_IN_A_NODE or self.config.parallel.shard_size is not None:
                change["parallel.shard_size"] = ranks
            if change:
                yield change
            ranks *= 2


def plan(config: Config, gpus: int | None, gpu_gib: float | None) -> tuple[dict[str, Any], str]:
    """Return the plan twice: as values for JSON, and as text."""
    planner = Planner(config, gpus, gpu_gib)
    estimate = planner.estimate({})
    remedies = [] if estimate.fits else list(itertools.islice(planner.remedies(), _MOST_REMEDIES))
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
        "remedies": [{"change": _words(change), "peak_gib": _gib(found.peak)} for change, found in remedies],
    }
    return values, "\n".join([*_figures(estimate), "", *_verdict(estimate, remedies)])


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
    if machine.is_gpu:
        yield f"The host needs about {estimate.host_memory / GIB:.0f} GiB besides."


def _verdict(estimate: Estimate, remedies: list[tuple[Change, Estimate]]) -> Iterator[str]:
    room = f"{estimate.usable / GIB:.1f} GiB, which is {USABLE_SHARE:.0%} of what is available"
    if estimate.fits:
        yield f"It fits: the peak of {estimate.peak / GIB:.1f} GiB is within {room}."
        return
    if estimate.peak > estimate.usable:
        yield f"It does not fit: the peak of {estimate.peak / GIB:.1f} GiB is over {room}."
    else:
        yield f"It does not fit: vLLM's share is {estimate.vllm_shortfall / GIB:.1f} GiB too small for the model."
    yield "It would with any one of these:" if remedies else "No small change would do. Take a smaller model."
    for change, found in remedies:
        warning = "; offloading is several times slower" if "parallel.cpu_offload" in change else ""
        yield f"  {' '.join(_words(change))}  ({found.peak / GIB:.1f} GiB{warning})"
    if estimate.config.lora.rank is None and find_spec("peft") is None:
        yield "LoRA saves most of the optimizer's memory. To plan for it, run `pip install peft`."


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
