"""Write what a release stores, for later code to be tested on. Run it with that release's code, and never again:

    git archive COMMIT --prefix=release/ | tar -x -C /tmp
    export PYTHONPATH=/tmp/release:/tmp/release/kernels:/tmp/release/tests/support
    python tests/release/generate.py tests/release/COMMIT
    python tests/release/generate_kinds.py tests/release/COMMIT

Then add COMMIT to conftest.py. All paths in the result are relative to its folder, so a copy works anywhere.
"""

import contextlib
import io
import json
import os
import sys
from pathlib import Path

import surface
import synthetic
import yaml

from fastragen import CollapseMonitor
from fastragen.cli.program import main
from fastragen.config.loading import dump_config, load_config, preset_names

TASK = '''import zlib


class Lottery:
    """Rewards are a hash of the task and the action, so they vary even under a random model."""

    max_actions = 1

    def reset(self, *, seed, options):
        self.seed = seed
        return f"Task {seed}.", {"instruction": "Say something."}

    def step(self, action):
        reward = zlib.crc32(f"{self.seed}{action}".encode()) % 100 / 100
        return f"That earned {reward}.", reward, False, False, {"success": reward > 0.5}
'''
CONFIG = {
    "model": {"name": "model"},
    "env": {"name": "lottery.py:Lottery"},
    "rollout": {"prompts": 3, "group_size": 3, "max_turns": 2, "max_tokens": 6, "think_budget": 4},
    "train": {"steps": 2, "lr": 1e-3},
    "eval": {"every": 2, "episodes": 4},
    "collapse": {"every": 1, "samples": 4},
    "checkpoint": {"every": 2},
}
RUNS = {"grpo": [], "ppo_lora": ["algorithm.name=ppo", "algorithm.kl_coef=0.1", "lora.rank=2"]}
MONITOR_BATCH = {"prompts": [[5, 6], [5, 6], [7, 8], [7, 8]], "responses": [[9, 10], [11], [12, 13], [14, 9, 9]]}


def output_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(arguments) == 0
    return output.getvalue()


def write_json(name, value):
    Path(name).write_text(json.dumps(value, indent=1) + "\n")


def write_runs(model):
    synthetic.save_model("model", model)
    Path("lottery.py").write_text(TASK)
    Path("config.yaml").write_text(yaml.safe_dump(CONFIG))
    for run, overrides in RUNS.items():
        output_of("train", "config.yaml", f"output_dir={run}", *overrides)
        output_of("eval", f"{run}/config.yaml", f"model.name={run}/model", "--samples=2")
        diagnosis = output_of("diagnose", f"{run}/rollouts", f"--model={run}/model", "--json")
        write_json(f"{run}_diagnosis.json", json.loads(diagnosis))


def make_adapter_relocatable():
    """peft records its base model's absolute path. This is the only change made to what the release wrote."""
    path = Path("ppo_lora/model/adapter_config.json")
    path.write_text(path.read_text().replace(str(Path("model").resolve()), "model"))


def write_monitor(model):
    """The state after three measurements, and what a fourth gives."""
    monitor = CollapseMonitor()
    for _ in range(3):
        monitor.update(model, **MONITOR_BATCH)
    state = monitor.state_dict()
    write_json("monitor.json", {"state": state, "batch": MONITOR_BATCH, "next": monitor.update(model, **MONITOR_BATCH)})


def write_presets():
    """Each preset as `init` printed it and as it was resolved, one a line."""
    with Path("presets.jsonl").open("w") as file:
        for name in preset_names():
            preset = {"name": name, "text": output_of("init", name), "resolved": dump_config(load_config(name))}
            file.write(json.dumps(preset) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    tiny = synthetic.random_model(hidden_size=16, intermediate_size=24, head_dim=4, tie_word_embeddings=True)
    write_runs(tiny)
    make_adapter_relocatable()
    write_monitor(tiny)
    write_presets()
    write_json("signatures.json", surface.signatures())
    write_json("command_line.json", surface.command_line())
