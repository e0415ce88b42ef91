"""The `fastragen` program: parse the arguments, run one command, and turn errors and notices into messages.

Every command's file is imported in order to build the parser. So each imports torch and other slow libraries only
inside its functions, which keeps `--help`, `init`, `--dry-run` and a mistake in the config quick.
"""

import argparse
import atexit
import errno
import logging
import multiprocessing
import os
import re
import sys
import threading
import traceback
from collections.abc import Sequence

from fastragen import __version__
from fastragen.cli import doctor, eval, export, init, plan, play, show, train
from fastragen.cli.diagnose import command as diagnose
from fastragen.cli.report import command as report
from fastragen.cli.shared import is_main_rank
from fastragen.envs.task.tool_servers import stopping_servers
from fastragen.errors import Interrupted, RunError, UserError, blame_old_transformers, first_line
from fastragen.redaction import redacted_command, without_secrets
from fastragen.terminal import one_line, outliving_the_terminal, printable

# Each of these modules has `add_arguments(parser)`, and `run(arguments)`, which may return an exit status.
_COMMANDS = {
    "train": (train, "train a model by RL"),
    "sft": (train, "warm-start a model on sft.data, or on the task's expert"),
    "eval": (eval, "evaluate model.name: a model, an adapter or a checkpoint"),
    "plan": (plan, "estimate a run's memory, and say what to change if it will not fit"),
    "diagnose": (diagnose, "look for collapse in any trainer's logged rollouts"),
    "report": (report, "write an HTML report on runs, finished or not"),
    "export": (export, "write a checkpoint, or a run's best, as a Hugging Face folder"),
    "show": (show, "print saved episodes"),
    "doctor": (doctor, "show what is installed and would be used, and check the kernels"),
    "play": (play, "play a task yourself, and see the model's prompts and rewards"),
    "init": (init, "print a commented config"),
}
_PATIENCE = 3.0  # seconds that a task's leftover threads and processes have to finish, after the command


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
        _exit_despite_leftovers(status)
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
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
        with stopping_servers():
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastragen", description="A fast trainer for multi-turn LLM agents.")
    parser.add_argument("--version", action="version", version=f"fastragen {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, purpose) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def _fail(message: str, status: int) -> int:
    rank = f" on rank {os.environ['RANK']}" if os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ else ""
    indented = printable(message).replace("\n", "\n  ")  # so that no quoted line can pass for a note
    print(f"error{rank}: {indented}\n", end="", file=sys.stderr)
    return status


def _print_traceback(_: type[BaseException], error: BaseException, __: object) -> None:
    print(printable(without_secrets("".join(traceback.format_exception(error)))), end="", file=sys.stderr)


class _Notices(logging.Handler):
    """Prints log records as notes.

    Looks up stderr for each record, because the live bar swaps it in order to print above itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self.said: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.said.append(record.getMessage())
        if is_main_rank():  # every rank has the same to say
            print(f"note: {self.said[-1]}", file=sys.stderr, flush=True)


def _exit_despite_leftovers(status: int) -> None:
    """Start a timer that ends the program with `status`, if threads or processes are still keeping it alive."""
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
