"""A whole step with one image in each prompt, beside TRL's: `pytest bench/test_images.py`."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from bench.conftest import DEVICE
from bench.steps import describe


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
