"""The `fastragen` command: parse its arguments, run one command, and turn errors into messages."""

import argparse
import atexit
import errno
import json
import logging
import multiprocessing
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from fastragen import __version__
from fastragen.cli.diagnose import options as diagnose_options
from fastragen.cli.show import OUTCOMES, show
from fastragen.config.loading import dump_config, parse_override, preset_names, preset_text, read_values
from fastragen.config.purposes import for_evaluation, for_reinforcement, for_warm_start
from fastragen.config.schema import ALGORITHMS, Config
from fastragen.distributed.launch import follow_launcher, launch
from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.registry import find_task
from fastragen.errors import Interrupted, RunError, UserError, blame_old_transformers, first_line
from fastragen.redaction import redacted_command, without_secrets
from fastragen.run.folder import RunFolder
from fastragen.startup.settings import configure
from fastragen.terminal import one_line, outliving_the_terminal, printable

_PATIENCE = 3.0  # seconds that they have to finish


def run_program() -> None:
    """Run the command as the whole program, which then exits, whatever a task has left running."""
    logging.getLogger("fastragen").propagate = False  # importing verl adds a handler that would repeat each note
    sys.excepthook = _print_traceback
    status = 1
    try:
        with outliving_the_terminal():
            status = main()
    except Exception as error:
        blame_old_transformers(error)
        _print_traceback(type(error), error, None)
    finally:
        exit_despite_leftovers(status)
    sys.exit(status)


