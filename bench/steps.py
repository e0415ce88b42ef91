"""Whole training steps of fastragen and of TRL. Each runs in a process of its own, for its peak memory."""

import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = "Plan the moves."
# Only the instruction is common to the prompts, which then differ from their first word.
WORDS = "box wall floor target left right up down row column push move corner blocked free next"


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_words: int
    new_tokens: int
    kept: int | None = None  # groups whose rewards vary much, so that top-p keeps them; None turns the filter off
    group_size: int = 8
    turns: int = 1
    turn_words: int = 0  # in each later observation
    steps: int = 1
    model: str = MODEL
    words: str = WORDS  # each is one token


def observation(workload, seed, count):
    return " ".join(random.Random(seed).choices(workload.words.split(), k=count))


def reward(workload, group, member):
    return member % 2 * (1.0 if workload.kept is None or group % workload.prompts < workload.kept else 0.1)


def measure(contender, workload, timeout=None, **options):
    """Seconds of the last step by phase, and the peak resident GiB."""
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps([contender, asdict(workload), options, folder])
        command = [sys.executable, "-m", "bench.steps", job]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads((Path(folder) / "result.json").read_text())


def describe(result):
    phases = ", ".join(f"{key[5:]} {value:.1f}" for key, value in result.items() if key.startswith("time/"))
    return f"{result['GiB']:.1f} GiB; seconds: {phases}"


def operations(episodes, config):
    """Multiply-adds of one forward pass, with each group's prompt counted once."""
    width, layers = config.hidden_size, config.num_hidden_layers
    linear = width * (3 * config.intermediate_size + 2 * width + 2 * config.num_key_value_heads * config.head_dim)

    def up_to(length):
        return layers * (linear * length + width * length**2)

    prompts = {episode.group: up_to(episode.turns[0].start) for episode in episodes}
    own = (up_to(len(e.tokens)) - prompts[e.group] + len(e.sampled) * width * config.vocab_size for e in episodes)
    return sum(prompts.values()) + sum(own)


class Scripted:
    """The prompts and rewards above, as a task."""

    max_actions, workload, episodes = 1, None, None

    def reset(self, *, seed, options):
        self.group, self.member = divmod(next(self.episodes), self.workload.group_size)
        return observation(self.workload, self.group, self.workload.prompt_words), {"instruction": INSTRUCTION}

    def step(self, action):
        text = observation(self.workload, f"{self.group} {self.member} {action}", self.workload.turn_words)
        return text, reward(self.workload, self.group, self.member) / self.workload.turns, False, False, {}


def make_trainer(workload, folder, dtype="float32", teacher=None, **train):
    from fastragen.config.schema import Config

    rollout = {"prompts": workload.prompts, "group_size": workload.group_size, "max_tokens": workload.new_tokens}
    config = Config(
        model={"name": workload.model, "dtype": dtype},
        teacher={"name": teacher, "alone": teacher is not None},
        env={"name": "bench.steps:Scripted"},
        rollout=rollout | {"engine": "native", "max_turns": workload.turns, "think": False},
        filter={"strategy": "none" if workload.kept is None else "top_p"},
        train={"mini_batch": workload.prompts * workload.group_size, "token_budget": 1024} | train,
        eval={"every": 0},
        collapse={"every": 0},
        output_dir=str(folder),
    )
    return scripted_trainer(workload, config)


def scripted_trainer(workload, config):
    """A trainer on `Scripted`, in which no reply ends early, and each is reasoning and an answer, whatever its text."""
    from bench.steps import Scripted  # the trainer imports this module by name, and not as __main__
    from fastragen.distributed.world import World
    from fastragen.rollout.formats.protocol import Reply
    from fastragen.trainer import Trainer

    Scripted.workload, Scripted.episodes = workload, itertools.count()
    trainer = Trainer(config, World())
    reply_format = trainer.plan.formats.tags
    reply_format.end_tokens = frozenset()
    reply_format.is_complete = lambda *_: False
    reply_format.parse = lambda _, tokens, __: Reply("", len(tokens), [reply_format.template.decode(tokens)])
    return trainer


