"""`--nproc`: run the same command under torchrun, on this node."""

import os
from collections.abc import Sequence

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from fastragen.config import Config
from fastragen.errors import Interrupted, RunError
from fastragen.preflight import preflight
from fastragen.world import World

_SECONDS_TO_SAVE = 600


def launch(config: Config, ranks: int, command: Sequence[str]) -> int:
    preflight(config, World(size=ranks, local_size=ranks))  # so that a mistake is reported once
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    try:
        torchrun.main(
            ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "-m", "fastragen", *command]
        )
    except SignalException as error:
        raise Interrupted(error.sigval) from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise RunError(f"Rank {rank} was ended by {failure.signal_name()}. Add --resume to continue.") from None
        return failure.exitcode  # the rank has said why
    return 0
