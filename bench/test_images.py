"""A whole step with one image in each prompt, beside TRL's, and the example that learns from images."""

import json
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

from bench.conftest import DEVICE
from bench.steps import describe
from tests.support.helpers import ROOT, read_lines


def measure(contender, folder):
    command = [sys.executable, "-m", "bench.image_steps", contender, str(folder / contender)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_whole_step(note, tmp_path):
    if find_spec("trl") is None:
        pytest.skip("TRL is not installed; run `make bench`")
    ours = measure("fastragen", tmp_path)
    peer = measure("TRL", tmp_path)
    note(
        f"whole step, 2 images × 8 × 48, {DEVICE}\n  fastragen: {describe(ours)}\n  TRL: {describe(peer)}\n"
        f"  fastragen is {peer['time/step'] / ours['time/step']:.2f}× as fast"
    )
    assert ours["prompts"] == peer["prompts"]


@pytest.mark.slow
@pytest.mark.parametrize("override", ["seed=0", "seed=1", "seed=2", "env.blank=true"])
def test_smolvlm_learns_from_the_picture_alone(override, note, tmp_path):
    command = [sys.executable, "-m", "fastragen", "train", "examples/ball/config.yaml", override]
    started = time.perf_counter()
    subprocess.run([*command, f"output_dir={tmp_path / 'run'}"], cwd=ROOT, check=True)
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    seconds = time.perf_counter() - started
    before, after = rows[0]["val/success"], rows[-1]["val/success"]
    first, last = (row["collapse_first_turn_sample/mi_seq_estimate"] for row in (rows[1], rows[-1]))
    note(f"ball, {override}: {before:.0%} → {after:.0%}, MI {first:.2f} → {last:.2f}, in {seconds:.0f} s")
    assert (after - before >= 0.3) == ("blank" not in override)
