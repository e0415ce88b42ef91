"""`make gpu-check` itself: its order, its limits and its table."""

import json
import subprocess
import sys
from argparse import Namespace
from statistics import fmean, pstdev

import pytest

from bench.gpu_check import __main__ as runner
from bench.gpu_check import packages
from bench.gpu_check.parts import PARTS, Check
from bench.gpu_check.rig import Rig
from bench.gpu_check.table import table
from bench.paper import reply_length
from tests.support.helpers import ROOT
from tests.support.tiers import exhaustive_case


def test_the_headline_figures_come_first():
    names = [check.name for part in PARTS.values() for check in part(Rig(rehearse=False))]
    assert len(set(names)) == len(names)
    assert names[5:9] == [
        "two steps, bf16",
        "head's speed, Qwen2.5-0.5B",
        "head's speed, Qwen2.5-7B",
        "the paper's workload, native",
    ]


def test_the_papers_replies_vary_about_their_mean():
    lengths = [reply_length(100, seed) for seed in range(4000)]
    assert fmean(lengths) == pytest.approx(100, abs=3)
    assert pstdev(lengths) > 50


def test_the_table():
    assert table("H100", {}) in (ROOT / "docs/performance.md").read_text()
    both = {"four bare passes": 40, "linear_logprobs": 44, "linear_loss": 32, "TRL": 80, "Liger": 48}
    figures = {f"forward and backward: {name}": {"ms": ms, "workspace MiB": 300} for name, ms in both.items()}
    text = table("H100", {"head's speed, Qwen2.5-7B": figures | {"forward and backward: verl": "not run"}})
    assert [line.split(" | ")[-1] for line in text.splitlines()[-4:]] == ["Not measured |", "1.10 |", "1.50 |", "300 |"]


def test_a_missing_package_or_a_failure_is_recorded_and_the_rest_still_run(tmp_path):
    (path := tmp_path / "results.json").write_text('{"checks": {}}')
    checks = [Check("a", dict, needs=("no_such_package",)), Check("b", lambda _: 1 / 0), Check("c", lambda _: {"x": 1})]
    runner._work(Rig(rehearse=True), checks, path)
    runner.faulthandler.cancel_dump_traceback_later()
    assert [check["status"] for check in json.loads(path.read_text())["checks"].values()] == [
        "skipped",
        "failed",
        "passed",
    ]


def test_a_part_that_runs_too_long_is_stopped(tmp_path, monkeypatch, capsys):
    assert runner.PART_SECONDS < 8 * 60
    monkeypatch.setattr(runner, "PART_SECONDS", 0.01)
    runner._run_part("paper", Namespace(rehearse=True, output=tmp_path / "results.json", only=""))
    assert "paper was stopped" in capsys.readouterr().out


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
        exhaustive_case(["models", "qwen3.5"]),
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
