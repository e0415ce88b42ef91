"""The quickstart's gain, time and memory on three seeds, with PPO and with LoRA: `pytest bench/ -m slow`."""

import json
import os
import subprocess
import sys
import time

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", ["algorithm.name=ppo", "lora.rank=16 train.lr=2e-4", "seed=0", "seed=1", "seed=2"]
)
def test_quickstart(overrides, tmp_path, note):
    started = time.perf_counter()
    command = [sys.executable, "-m", "fastragen", "train", "quickstart", *overrides.split(), f"output_dir={tmp_path}"]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    seconds = time.perf_counter() - started
    assert status == 0
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    before, after = rows[0]["val/success"], rows[-1]["val/success"]
    gap = max(row.get("rollout/logprob_gap", 0) for row in rows)
    note(
        f"quickstart, {overrides}: validation success {before:.0%} -> {after:.0%}, {seconds:.0f} s, "
        f"{usage.ru_maxrss / 2**20:.1f} GiB, largest log-prob gap {gap:.0e}"
    )
    assert after - before >= 0.4
    assert "collapse_trajectory_sample/mi_estimate" in rows[-1]
