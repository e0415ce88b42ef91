"""Check and time everything that only a GPU can run, with the most valuable results first.

Each part runs in a process of its own, so that a CUDA fault or a hang ends only that part, and is stopped before 8
minutes. A check that fails is recorded and the rest still run. The results file is rewritten after each check, and
keeps what earlier calls found on the same device and packages.
"""

import argparse
import faulthandler
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import torch

from bench.gpu_check import packages
from bench.gpu_check.parts import PARTS
from bench.gpu_check.rig import Rig
from bench.gpu_check.table import table

PART_SECONDS = 440  # which leaves time to start and to install
_PACKAGES = "torch", "triton", "transformers", "vllm", "peft", "trl", "verl", "liger-kernel", "fla-core"


def main():
    parser, arguments = _parse()
    rig = Rig(arguments.rehearse)
    if arguments.worker:
        return _work(rig, _checks(rig, arguments.parts[0], arguments.only), arguments.output)
    chosen = {part: checks for part in arguments.parts or PARTS if (checks := _checks(rig, part, arguments.only))}
    if not chosen:
        parser.error(f"no check of those parts has {arguments.only!r} in its name")
    if not rig.rehearse:
        if not torch.cuda.is_available():
            packages.download()
            print(f"torch sees no GPU. Copy this checkout to one, with {packages.WHEELS.name}, and run this there.")
            return 2
        packages.provide()

    report = _open_report(rig, arguments.output)
    for part, checks in chosen.items():
        print(f"── {part}", flush=True)
        report["checks"] |= {check.name: {"status": "not run", "reason": "its part ended early"} for check in checks}
        _write(arguments.output, report)
        _run_part(part, arguments)
        report = json.loads(arguments.output.read_text())
        print(f"\n{table(report['device'], report['checks'])}\n", flush=True)
    statuses = [report["checks"][check.name]["status"] for checks in chosen.values() for check in checks]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(["passed", *statuses]))
    print(f"{counts}. The results are in {arguments.output}.")
    return int(not set(statuses) <= {"passed", "skipped"})


def _parse():
    listing = "\n".join(f"  {name:<12}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all, in the order below")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", default="", help="run the checks whose names contain this")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on a CPU; needs TRITON_INTERPRET=1")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}")
    return parser, arguments


def _checks(rig, part, only):
    return [check for check in PARTS[part](rig) if only in check.name and not (rig.rehearse and check.needs_gpu)]


def _open_report(rig, path):
    header = {
        "version": 2,
        "device": "a rehearsal on a CPU" if rig.rehearse else torch.cuda.get_device_name(),
        "packages": {name: _version(name) for name in _PACKAGES},
    }
    earlier = json.loads(path.read_text()) if path.exists() else {}
    return earlier if header.items() <= earlier.items() else header | {"checks": {}}


def _version(name):
    try:
        return version(name)
    except PackageNotFoundError:
        return "not installed"


def _write(path, report):
    (partial := path.with_suffix(".partial")).write_text(json.dumps(report, indent=1) + "\n")
    partial.replace(path)


def _run_part(part, arguments):
    runner = (
        ["tests.support.interpreter", "bench.gpu_check", "--rehearse"] if arguments.rehearse else ["bench.gpu_check"]
    )
    command = [sys.executable, "-m", *runner, part, "--worker", f"--output={arguments.output}"]
    with subprocess.Popen([*command, f"--only={arguments.only}"], start_new_session=True) as worker:
        try:
            worker.wait(PART_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"{part} was stopped after {PART_SECONDS} s.", flush=True)
        finally:
            with suppress(ProcessLookupError):  # the worker, and any training run that it started
                os.killpg(worker.pid, signal.SIGKILL)


def _work(rig, checks, path):
    report, started = json.loads(path.read_text()), time.monotonic()
    faulthandler.dump_traceback_later(PART_SECONDS - 20)  # to show where it hangs
    torch.set_float32_matmul_precision("highest")
    for check in checks:
        report["checks"][check.name] = result = _run(rig, check)
        reason = f" ({result['reason']})" if "reason" in result else ""
        print(f"{time.monotonic() - started:4.0f} s  {result['status']}  {check.name}{reason}", flush=True)
        _write(path, report)
    return 0


def _run(rig, check):
    if missing := [name for name in check.needs if find_spec(name) is None]:
        # An extra is the machine's choice. Without pydantic, nothing can be trained.
        return {"status": "not run" if "pydantic" in missing else "skipped", "reason": f"{missing[0]} is not installed"}
    try:
        return {"status": "passed", **check.run(rig)}
    except Exception:
        traceback.print_exc()
        return {"status": "failed", "error": traceback.format_exc()}


if __name__ == "__main__":
    sys.exit(main())
