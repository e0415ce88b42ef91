"""`fastragen plan`: whether a run fits in memory, from the model's config alone, and what to change if not."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fastragen.cli.shared import add_config, read_config
from fastragen.config.schema import Config
from fastragen.errors import UserError
from fastragen.startup.machine import GIB
from fastragen.terminal import printable

if TYPE_CHECKING:
    from fastragen.startup.estimate import Estimate
    from fastragen.startup.planner import Change, Remedies

PLAN_VERSION = 1
_NO_CURE = "No small change would do."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add = parser.add_argument
    add("--gpus", type=int, metavar="N", help="plan for N GPUs; with neither flag, for this machine")
    add("--gpu-memory", type=float, metavar="GB", help="of each; by default this machine's GPU's, or 80")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    config = read_config(arguments)
    if arguments.gpus is not None and arguments.gpus < 1:
        raise UserError(f"--gpus must be 1 or more, not {arguments.gpus}. For a CPU, add model.device=cpu instead.")
    if arguments.gpu_memory is not None and not 1 <= arguments.gpu_memory <= 1024:
        raise UserError(f"--gpu-memory is one GPU's memory in GB, from 1 to 1024, not {arguments.gpu_memory:g}.")
    values, text = plan(config, arguments.gpus, arguments.gpu_memory)
    print(json.dumps(values) if arguments.json else printable(text))


def plan(config: Config, gpus: int | None, gpu_gib: float | None) -> tuple[dict[str, Any], str]:
    """Return the plan twice: as values for JSON, and as text."""
    from fastragen.startup.planner import Planner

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


def _as_values(remedies: "Remedies") -> list[dict[str, Any]]:
    return [
        {"change": _words(change), "peak_gib": _gib(found.peak), "cache_starves": found.cache_starves}
        for change, found in remedies
    ]


def _figures(estimate: "Estimate") -> Iterator[str]:
    from fastragen.startup.choices import describe_cache, describe_settings
    from fastragen.startup.estimate import OBSERVATION_TOKENS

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
    yield f"{config.method}{lora}, {str(machine.dtype).removeprefix('torch.')}, engine {machine.engine}"
    if (teacher := estimate.shape.teacher) is not None:
        yield f"The teacher is {config.teacher.name}, {teacher.whole.total / 1e9:.3g}B parameters"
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


def _verdict(estimate: "Estimate", remedies: "Remedies") -> Iterator[str]:
    from fastragen.startup.estimate import USABLE_SHARE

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


def _listed(remedies: "Remedies") -> Iterator[str]:
    for change, found in remedies:
        notes = [f"{found.peak / GIB:.1f} GiB"]
        if "parallel.cpu_offload" in change:
            notes.append("offloading is several times slower")
        if found.cache_starves:
            notes.append("vLLM's cache would starve")
        yield f"  {' '.join(_words(change))}  ({'; '.join(notes)})"


def _words(change: "Change") -> list[str]:
    """Return a change as the arguments that would be added to the command."""
    return [f"{key}={str(value).lower()}" for key, value in change.items()]


def _gib(size: int) -> float:
    return round(size / GIB, 2)
