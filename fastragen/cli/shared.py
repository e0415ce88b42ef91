"""What several commands have in common: the config and its overrides, and `--nproc`."""

import argparse
import os

from fastragen.config.algorithms import ALGORITHMS
from fastragen.config.loading import parse_override, preset_names, read_values
from fastragen.config.schema import Config
from fastragen.distributed.launch import launch
from fastragen.envs.task.tool_servers import stopping_servers
from fastragen.errors import UserError
from fastragen.startup.entry import configure


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a preset: {describe_presets()}")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key.path=value", help="such as seed=1")


def read_config(arguments: argparse.Namespace) -> Config:
    return configure(read_values(arguments.config), [parse_override(override) for override in arguments.overrides])


def describe_presets() -> str:
    names = ", ".join(name for name in preset_names() if name.partition("-")[2] not in ALGORITHMS)
    return f"{names}, or a task with an algorithm, such as sokoban-ppo"


def add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="run N ranks, one for each GPU")


def check_nproc(nproc: int) -> None:
    if nproc < 1 or (nproc > 1 and is_under_torchrun()):
        raise UserError("--nproc takes a number of ranks, 1 or more, and is not for use under torchrun.")


def launch_ranks(config: Config, ranks: int, command: list[str]) -> int:
    """Run the command on each rank. The config is checked here first, so that a mistake is reported only once."""
    from fastragen.distributed.world import World
    from fastragen.startup.length import with_steps
    from fastragen.startup.preflight import preflight
    from fastragen.steps.choice import step_for

    with stopping_servers():  # each rank starts its own
        plan = preflight(config, World(size=ranks, local_size=ranks))
        with_steps(config, step_for(config, plan).pace)
    return launch(ranks, command)


def is_under_torchrun() -> bool:
    return "LOCAL_WORLD_SIZE" in os.environ


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
