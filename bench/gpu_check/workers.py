"""Run each check in a process of its own, so that a CUDA fault or a hang ends only that check.

Most of a check's time goes on importing and compiling, which leaves the GPU idle, so several run at once.
"""

import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import wait

import torch

CHECK_SECONDS = 440
_GIB_FOR_A_JOB = 6


def default_jobs(rig):
    cores = len(os.sched_getaffinity(0))
    return cores if rig.rehearse else max(1, min(cores, (torch.cuda.mem_get_info()[0] >> 30) // _GIB_FOR_A_JOB))


def results_of(rig, checks, jobs):
    """Yield each check with its result, as they end. Those that are timed run last, and alone."""
    crowded = []
    for check, result in _at_most(jobs, rig, [check for check in checks if not check.is_timed]):
        if jobs > 1 and "out of memory" in result.get("error", "").lower():
            crowded.append(check)
        else:
            yield check, result
    yield from _at_most(1, rig, crowded + [check for check in checks if check.is_timed])


def _at_most(jobs, rig, checks):
    waiting, running = deque(checks), []
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(_Worker(rig, waiting.popleft()))
            ready = wait([worker.pipe for worker in running], max(0, CHECK_SECONDS - running[0].seconds))
            for worker in [w for w in running if w.pipe in ready or w.seconds >= CHECK_SECONDS]:
                running.remove(worker)
                yield worker.check, worker.result()
    finally:
        for worker in running:
            worker.end()


class _Worker:
    def __init__(self, rig, check):
        self.check = check
        context = multiprocessing.get_context("forkserver")  # whose server imports once, and never touches the GPU
        context.set_forkserver_preload(["bench.gpu_check.parts", "transformers.modeling_utils"])
        self.pipe, own_end = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(rig, check, own_end))
        self._process.start()
        own_end.close()
        self._started = time.monotonic()

    @property
    def seconds(self):
        return time.monotonic() - self._started

    def result(self):
        try:
            if not self.pipe.poll():
                return {"status": "failed", "error": f"It was stopped after {CHECK_SECONDS} s."}
            return self.pipe.recv()
        except EOFError:
            self._process.join()
            return {"status": "failed", "error": f"Its process ended with status {self._process.exitcode}."}
        finally:
            self.end()

    def end(self):
        with suppress(ProcessLookupError):  # any training run that it started
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


def _work(rig, check, pipe):
    os.setsid()
    faulthandler.dump_traceback_later(CHECK_SECONDS - 20)  # to show where it hangs
    torch.set_float32_matmul_precision("highest")
    if rig.rehearse:
        from tests.support.interpreter import mend

        mend()
    pipe.send(_run(rig, check))


def _run(rig, check):
    if missing := [name for name in check.needs if find_spec(name) is None]:
        # An extra is the machine's choice. Without pydantic, nothing can be trained.
        return {"status": "not run" if "pydantic" in missing else "skipped", "reason": f"{missing[0]} is not installed"}
    try:
        return {"status": "passed", **check.run(rig)}
    except Exception:
        return {"status": "failed", "error": traceback.format_exc()}
