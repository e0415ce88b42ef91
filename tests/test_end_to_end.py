"""With a pretrained model, and from a clean install."""

import os
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from fastragen.config.loading import load_config
from fastragen.rollout.formats.tags import tag_template
from tests.support import tutorial
from tests.support.helpers import ROOT, read_lines
from tests.support.monitoring import example
from tests.support.readme import readme_commands
from tests.support.synthetic import random_model, save_model
from tests.support.tiers import exhaustive_case
from tests.support.training import assert_really_trained, train

pytestmark = pytest.mark.slow
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

KERNELS_ALONE = """
from importlib.util import find_spec
assert not any(map(find_spec, ["transformers", "fastragen"]))
{example}
assert query.grad.abs().sum() > 0
"""


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def test_installed_from_git_or_a_wheel_the_quickstart_and_the_tutorial_work(tmp_path, tiny_model):
    source, venv, work = (tmp_path / name for name in ("source", "venv", "work"))
    files = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).exists(), files.splitlines()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        run("git", *command, cwd=source)
    run(sys.executable, "-m", "venv", venv)
    work.mkdir()
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    as_a_user = {"cwd": work, "env": clean | {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}}

    install = venv / "bin/pip", "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt"
    run(*install, f"git+file://{source}#subdirectory=kernels", **as_a_user)
    run("python", "-c", KERNELS_ALONE.format(example=example("TreePlan(")), **as_a_user)
    run("pip", "uninstall", "-qy", "fastragen-kernels", **as_a_user)

    run(*install, f"git+file://{source}", **as_a_user)
    # The tutorial begins with the README's commands, so one run of the quickstart checks both.
    assert " && ".join(tutorial.BLOCKS[0][1].splitlines()) == readme_commands()
    printed = tutorial.follow(tutorial.BLOCKS, source, work, as_a_user["env"])
    rows = read_lines(work / "runs/quickstart/metrics.jsonl")
    assert rows[-1]["val/success"] - rows[0]["val/success"] >= 0.4
    assert rows[-1]["train/turns"] >= 2
    assert "collapse_trajectory_sample/mi_estimate" in rows[-1]
    assert rows[-1]["val/success"] >= 0.8  # the tutorial says "near 100%"
    tutorial.assert_output_is_as_shown(tutorial.BLOCKS, printed)
    tutorial.assert_only_the_unfiltered_run_collapses(work)
    tutorial.assert_the_reports_are_as_described(work)

    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)  # the wheel is built from the sdist
    run(venv / "bin/pip", "install", "-q", "--force-reinstall", "--no-deps", *(tmp_path / "dist").glob("*.whl"))
    small = f"model.name={tiny_model}", "train.steps=1", "filter.strategy=none", "output_dir=wheel"
    run("fastragen", "train", "quickstart", *small, **as_a_user)
    assert read_lines(work / "wheel/metrics.jsonl")[1]["train/updates"] > 0


@pytest.mark.parametrize("model", ["tiny", exhaustive_case(SMOLLM)])
@pytest.mark.parametrize(
    ("task", "file"),
    [
        ("sokoban", None),
        ("frozen_lake", None),
        ("countdown", None),
        ("math", "gsm8k/train_1000.jsonl"),
        ("search", "hotpotqa/train_100.json"),
        ("webshop", "webshop"),
        ("code", "humaneval/HumanEval.jsonl.gz"),
    ],
)
def test_each_preset_trains(task, file, model, request, tmp_path):
    """Unfiltered: so small a model seldom earns a reward here, and then the entropy term makes the update."""
    if model == "tiny":  # its tokens are nearly bytes, so it needs a long context
        model = save_model(tmp_path / "tiny", random_model(max_position_embeddings=32768))
    overrides = [
        *(
            f"model.name={model}",
            f"output_dir={tmp_path / 'run'}",
            "filter.strategy=none",
            "eval.every=0",
            "collapse.samples=4",
        ),
        *("rollout.prompts=2", "rollout.group_size=4", "rollout.think_budget=6", "rollout.max_tokens=12"),
        *("rollout.max_turns=2", "train.steps=2", "train.lr=1e-5", "train.token_budget=1024", "checkpoint.every=0"),
    ]
    config = load_config(task, overrides + ([f"env.data={request.getfixturevalue('data') / file}"] if file else []))
    rows = train(config)
    assert_really_trained(config, rows)
    assert [(row["train/episodes"], row["train/failed_episodes"]) for row in rows] == [(8, 0)] * 2


def test_a_real_template_and_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    chat, reply = tag_template(tokenizer), " go</think><answer>up</answer>"
    tokens = chat.opening("Walk.", "Goal: up.") + tokenizer.encode(reply)
    tokens += chat.between(tokens[-1], "Goal: left.")
    turns = [("system", "Walk."), ("user", "Goal: up."), ("assistant", f"<think>{reply}"), ("user", "Goal: left.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert tokens == tokenizer.encode(text + "<think>")
    assert chat.between(9, "<|im_end|>").count(tokenizer.eos_token_id) == 2
