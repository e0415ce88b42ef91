"""The manual against the product."""

import re
import shlex

import pytest

from fastragen.config.loading import load_config
from fastragen.config.schema import Config
from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.registry import find_task
from fastragen.rollout.summary import summarize
from tests.support.chat import END, call, is_five, play_chat
from tests.support.helpers import ROOT, write_rows
from tests.support.model_table import model_table
from tests.support.synthetic import Lottery
from tests.support.training import train
from tests.support.vision import noise, vision_folder

KEYS = [
    f"{name}.{key}".rstrip(".")
    for name, field in Config.model_fields.items()
    for key in getattr(field.annotation, "model_fields", [""])
]
PAPER = (ROOT / "docs/guides/paper.md").read_text()


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples/README.md"]
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


@pytest.mark.parametrize("page", ["docs/internals.md", "CONTRIBUTING.md"])
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("fastragen", "kernels", "tests", "bench")
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([a-z_/]+\.py)`", (ROOT / page).read_text())
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_key_is_described():
    text = (ROOT / "docs/reference/config.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in text] == []


@pytest.mark.slow
def test_the_table_of_models_is_the_generated_one():
    assert model_table() in (ROOT / "docs/reference/models.md").read_text()


class Measured(Lottery):
    def reset(self, *, seed, options):
        return [noise(0), super().reset(seed=seed, options=options)[0]], {"metrics": {"NAME": 1}}


def NAME() -> None:
    """A tool."""


def measured_loss(logprobs):
    return -logprobs, {"NAME": 1, "clip_fraction": 0}


def test_every_logged_metric_is_explained_and_no_other(make_config, tiny_model, tmp_path, tmp_path_factory):
    rows = train(
        make_config(
            model={"name": vision_folder(tmp_path_factory, "qwen3_vl")},
            env={"name": "mixture", "tasks": {"TASK": {"name": Measured, "reward": {"NAME": is_five}}}},
            rollout={"staleness": 1},
            algorithm={"name": "ppo", "kl_coef": 0.1, "loss": measured_loss},
            gradients={"every": 1, "buckets": 2},
            collapse={"every": 1, "window": 2},
            eval={"every": 1, "samples": 2},
        )
    )
    rows += train(make_config(filter={"screen": True, "pilots": 2}, train={"steps": 1}, output_dir=str(tmp_path / "b")))
    prompts = {"name": "dataset", "data": write_rows(tmp_path, [{"prompt": str(n)} for n in range(40)])}
    taught = {"teacher": {"name": tiny_model}, "env": prompts, "train": {"steps": 1}, "eval": {"every": 1}}
    rows += train(make_config(**taught, output_dir=str(tmp_path / "c")))
    calling = play_chat([call("NAME") + END], {"tools": NAME, "reward": {"NAME": is_five}}, max_turns=2)
    calling[0].turns[0].shared = calling[0].turns[1].shared = 0  # as in an agent's episode
    rows += [summarize(calling, split) for split in ("train", "val")]
    documented = set()
    for section in (ROOT / "docs/reference/metrics.md").read_text().split("\n## ")[1:]:
        prefixes = re.findall(r"`(\w+/)`", section.partition("| Key |")[0]) or [""]
        for keys in re.findall(r"^\| (`.*?) \| [^|]+ \|", section.partition("| Key |")[2], re.M):
            documented |= {prefix + key for prefix in prefixes for key in re.findall("`(.*?)`", keys)}
    logged = {re.sub(r"(?<=[/@])\d+", "N", key).replace("TASK/", "") for row in rows for key in row}
    assert logged - documented == {"step", "version"}
    assert documented - logged == {"val/kept_episodes"}


@pytest.mark.parametrize("command", re.findall(r"^\| (?:Table|Figure).*$", PAPER, re.M), ids=lambda row: row[2:12])
def test_the_papers_commands_load(command):
    runs = re.findall(r"`([\w-]+)(.*?)`", command.split(" | ")[1])
    assert runs
    for preset, overrides in runs:
        for extra in [
            "",
            *["filter.strategy=none"] * ("unfiltered" in command.lower()),
            *re.findall(r"`([\w.]+=.*?)`", command),
        ]:
            config = load_config(preset, shlex.split(f"{overrides} {extra}"))
            Mixture(config.env).each(find_task)


def test_the_paper_page_covers_every_experiment_and_names_real_keys():
    covered = re.findall(r"(Table|Figure) (\d+)", " ".join(re.findall(r"^\| (.*?) \|", PAPER, re.M)))
    experiments = {"Table": range(4, 10), "Figure": [3, *range(5, 15)]}  # the others are diagrams and definitions
    assert set(covered) == {(kind, str(number)) for kind, numbers in experiments.items() for number in numbers}
    ours = " ".join(
        line.split(" | ")[1] for line in PAPER.partition("## RAGEN's keys")[2].splitlines() if " | " in line
    )
    named = set(re.findall(r"`([a-z_]+\.[a-z_]+)", ours))
    assert len(named) > 30
    assert named - set(KEYS) == {"env.tasks", "env.weights"}


@pytest.mark.parametrize(
    "text", re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/from-trl-or-verl.md").read_text(), re.S)
)
def test_the_configs_beside_trls_and_verls_load(text, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    assert load_config(str(tmp_path / "config.yaml")).env.name == "dataset"
