"""Real training runs, each in processes of its own."""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bench.gpu_check.rig import within
from tests.support.synthetic import random_model, save_model


def python(rig, *arguments):
    """Run a module, and return what it printed."""
    torch.cuda.empty_cache()
    runner = ["-m", "tests.support.interpreter"] if rig.rehearse else ["-m"]
    command = [sys.executable, *runner, *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
    return result.stdout


def two_steps(
    rig,
    overrides,
    model_type="qwen2",
    dtype="bfloat16",
    resumed=False,
    evaluated=False,
    images=False,
    stale=False,
    teacher_type=None,
):
    """The real command, under FSDP2 on every GPU there is, with a validation that shares its wake with a rollout."""
    words, prompts, group_size, tokens = (4, 2, 3, 4) if rig.rehearse else (300, 8, 8, 32)
    with tempfile.TemporaryDirectory() as folder:
        env = {"name": "tests.support.synthetic:Lottery", "prompt_words": words}
        if images:
            from tests.support.vision import save_vision_model  # it needs Pillow

            model = save_vision_model(Path(folder) / "model", model_type, initializer_range=0.05)
            env = {"name": "tests.support.vision:Gallery"}
        else:
            model = save_model(Path(folder) / "model", speaking(rig.make_model(model_type)).bfloat16())
        settings = {
            "model": {"name": model, "dtype": dtype, "device": rig.device.type},
            "env": env,
            "rollout": {
                "engine": "native", "prompts": prompts, "group_size": group_size, "max_turns": 2,
                "max_tokens": tokens, "think_budget": tokens // 2,
            },
            "algorithm": {"kl_coef": 0.01},
            "train": {"steps": 2, "lr": 1e-5, "kernels": "triton"},
            "checkpoint": {"every": int(resumed), "keep": 1},
            "eval": {"every": int(not stale), "episodes": prompts, "top_p": 0.9},
            "collapse": {"every": 1, "samples": 2 * prompts},
            "output_dir": str(Path(folder) / "run"),
        }  # fmt: skip
        if teacher_type is not None:
            settings["teacher"] = {
                "name": save_model(Path(folder) / "teacher", rig.make_model(teacher_type).bfloat16())
            }
        (config := Path(folder) / "config.yaml").write_text(json.dumps(settings))
        arguments = config, *overrides, f"--nproc={max(torch.cuda.device_count(), 1)}"
        program = ["tests.support.stale", "fastragen"] if stale else ["fastragen"]
        arguments = (config, *overrides, "rollout.staleness=1") if stale else arguments  # on one GPU
        for extra in (["train.steps=1"], ["--resume"]) if resumed else ([],):
            output = python(rig, *program, "train", *arguments, *extra)
        if evaluated:
            python(rig, "fastragen", "eval", *arguments, f"model.name={folder}/run/model")
        rows = [json.loads(line) for line in (Path(folder) / "run/metrics.jsonl").read_text().splitlines()][-2:]
    assert all(row["train/updates"] and row["train/grad_norm"] > 0 for row in rows), "a step made no update"
    assert all(None not in row.values() for row in rows), "a metric is not finite"
    assert rows[1]["train/kl"] > 0, "the weights did not change"
    assert not stale or rows[1]["rollout/stale_tokens"], "no batch started early"
    key = "rollout/logprob_gap"
    gaps = {f"logprob_gap at step {row['step']}": row[key] for row in rows if key in row or not stale}
    times = {} if rig.rehearse else {key: value for key, value in rows[1].items() if key.startswith("time/")}
    ran_as = re.search(r"\d+ × .*\n.*", output)[0].replace("\n", "; ")
    return within(gaps, 1e-3 if dtype == "float32" else 5e-2) | {"ran as": ran_as} | times


def paper_workload(rig, engine, workload="paper", drafts=None):
    """A warm step of the `sokoban` preset, as bench/paper.py makes it. With `drafts`, the model repeats itself."""
    with tempfile.TemporaryDirectory() as folder:
        with rig.device:
            model = random_model(attention="sdpa", **rig.paper_model)
            save_model(folder, (model if drafts is None else repeating(model)).bfloat16())
            del model
        result = Path(folder) / "result.json"
        options = f"--workload={workload}", *["--toy"] * rig.rehearse
        overrides = f"rollout.engine={engine}", f"rollout.drafts={'auto' if drafts is None else drafts}"
        python(rig, "bench.paper", folder, result, *options, *overrides)
        figures = json.loads(result.read_text())
    return {key: value for key, value in figures.items() if not (rig.rehearse and key.startswith("time/"))}


@torch.no_grad()
def repeating(model, odds=4):
    """Make a random model repeat its last token at about these odds, at the same cost. Nothing else could be drafted.

    The layers then add little to a token's embedding, which the head matches with itself.
    """
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= 1e-4
        layer.mlp.down_proj.weight *= 1e-4
    embeddings = model.get_output_embeddings().weight.copy_(model.get_input_embeddings().weight)
    vocab, width = embeddings.shape
    model.model.norm.weight.fill_(math.log(odds * vocab) / (embeddings.norm(dim=1).mean().item() * width**0.5))
    return model


@torch.no_grad()
def speaking(model, known_tokens=360):
    """Scale up the head's rows for the tokens that have text, so that a random model samples some of them."""
    if model.config.vocab_size > 2 * known_tokens:
        model.get_output_embeddings().weight[3:known_tokens] *= 6
    return model
