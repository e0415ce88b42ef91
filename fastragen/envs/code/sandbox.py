"""Run Python in a process that has limits and, under bubblewrap, sees nothing of the machine."""

import contextlib
import marshal
import os
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import IO, Any, Literal

from fastragen.errors import UserError

Kind = Literal["bubblewrap", "subprocess"]
LARGEST_OUTPUT = 2**24
TIMED_OUT = "time limit exceeded"

_PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
_GUEST = Path(__file__).with_name("guest")
_START = (_GUEST / "start.py").read_text(encoding="utf-8")
# For each role, the modules of guest/ that it needs, each after those that it imports.
_FOR_PAIRS = ("limits", "pairs")
_FOR_ASSERTIONS = (*_FOR_PAIRS, "values", "stand_ins", "wire", "requests", "link", "assertions")
_MODULES = {"program": _FOR_PAIRS, "call": _FOR_PAIRS, "serve": _FOR_ASSERTIONS, "check": _FOR_ASSERTIONS}
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1", "LC_ALL": "C.UTF-8"}
_STARTUP_SECONDS = 30


@dataclass(frozen=True)
class Sandbox:
    kind: Kind
    seconds: int  # of CPU time, which a busy machine does not use up
    memory_mb: int

    @contextlib.contextmanager
    def start(
        self,
        role: str,
        *arguments: Any,
        stdin: Any,
        stdout: Any,
        keep: tuple[int, ...] = (),
        mounts: Sequence[str] = (),
    ) -> Iterator["Guest"]:
        """Call a function of guest/, in a process that is killed when the block ends.

        The descriptors in `keep` stay open in it, and `mounts` are further arguments for bubblewrap.
        """
        limits = {
            "RLIMIT_CPU": self.seconds,
            "RLIMIT_AS": self.memory_mb << 20,
            "RLIMIT_FSIZE": LARGEST_OUTPUT,
            "RLIMIT_NOFILE": 64,
            "RLIMIT_CORE": 0,
        }
        with contextlib.ExitStack() as stack:
            job, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            walled = self.kind == "bubblewrap"
            parent = None if walled else os.getpid()  # bubblewrap dies with it anyway
            job.write(marshal.dumps(([_compiled(name) for name in _MODULES[role]], limits, parent, role, arguments)))
            job.seek(0)
            python = [str(_PYTHON), "-BPSs", "-Xutf8", "-Xint_max_str_digits=0", "-c", _START, str(job.fileno())]
            process = subprocess.Popen(
                [*_bubblewrap(), *mounts, "--remount-ro", "/", "--", *python] if walled else python,
                stdin=stdin,
                stdout=stdout,
                stderr=errors,
                pass_fds=(job.fileno(), *keep),
                env=_ENVIRONMENT,
                cwd="/" if walled else stack.enter_context(tempfile.TemporaryDirectory()),
                start_new_session=True,  # away from the terminal, and its Ctrl-C
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            yield Guest(process, job, errors, self.seconds)

    def run(self, role: str, *arguments: Any, stdin: str = "") -> tuple[str, str | None]:
        """Run a function of guest/ to its end. Return what it printed, and why it failed, if it did."""
        with tempfile.NamedTemporaryFile() as given, tempfile.NamedTemporaryFile("a+b") as printed:
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            mounts = _standard_streams(given.name, printed.name)
            with self.start(role, *arguments, stdin=given, stdout=printed, mounts=mounts) as guest:
                failure = guest.wait()
            return read_back(printed), failure

    def verify(self) -> None:
        """Raise an error that says what to install or set, unless code can run in this sandbox."""
        try:
            printed, failure = self.run("program", ["print(6 * 7)"])
        except (OSError, RuntimeError) as error:
            printed = ""
            failure = str(error)
        if printed == "42\n":
            return
        if self.kind == "subprocess":
            raise UserError(f"Python cannot run under the limits for model-written code: {failure}")
        raise UserError(
            f"Model-written code runs under bubblewrap, which does not work here: {failure}\n"
            "Install it (`apt install bubblewrap`), and allow user namespaces. Or set env.sandbox=subprocess, "
            "which lets the code read and change your files, and use the network."
        )


@dataclass(frozen=True)
class Guest:
    process: subprocess.Popen
    job: IO[bytes]
    errors: IO[bytes]
    seconds: int

    def wait(self) -> str | None:
        """Wait for the end, and return why the code failed, if it did. If the sandbox itself failed, raise."""
        deadline = time.monotonic() + _STARTUP_SECONDS
        while not self._started() and self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        if not self._started():
            raise RuntimeError(self._last_error() or "The sandbox did not start.")
        try:
            status = self.process.wait(3 * self.seconds)  # for code that sleeps
        except subprocess.TimeoutExpired:
            return TIMED_OUT
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):  # how the kernel enforces the limit on CPU time
            return TIMED_OUT
        return self._last_error() or f"exit status {status}" if status else None

    def _started(self) -> bool:
        return os.fstat(self.job.fileno()).st_size == 0

    def _last_error(self) -> str:
        return read_back(self.errors).strip().rpartition("\n")[2][:200]


def read_back(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(LARGEST_OUTPUT).decode(errors="replace")


@cache
def _compiled(name: str) -> tuple[str, CodeType]:
    """Return the full name and the code of a module of guest/. Compiling it here saves each sandbox the time."""
    source = (_GUEST / f"{name}.py").read_text(encoding="utf-8")
    return f"{__package__}.guest.{name}", compile(source, f"{name}.py", "exec", optimize=0)


def _standard_streams(given: str, printed: str) -> list[str]:
    """Give a program's streams the paths that they have on Linux, without mounting /proc, which would show more."""
    mounts = ["--ro-bind", given, "/dev/stdin", "--bind", printed, "/dev/stdout", "--symlink", "null", "/dev/stderr"]
    for number, stream in enumerate(("stdin", "stdout", "stderr")):
        mounts += ["--symlink", f"/dev/{stream}", f"/dev/fd/{number}"]
    return [*mounts, "--symlink", "/dev/fd", "/proc/self/fd"]


@cache
def _bubblewrap() -> list[str]:
    """Build the start of bubblewrap's command line.

    The only files are Python, its standard library and the shared libraries, and none can be written.
    """
    if (program := shutil.which("bwrap")) is None:
        raise FileNotFoundError("there is no bwrap on the PATH.")
    command = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--hostname", "sandbox"]
    libraries = [f"{root}/lib{width}" for root in ("", "/usr", sys.base_prefix) for width in ("", "64")]
    # Python looks beside its real path, which a link may have put outside the prefix.
    visible = [*libraries, str(_PYTHON.parent.parent / "lib"), sysconfig.get_path("stdlib"), "/etc/ld.so.cache"]
    for path in dict.fromkeys([*visible, str(_PYTHON)]):
        command += ["--ro-bind-try", path, path]
    for path in site.getsitepackages([sys.base_prefix]):  # a package may hold a benchmark's solutions
        if Path(path).is_dir():
            command += ["--tmpfs", path, "--remount-ro", path]
    for path in ("/dev/null", "/dev/urandom"):
        command += ["--dev-bind", path, path]
    return command
