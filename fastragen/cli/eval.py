"""`fastragen eval`: evaluate a model on the validation tasks, and print the summary."""

import argparse
import json

from fastragen.cli.shared import add_config, add_nproc, check_nproc, is_main_rank, launch_ranks, read_config
from fastragen.config.purposes import for_evaluation
from fastragen.distributed.launch import follow_launcher
from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.registry import find_task
from fastragen.errors import UserError
from fastragen.startup.entry import without_transformers_bars


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--samples", type=int, metavar="K", help="episodes of each task, for pass@k (eval.samples)")
    parser.add_argument(
        "--base-url", metavar="URL", help="ask this OpenAI-compatible API for model.name, with the key OPENAI_API_KEY"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_nproc(parser)


def run(arguments: argparse.Namespace) -> int:
    follow_launcher()
    config = read_config(arguments)
    Mixture(config.env).each(find_task)  # refuses an unknown task or option
    check_nproc(arguments.nproc)

    from fastragen.evaluation import ONE_PROCESS, describe, evaluate, with_samples

    config = with_samples(config, arguments.samples)
    if arguments.nproc > 1:
        if arguments.base_url is not None:
            raise UserError(ONE_PROCESS)
        command = ["eval", arguments.config, *arguments.overrides, f"--samples={config.eval.samples}"]
        if arguments.json:
            command.append("--json")
        return launch_ranks(for_evaluation(config), arguments.nproc, command)
    with without_transformers_bars():
        summary = evaluate(config, arguments.base_url)
    if is_main_rank():
        print(json.dumps(summary) if arguments.json else describe(summary))
    return 0
