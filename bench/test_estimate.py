"""The memory estimate beside the measured peak of whole runs on a CPU: `pytest bench/test_estimate.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench.steps import Workload
from tests.support.synthetic import BYTE_WORDS, QWEN25_05B, SMOLLM2_135M, random_model, save_model

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "num_attention_heads": 16}
WIDE |= {"num_key_value_heads": 16, "head_dim": 64, "vocab_size": 8192, "initializer_range": 0.02}
# Each has a model, and the overrides that decide what takes most of its memory.
RUNS = {
    "SmolLM2-135M's shape, GRPO": ("llama", SMOLLM2_135M, ["train.token_budget=1024"]),
    "4 layers of Qwen2.5-0.5B, PPO with KL, FSDP2": (
        "qwen2",
        QWEN25_05B | {"num_hidden_layers": 4},
        ["algorithm.name=ppo", "algorithm.kl_coef=0.01", "parallel.cpu_offload=true", "train.token_budget=1024"],
    ),
    "A wide Qwen3, LoRA, 4,096 tokens a pass": ("qwen3", WIDE, ["lora.rank=16"]),
    "The same on all weights, recomputed": ("qwen3", WIDE, ["train.activation_checkpointing=true"]),
    "A Gemma 2 with a large vocabulary, RLOO with KL": (
        "gemma2",
        WIDE | {"hidden_size": 768, "intermediate_size": 2048, "num_key_value_heads": 4, "vocab_size": 100_000},
        ["algorithm.name=rloo", "algorithm.kl_coef=0.01", "train.token_budget=2048"],
    ),
}


def run_two_steps(model, folder, overrides):
    """Print the estimate, and the process's peak resident memory."""
    from bench.steps import scripted_trainer
    from fastragen.config.loading import load_config
    from fastragen.config.schema import EnvConfig

    workload = Workload(4, prompt_words=220, new_tokens=16, group_size=4, turns=2, turn_words=240, words=BYTE_WORDS)
    sizes = ["rollout.prompts=4", "rollout.group_size=4", "rollout.max_tokens=16", "rollout.think_budget=null"]
    fixed = ["filter.strategy=none", "train.steps=2", "eval.every=0", "collapse.samples=4", "train.token_budget=auto"]
    config = load_config("quickstart", [f"model.name={model}", f"output_dir={folder}", *sizes, *fixed, *overrides])
    trainer = scripted_trainer(workload, config.model_copy(update={"env": EnvConfig(name="bench.steps:Scripted")}))
    trainer.run()
    trainer.world.disconnect()
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    print(json.dumps([trainer.estimate.peak, peak]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", RUNS)
def test_the_estimate_is_within_15_percent(name, tmp_path, note):
    model_type, shape, overrides = RUNS[name]
    model = save_model(tmp_path / "model", random_model(model_type, **shape).bfloat16())
    command = [sys.executable, "-m", "bench.test_estimate", model, tmp_path / "run", *overrides]
    output = subprocess.check_output(command, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    estimate, measured = json.loads(output.splitlines()[-1])
    note(f"{name}: {estimate / 2**30:.2f} GiB estimated, {measured / 2**30:.2f} measured")
    assert estimate == pytest.approx(measured, rel=0.15)


if __name__ == "__main__":
    run_two_steps(*sys.argv[1:3], sys.argv[3:])
