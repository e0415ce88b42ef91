"""Which runs there are. Each is one `fastragen train` command."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from fastragen.config.schema import Correction

SETTING = str(Path(__file__).with_name("setting.yaml"))
SOKOBAN = str(Path(__file__).with_name("sokoban.yaml"))
MODEL, SOKOBAN_MODEL = "warm_start", "sokoban_warm_start/model"
TUNING_SEEDS, REPORTED_SEEDS = range(3), range(100, 108)

_QUARTER = "filter.strategy=top_k filter.value=0.25"
ARMS = {
    "none": "filter.strategy=none",
    # As many optimizer steps as top_p's groups fill, where `none` takes four.
    "none_2_steps": "filter.strategy=none train.mini_batch=64",
    "top_p": "filter.strategy=top_p",
    "top_k": _QUARTER,
    "random": "filter.strategy=top_p filter.keep=random",
    # As many as top_p keeps on average. `random` counts on its own batches, whose rewards come to vary more.
    "random_6": "filter.strategy=top_k_abs filter.value=6 filter.keep=random filter.include_zero=true",
    "smallest": f"{_QUARTER} filter.keep=smallest",
    "smallest_with_zero": f"{_QUARTER} filter.keep=smallest filter.include_zero=true",
}
_LATE_CONTROLS = ("none_2_steps", "random_6")  # added after the reported runs were seen


@dataclass(frozen=True)
class Run:
    arm: str
    seed: int
    config: str
    overrides: tuple[str, ...]
    folder: Path
    program: str = "fastragen"


@dataclass(frozen=True)
class Experiment:
    name: str
    config: str
    arms: dict[str, str]
    seeds: range
    shared: str = ""
    model: str = MODEL  # its folder among the runs; if empty, the config names it
    program: str = "fastragen"

    def runs(self, root: Path) -> list[Run]:
        """Seed by seed, so that an unfinished study has every arm."""
        model = [f"model.name={root / self.model}"] if self.model else []
        return [
            Run(arm, seed, self.config, (*model, *f"{self.shared} {own} seed={seed}".split()), folder, self.program)
            for seed in self.seeds
            for arm, own in self.arms.items()
            for folder in [root / self.name / f"{arm}-{seed}"]
        ]


FILTERS = Experiment("filters", SETTING, ARMS, REPORTED_SEEDS)
TUNING = Experiment("tuning", SETTING, {arm: ARMS[arm] for arm in ARMS if arm not in _LATE_CONTROLS}, TUNING_SEEDS)
# The KL term needs a reference, and six buckets need more groups.
GRADIENTS = Experiment(
    "gradients",
    SETTING,
    {"none": ARMS["none"]},
    REPORTED_SEEDS,
    "algorithm.kl_coef=0.001 rollout.prompts=24 gradients.every=5 train.steps=20 eval.every=0 collapse.every=0",
)
QUICKSTART = Experiment(
    "quickstart",
    "quickstart",
    {arm: ARMS[arm] for arm in ("top_p", "none")},
    REPORTED_SEEDS[:3],
    "collapse.samples=32",
    model="",
)
# Short, so that it leaves much to learn, and on puzzles of its own.
SOKOBAN_SFT = "env.count=null train.steps=200 train.mini_batch=32 train.lr=2e-3 train.lr_warmup=20 eval.every=0"
LEARNING = Experiment(
    "learning",
    SOKOBAN,
    {"none": ARMS["none"], "top_p": ARMS["top_p"], "screened": f"{ARMS['top_p']} filter.screen=true"},
    REPORTED_SEEDS[:6],
    model=SOKOBAN_MODEL,
)
# At four times the rate, so that the weights move far in a few steps, and the corrections differ.
CORRECTIONS = Experiment(
    "corrections",
    SOKOBAN,
    {"s0": ""} | {name: f"rollout.staleness=4 algorithm.correction={name}" for name in get_args(Correction)},
    range(4),
    "train.steps=100 train.lr=4e-4",
    SOKOBAN_MODEL,
    "bench.study.stale",
)
STALENESS = Experiment(
    "staleness",
    SOKOBAN,
    {f"s{staleness}": f"rollout.staleness={staleness}" for staleness in (0, 2, 4)},
    range(200, 206),
    model=SOKOBAN_MODEL,
    program="bench.study.stale",
)
_CAUSES = {"unfiltered": ARMS["none"], "bonus": "algorithm.entropy_coef=0.15", "rate": "train.lr=4e-3"}
RECOVERY = Experiment(
    "recovery",
    SETTING,
    {"top_p": ARMS["top_p"]}
    # Without a recovery the harm is done by these steps.
    | {name: f"{own} train.steps={60 if name == 'unfiltered' else 30}" for name, own in _CAUSES.items()}
    | {f"{name}_recover": f"{own} collapse.alarm=recover checkpoint.every=5" for name, own in _CAUSES.items()},
    range(300, 306),
    "rollout.save_every=0",
)
# It teaches the replies' form, and nothing of the way.
WALKING_SFT = "env.name=bench.study.precision:Aimless train.steps=40 train.lr=2e-3 train.lr_warmup=10 eval.every=0"
PRECISION = Experiment(
    "precision",
    "quickstart",
    {dtype: f"model.dtype={dtype}" for dtype in ("float32", "bfloat16")},
    REPORTED_SEEDS[:6],
    "train.steps=64 train.lr=4e-4 eval.every=4 collapse.every=0 rollout.save_every=0",
    model="walking_warm_start/model",
)
