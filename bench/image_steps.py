"""One step of SmolVLM by fastragen or by TRL, with a frozen encoder and images that it has not seen before."""

import itertools
import json
import sys
import time
from pathlib import Path

import torch

from tests.support.vision import noise

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR = {"do_image_splitting": False}
QUESTION = "Describe the picture, and then say which way to move."
PROMPTS, GROUP_SIZE, NEW_TOKENS = 2, 8, 48


class Looking:
    max_actions = 1
    episodes = itertools.count()

    def reset(self, *, seed, options):
        group, self.member = divmod(next(self.episodes), GROUP_SIZE)
        return [noise(group, 256, 256), QUESTION], {}

    def step(self, action):
        return "", self.member % 2, True, False, {}


def ours(folder):
    from fastragen.config.schema import Config
    from fastragen.data.images.patches import plain_ids
    from fastragen.distributed.world import World
    from fastragen.trainer import Trainer

    rollout = {"prompts": PROMPTS, "group_size": GROUP_SIZE, "max_tokens": NEW_TOKENS, "max_turns": 1}
    config = Config(
        model={"name": MODEL, "dtype": "float32"},
        env={"name": Looking},
        vision={"processor": PROCESSOR},
        rollout=rollout | {"engine": "native", "format": "chat"},
        filter={"strategy": "none"},
        train={"token_budget": 1024},
        eval={"every": 0},
        collapse={"every": 0},
        output_dir=folder,
    )
    trainer = Trainer(config, World())
    trainer.plan.formats.chat.end_tokens = frozenset()  # so that no reply ends early
    with trainer.record.open({}):
        row = trainer.step(1)
    trainer.world.disconnect()
    assert (row["train/sampled_tokens"], row["train/updates"], row["images/encoded"]) == (NEW_TOKENS, 1, PROMPTS)
    prompts = [plain_ids(episode.tokens[: episode.turns[0].start]) for episode in trainer.episodes]
    return {key: row[key] for key in ("time/step", "time/generation", "time/update")} | {"prompts": prompts}


def trl(folder):
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    result = {}

    def clock():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def rewards(completion_ids, **_):
        assert set(map(len, completion_ids)) == {NEW_TOKENS}
        return [member % 2 for member in range(len(completion_ids))]

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            result["time/step"] = -clock()

        def on_step_end(self, *_, **__):
            result["time/step"] += clock()
            result["time/update"] = result["time/step"] - result["time/generation"]

    class Timed(GRPOTrainer):
        def _generate(self, *arguments):
            started = clock()
            generated = super()._generate(*arguments)
            result.update({"time/generation": clock() - started, "prompts": generated[0]})
            return generated

    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    arguments = GRPOConfig(
        folder, max_steps=1, num_generations=GROUP_SIZE, max_completion_length=NEW_TOKENS,
        per_device_train_batch_size=GROUP_SIZE, gradient_accumulation_steps=PROMPTS, loss_type="grpo",
        generation_kwargs={"min_new_tokens": NEW_TOKENS}, gradient_checkpointing=False, bf16=False,
        use_cpu=not torch.cuda.is_available(), shuffle_dataset=False, report_to="none", save_strategy="no",
        disable_tqdm=True,
    )  # fmt: skip
    prompt = [{"role": "user", "content": QUESTION}]
    data = Dataset.from_list([{"prompt": prompt, "image": noise(group, 256, 256)} for group in range(PROMPTS)])
    processor = AutoProcessor.from_pretrained(MODEL, **PROCESSOR)
    Timed(model, rewards, arguments, data, processing_class=processor, callbacks=[Stopwatch()]).train()
    return result


if __name__ == "__main__":
    figures = {"fastragen": ours, "TRL": trl}[sys.argv[1]](sys.argv[2])
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(json.dumps(figures | {"GiB": int(peak) / 2**20}))