def ours(workload, folder, **options):
    import torch

    trainer = make_trainer(workload, folder, **options)
    with trainer.record.open({}):
        row = [trainer.step(step + 1) for step in range(workload.steps)][-1]
    trainer.world.disconnect()
    assert row["train/sampled_tokens"] == workload.new_tokens * workload.turns
    trained = row["train/episodes" if options.get("teacher") else "train/kept_episodes"]
    assert trained == (workload.kept or workload.prompts) * workload.group_size
    assert row["train/updates"] == math.ceil(trained / trainer.config.train.mini_batch)
    on_gpu = {"GPU GiB": torch.cuda.max_memory_reserved() / 2**30} if trainer.plan.device.type == "cuda" else {}
    return {key: value for key, value in row.items() if key.startswith(("time/", "tokens/"))} | on_gpu


class Generated(Exception):
    """Ends TRL's step before its update."""


def trl(
    workload, folder, micro_batch=8, continuous_batching=False, updates=True, shares=False, teacher=None, **settings
):
    """With a `teacher` this is its trainer for distillation, whose data has each prompt once for every sample."""
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer

    from fastragen.integrations.trl import share_prefixes
    from fastragen.rollout.formats.tags import system_prompt, tag_template

    chat, episodes = (
        tag_template(AutoTokenizer.from_pretrained(workload.model), think=False),
        workload.prompts * workload.group_size,
    )
    groups = range(workload.prompts * workload.steps)
    prompts = [
        chat.opening(system_prompt(INSTRUCTION, 1, False), observation(workload, n, workload.prompt_words))
        for n in groups
    ]
    seconds, lengths = defaultdict(float), set()

    def rewards(group, **_):
        return [reward(workload, own, member) for member, own in enumerate(group)]

    def clock():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            seconds["time/step"] = -clock()

        def on_step_end(self, *_, **__):
            seconds["time/step"] += clock()

    class Timed(DistillationTrainer if teacher else GRPOTrainer):
        def _generate(self, batch):
            started, result = clock(), super()._generate(batch)
            seconds["time/generation"] = clock() - started
            assert all(prompt in prompts for prompt in result[0]), "TRL was given other prompts"
            lengths.update(map(len, result[1]))
            if not updates:
                raise Generated
            return result

    settings = {
        "max_steps": workload.steps, "max_completion_length": workload.new_tokens, "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": episodes // micro_batch,
        "generation_kwargs": {"min_new_tokens": workload.new_tokens}, "bf16": False, "shuffle_dataset": False,
        "use_cpu": not torch.cuda.is_available(), "model_init_kwargs": {"dtype": "float32"}, "report_to": "none",
        "save_strategy": "no", "disable_tqdm": True,
    } | settings  # fmt: skip
    data = Dataset.from_dict({"prompt": list(map(chat.decode, prompts)), "group": list(groups)})
    if teacher:
        data = data.select([group for group in groups for _ in range(workload.group_size)])
        arguments = DistillationConfig(folder, beta=1.0, teacher_model_init_kwargs={"dtype": "float32"}, **settings)
    else:
        own = {"num_generations": workload.group_size, "use_transformers_continuous_batching": continuous_batching}
        arguments = GRPOConfig(folder, **{"loss_type": "grpo"} | own | settings)
    trainer = Timed(workload.model, teacher or rewards, arguments, data, callbacks=[Stopwatch()])
    if shares:
        share_prefixes(trainer)
    try:
        trainer.train()
    except Generated:
        return {"time/generation": seconds["time/generation"]}
    assert lengths == {workload.new_tokens}
    tokens = sum(
        workload.group_size * (len(prompt) + workload.new_tokens - 1) for prompt in prompts[-workload.prompts :]
    )
    return seconds | {
        "time/update": seconds["time/step"] - seconds["time/generation"],
        "tokens/update_represented": tokens,
    }


if __name__ == "__main__":
    name, fields, options, folder = json.loads(sys.argv[1])
    result = {"fastragen": ours, "TRL": trl}[name](Workload(**fields), f"{folder}/run", **options)
    # Not ru_maxrss, which starts from the parent's peak.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    (Path(folder) / "result.json").write_text(json.dumps(result | {"GiB": int(peak) / 2**20}))