def _print_traceback(_: type[BaseException], error: BaseException, __: object) -> None:
    print(printable(without_secrets("".join(traceback.format_exception(error)))), end="", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse stops collecting overrides at the first flag.
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(
            f"unrecognized arguments: {redacted_command(' '.join(rest))} (a setting is written key.path=value)"
        )
    logger = logging.getLogger("fastragen")
    notices = _Notices()
    logger.addHandler(notices)
    arguments.notes = notices.said
    try:
        if rest:
            arguments.overrides = [*arguments.overrides, *rest]
        return arguments.run(arguments) or 0
    except Interrupted as interruption:
        return 128 + interruption.signal
    except KeyboardInterrupt:
        return _fail("Interrupted, without saving.", 130)
    except (UserError, RunError) as error:
        return _fail(str(error), 2 if isinstance(error, UserError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        return _fail(f"Could not write the run's files: {error}. Make room, then add --resume.", 1)
    except RuntimeError as error:
        if not re.search("Connection (closed|reset) by peer|Timed out waiting|Broken pipe", str(error)):
            raise
        return _fail(f"Another rank has died, or has not answered within parallel.timeout.\n{first_line(error)}", 1)
    finally:
        logger.removeHandler(notices)


def _fail(message: str, status: int) -> int:
    rank = f" on rank {os.environ['RANK']}" if os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ else ""
    indented = printable(message).replace("\n", "\n  ")  # so that no quoted line can pass for a note
    print(f"error{rank}: {indented}\n", end="", file=sys.stderr)
    return status


def _config(arguments: argparse.Namespace) -> Config:
    return configure(read_values(arguments.config), [parse_override(override) for override in arguments.overrides])


def _init(arguments: argparse.Namespace) -> None:
    print(preset_text(arguments.preset), end="")


def _play(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    if arguments.seed < 0:
        raise UserError(f"--seed must be 0 or more, not {arguments.seed}.")

    from fastragen.cli.play import play

    play(config, arguments.seed, arguments.split, arguments.task)


def _train(arguments: argparse.Namespace) -> int:
    follow_launcher()
    overrides = arguments.overrides
    config = (for_warm_start if arguments.command == "sft" else for_reinforcement)(_config(arguments))
    Mixture(config.env).each(find_task)
    if arguments.resume and not any(override.startswith("output_dir=") for override in overrides):
        RunFolder(config).check_holds(Path(arguments.config).expanduser())
    if arguments.dry_run:
        print(dump_config(config), end="")
        return 0
    if not _under_torchrun(arguments.nproc):
        RunFolder(config).check(arguments.resume)  # before the slow imports
    if arguments.nproc > 1:
        flags = ["--resume"] if arguments.resume else []
        return _launch(config, arguments.nproc, [arguments.command, arguments.config, *overrides, *flags])

    from fastragen.trainer import run_to_the_end

    with _quietly():
        run_to_the_end(config, arguments.resume)
    return 0


def _eval(arguments: argparse.Namespace) -> int:
    follow_launcher()
    config = _config(arguments)
    Mixture(config.env).each(find_task)
    _under_torchrun(arguments.nproc)

    from fastragen.evaluation import check_samples, describe, evaluate

    check_samples(config, arguments.samples)
    if arguments.nproc > 1:
        command = ["eval", arguments.config, *arguments.overrides, f"--samples={arguments.samples}"]
        if arguments.json:
            command.append("--json")
        return _launch(for_evaluation(config), arguments.nproc, command)
    with _quietly():
        summary = evaluate(config, arguments.samples)
    if _is_main_rank():
        print(json.dumps(summary) if arguments.json else describe(summary))
    return 0


def _export(arguments: argparse.Namespace) -> None:
    from fastragen.cli.export import export

    source, folder = Path(arguments.source).expanduser(), Path(arguments.folder).expanduser()
    with _quietly():
        print(one_line(export(source, folder, arguments.dtype, arguments.form)))


def _show(arguments: argparse.Namespace) -> None:
    if arguments.limit < 0:
        raise UserError(f"--limit must be 0, for all episodes, or more, not {arguments.limit}.")
    choice = arguments.step, arguments.split, arguments.group, arguments.outcome, arguments.limit
    print(show(Path(arguments.source).expanduser(), *choice))


def _plan(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    if arguments.gpus is not None and arguments.gpus < 1:
        raise UserError(f"--gpus must be 1 or more, not {arguments.gpus}. For a CPU, add model.device=cpu instead.")
    if arguments.gpu_memory is not None and not 1 <= arguments.gpu_memory <= 1024:
        raise UserError(f"--gpu-memory is one GPU's memory in GB, from 1 to 1024, not {arguments.gpu_memory:g}.")

    from fastragen.cli.plan import plan

    values, text = plan(config, arguments.gpus, arguments.gpu_memory)
    print(json.dumps(values) if arguments.json else printable(text))


def _diagnose(arguments: argparse.Namespace) -> None:
    options = diagnose_options.from_arguments(arguments)

    from fastragen.cli.diagnose.command import diagnose
    from fastragen.cli.diagnose.summary import describe

    with nullcontext() if options.model is None else _quietly():
        result = diagnose(options)
    print(json.dumps(result | {"notes": arguments.notes}) if arguments.json else describe(result))


def _report(arguments: argparse.Namespace) -> None:
    from fastragen.cli.report.page import write_report

    folders = [Path(folder).expanduser() for folder in arguments.runs]
    output = Path(arguments.output or (folders[0] if len(folders) == 1 else Path()) / "report.html").expanduser()
    write_report(folders, output)
    print(one_line(f"The report is in {output}"))


def _doctor(_: argparse.Namespace) -> int:
    from fastragen.cli.doctor import doctor

    return doctor()


def _launch(config: Config, ranks: int, command: list[str]) -> int:
    from fastragen.distributed.world import World
    from fastragen.startup.length import with_steps
    from fastragen.startup.preflight import preflight
    from fastragen.steps.choice import step_for

    plan = preflight(config, World(size=ranks, local_size=ranks))  # here, so that a mistake is reported only once
    with_steps(config, step_for(config, plan).pace)
    return launch(ranks, command)


def _is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _under_torchrun(nproc: int) -> bool:
    under_torchrun = "LOCAL_WORLD_SIZE" in os.environ
    if nproc < 1 or (nproc > 1 and under_torchrun):
        raise UserError("--nproc takes a number of ranks, 1 or more, and is not for use under torchrun.")
    return under_torchrun


def _quietly() -> AbstractContextManager[None]:
    from fastragen.startup.process import without_transformers_bars

    return without_transformers_bars()


def _parser() -> argparse.ArgumentParser:
    presets = ", ".join(name for name in preset_names() if name.partition("-")[2] not in ALGORITHMS)
    presets += ", or a task with an algorithm, such as sokoban-ppo"
    parser = argparse.ArgumentParser(prog="fastragen", description="A fast trainer for multi-turn LLM agents.")
    parser.add_argument("--version", action="version", version=f"fastragen {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, run: Callable[..., int | None], purpose: str, config: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.set_defaults(run=run)
        if config:
            command.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a preset: {presets}")
            command.add_argument("overrides", nargs="*", default=[], metavar="key.path=value", help="such as seed=1")
        return command

    train = add("train", _train, "train a model by RL", config=True)
    sft = add("sft", _train, "warm-start a model on sft.data, or on the task's expert", config=True)
    for command in (train, sft):
        command.add_argument("--resume", action="store_true", help="continue from the newest checkpoint in output_dir")
        command.add_argument("--dry-run", action="store_true", help="print the resolved config and stop")

    evaluation = add("eval", _eval, "evaluate model.name: a model, an adapter or a checkpoint", config=True)
    evaluation.add_argument("--samples", type=int, default=1, metavar="K", help="episodes of each task, for pass@k")
    evaluation.add_argument("--json", action="store_true", help="print one JSON object")
    for command in (train, sft, evaluation):
        command.add_argument("--nproc", type=int, default=1, metavar="N", help="run N ranks, one for each GPU")

    plan = add("plan", _plan, "estimate a run's memory, and say what to change if it will not fit", config=True)
    plan.add_argument("--gpus", type=int, metavar="N", help="plan for N GPUs; with neither flag, for this machine")
    plan.add_argument("--gpu-memory", type=float, metavar="GB", help="of each; by default this machine's GPU's, or 80")
    plan.add_argument("--json", action="store_true", help="print one JSON object")

    diagnose_options.add_arguments(add("diagnose", _diagnose, "look for collapse in any trainer's logged rollouts"))

    report = add("report", _report, "write an HTML report on runs, finished or not")
    report.add_argument("runs", nargs="+", metavar="RUN_DIR")
    report.add_argument(
        "-o", "--output", metavar="FILE", help="by default report.html, in the run's folder if it is one"
    )

    export = add("export", _export, "write a checkpoint, or a run's best, as a Hugging Face folder")
    export.add_argument("source", metavar="CHECKPOINT_OR_RUN")
    export.add_argument("folder", metavar="FOLDER")
    export.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    forms = export.add_mutually_exclusive_group()
    for form, purpose in (("adapter", "keep LoRA's adapters apart"), ("merged", "add them into the weights")):
        forms.add_argument(f"--{form}", dest="form", action="store_const", const=form, help=purpose)

    episodes = add("show", _show, "print saved episodes")
    episodes.add_argument("source", metavar="RUN_DIR", help="or an evaluation's folder, or a file of episodes")
    episodes.add_argument("--step", type=int, metavar="N", help="by default the latest")
    episodes.add_argument("--split", choices=("train", "val"), default="train")
    episodes.add_argument("--group", type=int, metavar="G", help="only the episodes of this prompt")
    episodes.add_argument("--outcome", choices=OUTCOMES, help="kept and dropped are by the filter")
    episodes.add_argument("--limit", type=int, default=0, metavar="N", help="at most N episodes; by default all")

    add("doctor", _doctor, "show what is installed and would be used, and check the kernels")

    play = add("play", _play, "play a task yourself, and see the model's prompts and rewards", config=True)
    play.add_argument("--seed", type=int, default=0, help="the task's seed, as saved with each rollout")
    play.add_argument("--split", choices=("train", "val"), default="train")
    play.add_argument("--task", metavar="LABEL", help="which task of a mixture")

    init = add("init", _init, "print a commented config")
    init.add_argument("preset", metavar="PRESET", help=presets)
    return parser


class _Notices(logging.Handler):
    """Prints log records as notes.

    Looks up stderr for each record, because the live bar swaps it in order to print above itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self.said: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.said.append(record.getMessage())
        if _is_main_rank():  # every rank has the same to say
            print(f"note: {self.said[-1]}", file=sys.stderr, flush=True)


def exit_despite_leftovers(status: int) -> None:
    """Return at once. If the program is still waiting for them a little later, end it with `status`."""
    timer = threading.Timer(_PATIENCE, _stop_waiting, [status])
    timer.daemon = True
    timer.start()


@outliving_the_terminal()
def _stop_waiting(status: int) -> None:
    processes = [child for child in multiprocessing.active_children() if not child.daemon]
    threads = [thread for thread in threading.enumerate() if not thread.daemon and thread != threading.main_thread()]
    if not processes and not threads:
        return
    names = [leftover.name for leftover in processes] + [leftover.name for leftover in threads]
    print(f"note: Exiting without waiting for what is still running: {one_line(', '.join(names))}.", file=sys.stderr)
    for process in processes:
        process.kill()
    if threads:
        atexit._run_exitfuncs()  # a task may clean up in these, and os._exit skips them
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
