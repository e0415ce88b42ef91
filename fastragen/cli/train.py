"""`fastragen train` and `fastragen sft`: check the config and the run's folder, then start the trainer."""

import argparse
from functools import partial
from pathlib import Path

from fastragen.cli.shared import add_config, add_nproc, check_nproc, is_under_torchrun, launch_ranks, read_config
from fastragen.config.loading import dump_config
from fastragen.config.purposes import for_reinforcement, for_warm_start
from fastragen.distributed.launch import follow_launcher
from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.registry import find_task
from fastragen.errors import UserError
from fastragen.run.folder import RunFolder
from fastragen.startup.entry import without_transformers_bars


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--resume", action="store_true", help="continue from the newest checkpoint in output_dir")
    parser.add_argument("--from-step", type=int, metavar="N", help="with --resume: go back to this step's checkpoint")
    parser.add_argument("--dry-run", action="store_true", help="print the resolved config and stop")
    add_nproc(parser)


def run(arguments: argparse.Namespace) -> int:
    follow_launcher()
    overrides, step = arguments.overrides, arguments.from_step
    if step is not None and (step < 0 or not arguments.resume):
        raise UserError("--from-step takes a step from 0 up, and goes with --resume.")
    config = (for_warm_start if arguments.command == "sft" else for_reinforcement)(read_config(arguments))
    Mixture(config.env).each(partial(find_task, needs_a_reward=config.needs_a_reward))  # refuses an unknown option
    if arguments.resume and not any(override.startswith("output_dir=") for override in overrides):
        RunFolder(config).check_holds(Path(arguments.config).expanduser())
    if arguments.dry_run:
        print(dump_config(config), end="")
        return 0
    check_nproc(arguments.nproc)
    if not is_under_torchrun():
        RunFolder(config).check(arguments.resume)  # before the slow imports
    if arguments.nproc > 1:
        flags = ["--resume"] if arguments.resume else []
        flags += [] if step is None else [f"--from-step={step}"]
        return launch_ranks(config, arguments.nproc, [arguments.command, arguments.config, *overrides, *flags])

    from fastragen.trainer import run_to_the_end

    with without_transformers_bars():
        run_to_the_end(config, arguments.resume, from_step=step)
    return 0
