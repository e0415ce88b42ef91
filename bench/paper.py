"""The paper's Sokoban workload, made of random words: the `sokoban` preset as it is, but for the model and the task."""

import argparse
import json
import math
import random
from dataclasses import replace
from pathlib import Path

import torch

from bench.steps import Workload, scripted_trainer
from fastragen.config.loading import load_config
from fastragen.config.schema import EnvConfig
from fastragen.startup.choices import describe_settings
from tests.support.synthetic import BYTE_WORDS

WORKLOAD = Workload(
    prompts=8, group_size=16, kept=3, turns=5, prompt_words=356, turn_words=145, new_tokens=100, words=BYTE_WORDS
)
# The same behind prompts that are longer than any token budget that `auto` gives this model.
LONG_WORKLOAD = replace(WORKLOAD, prompt_words=16400, turns=1)
_SPREAD = 0.6  # of a reply's log-length


def reply_length(mean, seed):
    """Log-normal. Replies of one length would all end together, which flatters an engine."""
    return max(1, round(random.Random(seed).lognormvariate(math.log(mean) - _SPREAD**2 / 2, _SPREAD)))


def paper_trainer(model, folder, overrides=(), workload=WORKLOAD):
    config = load_config("sokoban", [f"model.name={model}", f"output_dir={folder}", *overrides])
    trainer = scripted_trainer(workload, config.model_copy(update={"env": EnvConfig(name="bench.steps:Scripted")}))
    submit = trainer.parts.engine.submit

    def submit_with_varied_length(key, request):
        length = min(reply_length(workload.new_tokens, request.seed), request.max_tokens)
        submit(key, replace(request, max_tokens=length))

    trainer.parts.engine.submit = submit_with_varied_length
    return trainer


def time_steps(trainer, workload):
    """The third step's figures. The first compiles and the second settles the caches; the fifth measures MI."""
    with trainer.record.open({}):
        rows = {step: trainer.step(step) for step in (1, 2, 3, 5)}
    row = rows[3]
    assert row["train/kept_episodes"] == workload.kept * workload.group_size
    figures = {key: value for key, value in row.items() if key.startswith(("time/", "tokens/"))}
    figures |= {"time/collapse": rows[5]["time/collapse"], "time/first_step": rows[1]["time/step"]}
    figures |= {"settings": describe_settings(trainer.estimate), "estimated GiB": trainer.estimate.peak / 2**30}
    if trainer.plan.device.type == "cuda":
        figures["allocated GiB"] = torch.cuda.max_memory_allocated() / 2**30
        figures["reserved GiB"] = torch.cuda.max_memory_reserved() / 2**30
        figures["allocator's retries"] = torch.cuda.memory_stats()["num_alloc_retries"]
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("result", type=Path, help="the JSON file to write; the run's folder goes beside it")
    parser.add_argument("--workload", choices=["paper", "long"], default="paper")
    parser.add_argument("--toy", action="store_true", help="a few short episodes, to rehearse")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    arguments = parser.parse_intermixed_args()
    workload, sizes = {"paper": WORKLOAD, "long": LONG_WORKLOAD}[arguments.workload], []
    if arguments.toy:
        workload = replace(
            workload, group_size=2, turns=min(workload.turns, 2), prompt_words=2, turn_words=2, new_tokens=3
        )
        sizes = ["rollout.group_size=2", "collapse.samples=4"]
    sizes.append(f"rollout.max_turns={workload.turns}")
    run = arguments.result.with_name("run")
    trainer = paper_trainer(arguments.model, run, [*sizes, *arguments.overrides], workload)
    arguments.result.write_text(json.dumps(time_steps(trainer, workload)))
    trainer.world.disconnect()
