"""`--nproc`: run the same command under torchrun, on this node."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastragen.distributed.signals import ending_signals
from fastragen.errors import Interrupted, RunError

# A folder, named for the launcher's process id, in which each rank leaves its own.
_PID_FOLDER = "FASTRAGEN_LAUNCHER_PIDS"


def cores_for_each(ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks)


def launch(ranks: int, command: Sequence[str]) -> int:
    """Run `fastragen COMMAND` on each rank, and return the exit status.

    Signals are sent straight to the ranks, as torchrun would kill them 30 seconds after one, saved or not.
    """
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(cores_for_each(ranks)))
    received = []

    def forward(number: int, _: Any) -> None:
        received.append(number)
        started = list(Path(os.environ[_PID_FOLDER]).iterdir())
        if len(started) < ranks:
            raise SignalException("stopped while starting", signal.Signals(number))
        for path in started:
            with suppress(ProcessLookupError):
                os.kill(int(path.name), number)

    # torchrun takes over the signals that it is given, and needs at least one.
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--signals-to-handle=SIGQUIT"]
    with tempfile.TemporaryDirectory(prefix="fastragen-", suffix=f".{os.getpid()}") as folder:
        os.environ[_PID_FOLDER] = folder
        for number in (*ending_signals(), signal.SIGINT):
            signal.signal(number, forward)
        try:
            # torchrun reads each word as a template, in which $$ stands for $.
            torchrun.main([*options, "-m", "fastragen", *(word.replace("$", "$$") for word in command)])
        except SignalException as error:
            raise Interrupted(error.sigval) from None
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode >= 0:
                return failure.exitcode  # the rank has said why
            if received:
                raise Interrupted(received[0]) from None
            raise RunError(f"Rank {rank} was ended by {failure.signal_name()}. Add --resume to continue.") from None
    return 0


def follow_launcher() -> None:
    """In a rank that `launch` started: ask for its signals, and die if it is killed."""
    if _PID_FOLDER not in os.environ:
        return
    folder = Path(os.environ.pop(_PID_FOLDER))
    (folder / str(os.getpid())).touch()

    def watch() -> None:
        while os.getppid() == int(folder.suffix[1:]):
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
