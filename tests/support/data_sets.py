"""Small data sets for each way of reading one. Run as a module, this prints how the installed release splits them."""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from fastragen.config.schema import EnvConfig
from fastragen.envs.task.data import forget_shared
from fastragen.envs.task.registry import load_task
from tests.support.helpers import write_rows


class Resetting:
    """As written for TRL."""

    def reset(self, **row):
        return None

    def get_reward(self):
        return 1.0


def reward(answer, row):
    return answer == str(row.get("answer"))


TASKS = {
    "dataset": {"name": "dataset", "reward": reward},
    "agent": {"name": "agent", "command": "true"},
    "trl": {"name": "trl", "factory": Resetting},
    "math": {"name": "math"},
}


def image_file(number, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
        file, kind, **options
    )
    return file.getvalue()


def loaded(task, folder, rows, val=None, **options):
    forget_shared()
    options |= {} if val is None else {"val_data": write_rows(folder, val, "val.jsonl")}
    return load_task(EnvConfig(**TASKS[task], data=write_rows(folder, rows), **options))


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


# No question of these is on both sides, however it is drawn. Each has a task, its options, and the cells of row n.
SOUND = {
    "text": ("dataset", {}, lambda n: {"question": f"What is {n // 2} squared?"}),
    "messages": ("dataset", {}, lambda n: {"prompt": chat(f"Square {n}.", system="Be brief.")}),
    "system prompts": ("dataset", {}, lambda n: {"prompt": chat("Sum it up.", system=f"Text {n}")}),
    "images": ("dataset", {}, lambda n: {"prompt": "What?", "image": f"{n}.png"}),
    "families": ("math", {}, lambda n: {"query": f"Say {n}.", "original_question": f"Say {n // 3 * 3}.", "answer": 1}),
    "agent's questions": ("agent", {}, lambda n: {"question": f"What is {n} squared?"}),
    "agent's families": ("agent", {"family_column": "topic"}, lambda n: {"query": f"Say {n}.", "topic": n // 3}),
    "agent's number": ("agent", {}, lambda n: {"question": f"Say {n}." if n else 7}),
    "agent's tasks": ("agent", {}, lambda n: {"task": f"Book flight {n}."}),
    "agent's one prompt": ("agent", {}, lambda n: {"prompt": "Plan a trip.", "city": f"City {n % 7}", "days": n // 7}),
    "agent's three prompts": ("agent", {}, lambda n: {"prompt": f"Plan trip {n % 3}.", "budget": n}),
    "agent's ids": ("agent", {}, lambda n: {"task": ("airline", "retail")[n % 2]}),
    "agent's images": ("agent", {}, lambda n: {"question": "What?", "image": f"{n}.png"}),
    "trl's prompts": ("trl", {}, lambda n: {"prompt": chat(f"Count to {n}.")}),
    "trl's one prompt": ("trl", {}, lambda n: {"prompt": chat("Count."), "target": n}),
}


def split_of(name, folder):
    task, options, cells = SOUND[name]
    rows = [{"id": n} | cells(n) for n in range(60)]
    for row in rows if "image" in rows[0] else ():
        (folder / row["image"]).write_bytes(image_file(row["id"]))
    found = loaded(task, folder, rows, **options)
    env = found.make()
    train, val = ([problem.row["id"] for problem in side] for side in (env.train, env.val))
    return {"name": name, "digest": found.data_digest, "val": val, "train": train}


if __name__ == "__main__":
    for name in SOUND:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(split_of(name, Path(folder))))
