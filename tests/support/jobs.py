"""Run `fastragen train` in other processes.

Importing torch and transformers takes far longer than a tiny run. So a job's ranks are forked from a process that has
done that once, unless the test is about how a program starts or exits, and gives a `launcher`.
"""

import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from fastragen.config.loading import dump_config
from tests.support.helpers import ROOT, read_lines

VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
PYTHON = ()  # the launcher that is just a new interpreter


def torchrun(ranks):
    return ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def nodes(count):
    """A torchrun command line for each node of a job on the loopback interface."""
    common = ["-m", "torch.distributed.run", f"--nnodes={count}", f"--master-port={_free_port()}"]
    return [[*common, f"--node-rank={node}", "--master-addr=127.0.0.1"] for node in range(count)]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Job:
    def __init__(self, config, arguments, module, command):
        folder = Path(config.output_dir)
        stem = folder.with_name(f"{folder.name}-{time.monotonic_ns()}")
        stem.with_suffix(".yaml").write_text(dump_config(config))
        self.log = stem.with_suffix(".log")
        self.log.touch()
        self.command = [*module, command, str(stem.with_suffix(".yaml")), *arguments]

    @property
    def output(self):
        return self.log.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 240
        while not condition():
            assert self.is_running() and time.monotonic() < deadline, self.output
            time.sleep(0.001)


class LaunchedJob(_Job):
    def __init__(self, config, *arguments, launcher, module=("fastragen",), command="train", environment=None):
        super().__init__(config, arguments, module, command)
        variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, *launcher, "-m", *self.command],
                cwd=ROOT,
                env=variables | VARIABLES | (environment or {}),
                stdout=log,
                stderr=log,
            )

    def is_running(self):
        return self.process.poll() is None

    def workers(self):
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for children in tasks for pid in children.read_text().split()]

    def expect(self, status=0, timeout=300):
        assert self.process.wait(timeout) == status, self.output
        return self.output

    def kill(self):
        if self.is_running():
            for pid in [*self.workers(), self.process.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.process.wait()


class ForkedJob(_Job):
    def __init__(
        self,
        config,
        *arguments,
        ranks=1,
        nodes=1,
        module=("fastragen",),
        command="train",
        environment=None,
        prepare=None,
    ):
        """Start the ranks with the variables that torchrun would give them. Each first calls `prepare`."""
        super().__init__(config, arguments, module, command)
        self.processes = []
        port = _free_port()
        for rank in range(ranks):
            place = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            place |= {"LOCAL_RANK": rank % (ranks // nodes), "LOCAL_WORLD_SIZE": ranks // nodes}
            variables = (place if ranks > 1 else {}) | (environment or {})
            process = _forking().Process(target=_be_a_rank, args=(self.command, variables, self.log, prepare))
            process.start()
            self.processes.append(process)

    def is_running(self):
        return all(process.is_alive() for process in self.processes)

    def workers(self):
        return [process.pid for process in self.processes]

    def expect(self, status=0, timeout=300, ranks=slice(None)):
        for process in self.processes[ranks]:
            process.join(timeout)
            assert process.exitcode == status, self.output
        return self.output

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


@cache
def _forking():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preload", __name__])
    with chdir(ROOT), patch.dict(os.environ, VARIABLES):
        forkserver.ensure_running()
    return context


def _be_a_rank(command, variables, log, prepare):
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    os.environ.update({name: str(value) for name, value in variables.items()})
    if prepare is not None:
        prepare()
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__")


@contextmanager
def running(*arguments, **options):
    job = (LaunchedJob if "launcher" in options else ForkedJob)(*arguments, **options)
    try:
        yield job
    finally:
        job.kill()


def run(*arguments, status=0, **options):
    with running(*arguments, **options) as job:
        return job.expect(status)


def results(config):
    """The metrics without their timings, and the final weights."""
    folder = Path(config.output_dir)
    rows = read_lines(folder / "metrics.jsonl")
    untimed = [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]
    return untimed, load_file(folder / "model/model.safetensors")


def assert_identical(first, second):
    (rows, weights), (other_rows, other_weights) = results(first), results(second)
    assert rows == other_rows
    assert sum(row.get("train/updates", 0) for row in rows) > 0
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
