"""`make gpu-check` itself: its order, its limits and its table."""

import json
import os
import pickle
import subprocess
import sys
import time
from functools import partial
from statistics import fmean, pstdev

import pytest
import torch

from bench.gpu_check import packages, workers
from bench.gpu_check.parts import PARTS, Check
from bench.gpu_check.rig import Rig
from bench.gpu_check.table import table
from bench.paper import reply_length
from tests.support.helpers import ROOT
from tests.support.tiers import exhaustive_case


def test_every_check_has_its_own_name_and_can_be_sent_to_a_process():
    checks = [check for part in PARTS.values() for check in part(Rig(rehearse=False))]
    assert len({check.name for check in pickle.loads(pickle.dumps(checks))}) == len(checks)


def test_the_papers_replies_vary_about_their_mean():
    lengths = [reply_length(100, seed) for seed in range(4000)]
    assert fmean(lengths) == pytest.approx(100, abs=3)
    assert pstdev(lengths) > 50


def test_the_page_shows_what_has_been_measured():
    recorded = json.loads((ROOT / "bench/results/gpu_check.json").read_text())
    checks = recorded["checks"]
    shown = table(recorded["device"], checks) if checks else "Nothing has been measured on a GPU"
    assert shown in (ROOT / "docs/performance.md").read_text()


def test_the_table():
    both = {"four bare passes": 40, "linear_logprobs": 44, "linear_loss": 32, "TRL": 80, "Liger": 48}
    figures = {f"forward and backward: {name}": {"ms": ms, "workspace MiB": 300} for name, ms in both.items()}
    text = table("H100", {"head's speed, Qwen2.5-7B": figures | {"forward and backward: verl": "not run"}})
    assert [line.split(" | ")[-1] for line in text.splitlines()[-4:]] == ["Not measured |", "1.10 |", "1.50 |", "300 |"]


def misbehave(rig, how, marks=None):
    if how == "raises":
        raise ZeroDivisionError
    if how == "dies":
        os._exit(3)
    if how == "hangs":
        time.sleep(600)
    if how == "is crowded" and not (marks / "tried").exists():
        (marks / "tried").touch()
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return {"how": how}


@pytest.mark.slow
def test_no_check_keeps_the_others_from_running_and_timed_ones_run_last(tmp_path, monkeypatch):
    kinds = "is timed", "raises", "dies", "is crowded", "passes"
    checks = [Check(how, partial(misbehave, how=how, marks=tmp_path), is_timed=how == "is timed") for how in kinds]
    checks.append(Check("lacks a package", dict, needs=("no_such_package",)))
    results = {check.name: result for check, result in workers.results_of(Rig(rehearse=True), checks, jobs=2)}
    assert list(results)[-2:] == ["is crowded", "is timed"]
    assert [results[check.name]["status"] for check in checks] == [
        *("passed", "failed", "failed", "passed", "passed", "skipped")
    ]
    assert "ZeroDivisionError" in results["raises"]["error"]
    assert "status 3" in results["dies"]["error"]

    assert workers.CHECK_SECONDS < 8 * 60
    monkeypatch.setattr(workers, "CHECK_SECONDS", 0.1)
    ((_, result),) = workers.results_of(Rig(rehearse=True), [Check("hangs", partial(misbehave, how="hangs"))], jobs=1)
    assert "was stopped" in result["error"]


@pytest.mark.slow
def test_it_starts_without_pydantic():
    script = "import sys; sys.modules['pydantic'] = sys.modules['gymnasium'] = None; import bench.gpu_check.__main__"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.exhaustive
def test_wheels_fetched_here_serve_a_machine_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setattr(packages, "WHEELS", tmp_path / "wheels")
    packages.download()
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "bare"], check=True)
    script = f"""
import pathlib, sys
sys.path.insert(0, {str(ROOT)!r})
from bench.gpu_check import packages
packages.WHEELS = pathlib.Path({str(packages.WHEELS)!r})
packages._SITE = packages.WHEELS / "site"
packages.provide()
import importlib.util, pydantic
assert all(map(importlib.util.find_spec, ["trl", "verl", "liger_kernel", "fla"]))
"""
    subprocess.run([tmp_path / "bare/bin/python", "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        exhaustive_case(["essentials", "paper", "layers"]),
        exhaustive_case(["long", "runs", "kernels", "tiles"]),
        exhaustive_case(["models", "qwen3.5", "drafts"]),
        ["images"],
    ],
    ids=" ".join,
)
def test_rehearsal(tmp_path, parts):
    command = ["-m", "bench.gpu_check", *parts, "--rehearse", "--output", tmp_path / "results.json"]
    result = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads((tmp_path / "results.json").read_text())["checks"]
    assert {check["status"] for check in checks.values()} == {"passed"}
    assert '"ms"' not in json.dumps(checks)
    assert "time/" not in json.dumps(checks)
    if "paper" in parts:
        assert checks["head's speed, toy"]["forward: linear_logprobs"] == "not timed"
        assert checks["the paper's workload, native"]["settings"].startswith("4,096 tokens a pass")
