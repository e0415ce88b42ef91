"""A small student learns to add by RL, from a teacher, and from both. From the repository's root:

python -m examples.distillation.run [SEED ...]

The teacher imitates the task's expert for long, and the student only until it can write a reply. Both are kept, and
serve every seed.
"""

import sys
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import fastragen
from examples.distillation.task import PHRASES
from examples.distillation.untrained import save_untrained

CONFIG = Path(__file__).with_name("sums.yaml")
MODELS = {  # each one's width, its layers, and its steps of imitation
    "teacher": (128, 3, 600),
    "student": (64, 2, 250),
}
MI = "collapse_first_turn_sample/mi_seq_estimate"


def imitate(name, folder, overrides):
    width, layers, steps = MODELS[name]
    if not (untrained := folder / f"untrained_{name}").exists():
        save_untrained(PHRASES, untrained, width, layers)
    train = {"steps": steps, "mini_batch": 32, "lr": 2e-3, "lr_warmup": 20, "lr_schedule": "cosine"}
    settings = {"model.name": untrained, "train": train, "eval.every": steps, "output_dir": folder / name}
    return fastragen.sft(CONFIG, resume=True, overrides=settings | overrides)


def curve(run):
    """Return the sampled tokens so far, the success and the MI at each validation."""
    tokens = accumulate(row.get("tokens/rollout_sampled", 0) for row in run.metrics)
    first_mi = next(row[MI] for row in run.metrics if MI in row)
    rows = zip(tokens, run.metrics, strict=True)
    return [(count, row["val/success"], row.get(MI, first_mi)) for count, row in rows if "val/success" in row]


def main(seeds=(0,), folder=Path("runs/distillation"), **overrides):
    teacher, student = (imitate(name, folder, overrides) for name in MODELS)
    arms = {
        "rl": {"train.lr": 3e-4},  # at the others' rate, it collapses
        "teacher": {"teacher.name": teacher.model_dir, "teacher.alone": True},
        "both": {"teacher.name": teacher.model_dir},
    }
    lines = [f"The teacher's success is {teacher.metrics[-1]['val/success']:.1%}. Means over the seeds, and the range:"]
    for arm, settings in arms.items():
        settings |= {"model.name": student.model_dir} | overrides
        own = ({"seed": seed, "output_dir": folder / f"{arm}_{seed}"} for seed in seeds)
        curves = [curve(fastragen.train(CONFIG, resume=True, overrides=settings | each)) for each in own]
        for points in zip(*curves, strict=True):
            tokens, success, mi = zip(*points, strict=True)
            spread = f"({min(success):.1%} to {max(success):.1%})"
            lines.append(
                f"{arm:8}{fmean(tokens):9,.0f} tokens  success {fmean(success):.1%} {spread}  MI {fmean(mi):.2f}"
            )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [0])
