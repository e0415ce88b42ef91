"""Check and time everything that only a GPU can run.

Each check runs in a process of its own, and is stopped before 8 minutes. One that fails is recorded and the rest still
run. The results file is rewritten after each, and keeps what earlier calls found on the same device and packages.
"""

import argparse
import json
import re
import signal
import sys
import time
from contextlib import closing
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from bench.gpu_check import packages
from bench.gpu_check.parts import PARTS
from bench.gpu_check.rig import Rig
from bench.gpu_check.table import table
from bench.gpu_check.workers import default_jobs, results_of

_PACKAGES = "torch", "triton", "transformers", "vllm", "peft", "trl", "verl", "liger-kernel", "fla-core", "flash-attn-4"


def main():
    parser, arguments = _parse()
    rig = Rig(arguments.rehearse)
    checks = [check for part in arguments.parts or PARTS for check in PARTS[part](rig)]
    checks = [check for check in checks if arguments.only.search(check.name) and not (rig.rehearse and check.needs_gpu)]
    if not checks:
        parser.error(f"no check of those parts has a name that matches {arguments.only.pattern!r}")
    if not rig.rehearse:
        if not torch.cuda.is_available():
            packages.download()
            print(f"torch sees no GPU. Copy this checkout to one, with {packages.WHEELS.name}, and run this there.")
            return 2
        packages.provide()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are ended too
    report, started = _open_report(rig, arguments.output), time.monotonic()
    report["checks"] |= {check.name: {"status": "not run", "reason": "the call ended early"} for check in checks}
    _write(arguments.output, report)
    with closing(results_of(rig, checks, arguments.jobs or default_jobs(rig))) as results:
        for check, result in results:
            report["checks"][check.name] = result
            _write(arguments.output, report)
            reason = f" ({result['reason']})" if "reason" in result else ""
            print(f"{time.monotonic() - started:4.0f} s  {result['status']}  {check.name}{reason}", flush=True)
            print(result.get("error", ""), end="\n" * ("error" in result), flush=True)
    print(f"\n{table(report['device'], report['checks'])}\n")
    statuses = [report["checks"][check.name]["status"] for check in checks]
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
    parser.add_argument("--only", type=re.compile, default="", help="run the checks whose names match this expression")
    parser.add_argument("--jobs", type=int, help="untimed checks at a time; by default, as cores and memory allow")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on a CPU; needs TRITON_INTERPRET=1")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}")
    return parser, arguments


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


if __name__ == "__main__":
    sys.exit(main())
