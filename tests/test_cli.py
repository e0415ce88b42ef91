import os
import re
import shutil
import subprocess
import sys
import tomllib
from inspect import signature
from itertools import product
from pathlib import Path

import pytest
import yaml
from transformers import T5Config

from fastragen.cli.program import main
from fastragen.config import other_trainers
from fastragen.config.loading import dump_config, load_config, preset_names
from fastragen.config.schema import Config, EnvConfig
from fastragen.envs.adapters.trl import TrlEnvironment
from fastragen.envs.dataset import DatasetTask
from fastragen.envs.task import common_options
from fastragen.envs.task.registry import load_task
from fastragen.errors import _EXTRAS
from tests.support.helpers import ROOT, read_lines
from tests.support.readme import readme_commands
from tests.support.synthetic import Lottery

MINIMAL = "model: {name: some/model}\nenv: {name: navigate}\n"
OWN_TASK = """
from dataclasses import dataclass

@dataclass
class Echo:
    word: str

    def reset(self, *, seed, options):
        return self.word, {}

    def step(self, action):
        return self.word, len(action), False, False, {}
"""


class OldStyle:
    def reset(self):
        return ""

    def step(self, action):
        return "", 0, True, {}


class Particular(Lottery):
    def __init__(self, words):
        self.words, self.max_actions, self.blocking = words, 3, True

    def close(self):
        self.connection.close()  # which only reset would have opened


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def refusal(capsys, monkeypatch):
    """The message with which a command is refused, before any weights load or anything is written."""
    monkeypatch.setattr("fastragen.model.io.loading.open_weights", lambda *_, **__: pytest.fail("a model was loaded"))

    def run(*arguments):
        assert main(arguments) == 2
        assert not Path("runs").exists()
        return capsys.readouterr().err

    return run


@pytest.mark.slow
def test_the_readmes_commands_run_from_any_folder(tiny_model):
    small = f" model.name={tiny_model} train.steps=2 eval.episodes=4 filter.strategy=none"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(readme_commands() + small, shell=True, check=True, env=os.environ | {"PATH": path})
    assert [row.get("train/updates") for row in read_lines("runs/quickstart/metrics.jsonl")] == [None, 2, 2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "Unknown key train.stpes. Did you mean 'steps'?"),
        ("rolout.prompts=3", "Did you mean 'rollout'?"),
        ("algorithm.adv_estimator=grpo", "For another trainer's algorithm.adv_estimator, use algorithm.name."),
        ("+actor_rollout_ref.rollout.n=4", "use rollout.group_size"),
        ("rollout.n=4", "use rollout.group_size"),
        ("train.ppo_mini_batch_size=4", "use train.mini_batch"),
        ("critic.optim.lr=1e-5", "use critic.lr"),
        ("trainer={test_freq: 1, save_freq: 2}", "use eval.every. For another trainer's trainer.save_freq, use checkp"),
        ("data.train_files=a.parquet", "For another trainer's data.train_files, use env.data."),
        ("data={train_batch_size: 8, max_response_length: 9}", "use rollout.prompts. For another trainer's data.max_r"),
        ("data=chats.jsonl", "It belongs under sft:"),
        ("beta=0.1", "For another trainer's beta, use algorithm.kl_coef."),
        ("train.gradient_accumulation_steps=2", "use train.mini_batch"),
        ("actor_rollout_ref.actor.ppo_epochs=2", "ppo_epochs has no counterpart: each batch of rollouts is trained on"),
        ("actor_rollout_ref.model.mtp.num_speculative_tokens=3", "use rollout.drafts"),
        ("actor_rollout_ref.rollout.engine_kwargs.vllm.speculative_config.method=ngram", "Use rollout.drafts"),
        ("lr=1e-5", "It belongs under train:"),
        ("rollout.min_p=0.1", "Use rollout.top_p or rollout.top_k."),
        ("actor_rollout_ref.rollout.top_p=0.9", "Use rollout.top_p.\n"),
        ("rollout.top_k=-1", "or null for all tokens"),
        ("top_k=9", "Use rollout.top_k.\n"),
        ("actor_rollout_ref.rollout.val_kwargs.top_p=0.9", "use eval.top_p."),
        ("actor_rollout_ref.rollout.val_kwargs.n=4", "use eval.samples"),
        ("eval.group_size=4", "Unknown key eval.group_size. Use eval.samples"),
        ("critic.learning_rate=1", "Unknown key critic.learning_rate. Use critic.lr."),
        ("eval={samples: 4, temperature: 0}", "Raise eval.temperature, or set eval.samples=1"),
        ("reward.custom_reward_function.path=a.py", "use env.reward."),
        ("custom_reward_function.path=a.py", "use env.reward."),
        ("reward.reward_model.model_path=judge", "Unknown key reward. Choose from"),
        ("data.shuffle=false", "Unknown key data. Choose from"),
        ("train.steps=many", "train.steps is 'many', but it should be a valid integer"),
        ("train.steps=2.5", "valid integer"),
        ("train.steps=0", "greater than or equal to 1"),
        ("train.lr=.nan", "finite"),
        ("eval.every=off", "a number is needed"),
        ("model=gpt2", "as in `model: {name: ...}`"),
        ("seed.x=1", "seed holds 0, not keys"),
        ("train.steps", "Write key.path=value"),
        ("version=2", "newer fastragen"),
        ("algorithm.name=dpo", "should be 'grpo', 'ppo'"),
        ("filter.strategy=top_k_abs", "number of groups"),
        ("rollout.group_size=1", "Raise rollout.group_size to 2 or more, or set filter.strategy=none"),
        ("rollout.think_budget=5", "raise rollout.max_tokens"),
        ("rollout.max_context=4096", "context is 2048"),
        ("env.name=sokobn", "Did you mean 'sokoban'?"),
        ("env.sise=4", "Unknown key env.sise. Did you mean 'size'?"),
        ("env.size=big", "env.size is 'big'"),
        ("env.distance=40", "Raise env.size"),
        ("env.name=math", "env.data is missing"),
        ("env={name: math, data: data/missing.jsonl}", "no data file"),
        ("env.name=missing.py:Task", "no file"),
        ("env.name=no_such_module:Task", "No module named"),
        ("env.name=tests.support.synthetic:Lotery", "Did you mean 'Lottery'?"),
        ("env.name=pathlib:Path", "reset and step"),
        ("model.name=./missing", "cannot find a model"),
        ("model.name=.", "cannot find a model"),
        ("rollout.tensor_parallel=2", "needs vLLM"),
        ("env.name=tests.test_cli:OldStyle", "must define reset(self, *, seed, options)"),
        ("model.device=cuda", "sees no GPU"),
        (f"output_dir={__file__}/run", "not a folder"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_fix(override, message, refusal, tiny_model):
    assert message in refusal("train", "quickstart", f"model.name={tiny_model}", override)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must hold keys"),
        (b"env: {name: navigate}", "Set model.name"),
        (MINIMAL.encode() + b"train:\n\tsteps: 3", "line 4 is not valid YAML"),
        (MINIMAL.encode() + b"seed: 1\nseed: 2", "already set on line 3"),
        (MINIMAL.encode() + b"# caf\xe9", "line 3, is not valid UTF-8"),
        (MINIMAL.encode() + b"seed: !!python/name:os.system", "not valid YAML"),
    ],
)
def test_a_bad_file(content, message, refusal):
    Path("config.yaml").write_bytes(content)
    assert message in refusal("train", "config.yaml")


def test_missing_things(refusal, tiny_model):
    assert "no config file or preset named 'config.yaml'" in refusal("train", "config.yaml")
    assert "Did you mean 'quickstart'?" in refusal("init", "quikstart")
    T5Config().save_pretrained("t5")
    assert "causal language model" in refusal("train", "quickstart", "model.name=t5")
    shutil.copytree(tiny_model, "bare", ignore=shutil.ignore_patterns("tokenizer*", "chat*"))
    assert "tokenizer" in refusal("train", "quickstart", "model.name=bare")


def test_a_run_is_never_overwritten(refusal):
    Path("old").mkdir()
    Path("old/metrics.jsonl").write_text("precious")
    assert "already holds a run" in refusal("train", "quickstart", "output_dir=old")
    assert [path.read_text() for path in Path("old").iterdir()] == ["precious"]


def test_a_copied_run_does_not_resume_the_original(refusal):
    Path("copy").mkdir()
    Path("copy/metrics.jsonl").touch()
    Path("copy/config.yaml").write_text(MINIMAL + "output_dir: original")
    assert "Add output_dir=copy" in refusal("train", "copy/config.yaml", "--resume")
    assert main(["train", "copy/config.yaml", "--resume", "--dry-run", "output_dir=copy"]) == 0


def test_a_folder_in_place_of_a_config(refusal):
    Path("run/model").mkdir(parents=True)
    Path("run/config.yaml").touch()
    assert "run/config.yaml" in refusal("eval", "run")
    assert "model.name=run/model" in refusal("eval", "run/model")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(encoding, newline):
    text = "model: {name: m}\nenv: {name: a:B, rate: 5e-3}\ntrain:\n  lr: 1e-6  # é\nfilter:\noutput_dir: '1e3'\n"
    Path("config.yaml").write_bytes(text.replace("\n", newline).encode(encoding))
    config = load_config("config.yaml", ["algorithm.kl_coef=2E-3"])
    assert (config.train.lr, config.env.rate, config.algorithm.kl_coef, config.output_dir) == (1e-6, 5e-3, 2e-3, "1e3")
    Path("again.yaml").write_text(dump_config(config))
    assert load_config("again.yaml") == config


@pytest.mark.parametrize("preset", preset_names()[:6])
def test_a_dry_run_prints_the_resolved_config_without_torch(preset):
    script = "import sys; from fastragen.cli.program import main; sys.modules['torch'] = None; sys.exit(main())"
    command = [sys.executable, "-c", script, "train", preset, "seed=3", "--dry-run", "train.steps=7"]
    resolved = yaml.safe_load(subprocess.run(command, check=True, capture_output=True).stdout)
    assert (resolved["seed"], resolved["train"]["steps"], resolved["algorithm"]["clip_high"]) == (3, 7, 0.28)
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["own_task.py:Echo", "own_task:Echo"])
def test_a_task_of_ones_own(name, tiny_model):
    Path("own_task.py").write_text(OWN_TASK)
    small = [f"model.name={tiny_model}", "train.steps=1", "eval.every=0", "rollout.prompts=2"]
    assert main(["train", "quickstart", f"env.name={name}", "env.word='[/bold]{{ 7*7 }}'", *small]) == 0
    assert read_lines("runs/quickstart/metrics.jsonl")[0]["train/updates"] == 1
    episode = read_lines("runs/quickstart/rollouts/train_000001.jsonl")[0]
    assert episode["turns"][0]["observation"] == "[/bold]{{ 7*7 }}"


def test_a_tasks_instance_is_asked_for_its_settings_and_owns_its_options():
    task = load_task(EnvConfig(name="tests.test_cli:Particular", words=["a"]))
    task.make().words.pop()
    assert (task.max_actions, task.blocking, task.make().words) == (3, True, ["a"])


def test_overrides_mean_what_they_say():
    config = load_config("quickstart", ["output_dir=1.10", "train.steps=0100", "env.since=2025-12-25", "env.at=1:30"])
    assert (config.output_dir, config.train.steps, config.env.since, config.env.at) == (
        "1.10",
        100,
        "2025-12-25",
        "1:30",
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rollout.group_size=1 filter.strategy=none", "every advantage is 0"),
        ("critic.lr=1e-4", "critic.lr has no effect without algorithm.name=ppo"),
        ("algorithm.name=rloo algorithm.lam=0.9", "the one with a critic"),
        ("algorithm.name=ppo critic.warmup=8", "the policy would never be trained"),
        ("algorithm.name=dapo algorithm.kl_coef=0.1", "dapo has no KL term"),
        ("algorithm.name=dapo filter.include_zero=true", "dapo drops the groups"),
        ("algorithm.max_resamples=1", "without algorithm.name=dapo"),
        ("algorithm.kl_in=reward", "kl_coef above 0"),
        ("algorithm.turn_gamma=0.5", "algorithm.credit=turn"),
        ("lora.export=merged", "without a lora.rank"),
        ("filter.metric=reward", "can be negative"),
        ("filter.strategy=min_p filter.keep=smallest", "cannot keep the smallest"),
        ("filter.strategy=none filter.keep=smallest", "other than none"),
        ("filter.value=90", "such as 0.9, not 90"),
        ("gradients.buckets=2", "gradients.every above 0"),
        ("env.name=mixture env.tasks.mixture=", "a mixture itself"),
        ("filter.soft_weights=true", "takes the place of dropping"),
        ("filter.extremes=4", "are all of them"),
        ("filter.skip=0.25", "top_k or top_k_abs"),
        ("filter.strategy=top_k filter.skip=0.25", "cannot pass 1"),
        ("filter.strategy=top_k_abs filter.value=2 filter.skip=0.5", "whole number"),
        ("rollout.think=false collapse.every=2", "no reasoning whose MI"),
        ("rollout.think_budget=2 rollout.think=false", "no reasoning to budget"),
        ("gradients.every=5 rollout.prompts=4", "needs a group for each"),
        ("env.name=mixture", "env.tasks is missing"),
        ("env.name=mixture env.tasks.sokoban.sise=5", "Unknown key env.tasks.sokoban.sise"),
        ("env.name=mixture env.tasks.sokoban= env.weights.sokobn=2", "Did you mean 'sokoban'?"),
        ("env.name=mixture env.tasks.sokoban= env.size=2", "Unknown key env.size"),
    ],
)
def test_options_that_make_no_sense_together_are_refused_on_loading(overrides, message, refusal):
    assert message in refusal("train", "quickstart", "--dry-run", *overrides.split())


def test_tasks_that_the_settings_would_not_serve(refusal):
    Path("sums.csv").write_text("question,answer\n1+1,2\n2+2,4\n")
    assert "first turn only" in refusal(
        "train", "quickstart", "env={name: math, data: sums.csv}", "rollout.context_turns=1"
    )
    assert "too few" in refusal(
        "train", "quickstart", "env={name: mixture, tasks: {navigate:, sokoban:}}", "eval.episodes=1"
    )


def test_every_key_that_is_offered_for_another_trainers_exists():
    keys = re.findall(r"[a-z_]+\.[a-z_]+", " ".join(other_trainers._OURS.values()))
    config = load_config("quickstart")
    for section, key in (key.split(".") for key in keys):
        assert key in (
            {
                *signature(DatasetTask).parameters,
                *signature(TrlEnvironment).parameters,
                *common_options.NAMES,
                "name",
                "weights",
            }
            if section == "env"
            else vars(vars(config)[section])
        )


def test_an_override_that_turns_reasoning_off_wins_over_the_files_settings_for_it():
    config = load_config("quickstart", ["rollout.think=false"])
    assert (config.rollout.think_budget, config.collapse.every, config.collapse.samples) == (None, 0, 16)
    assert Config(model={"name": "m"}, env={"name": "e"}, rollout={"think": False}).collapse.every == 0


@pytest.mark.parametrize(
    ("overrides", "env"),
    [
        ("env.name=countdown", {"name": "countdown"}),
        ("env.name=frozen_lake", {"name": "frozen_lake", "size": 6, "view": "both"}),
        ("env.name=mixture env.tasks.navigate=", {"name": "mixture", "tasks": {"navigate": None}}),
    ],
)
def test_another_task_keeps_only_those_of_the_files_options_that_it_takes(overrides, env, capsys):
    assert main(["train", "sokoban", "--dry-run", *overrides.split()]) == 0
    output = capsys.readouterr()
    assert yaml.safe_load(output.out)["env"] == env
    assert "does not take the config's" in output.err


def test_ragens_spellings_of_the_lora_defaults():
    assert load_config("quickstart", ["lora.rank=0", "lora.targets=all-linear"]) == load_config("quickstart")


def test_a_preset_for_each_task_and_algorithm():
    for task, algorithm in product(("sokoban", "frozen_lake", "math"), ("ppo", "grpo", "dr_grpo", "dapo", "rloo")):
        name = f"{task}-{algorithm}"
        assert load_config(name) == load_config(task, [f"algorithm.name={algorithm}", f"output_dir=runs/{name}"])


@pytest.mark.slow
@pytest.mark.parametrize(("installed", "is_blamed"), [("5.9.0", True), ("5.16.0.dev0", False)])
def test_a_crash_names_a_downgraded_transformers(installed, is_blamed, tmp_path):
    package = tmp_path / "site/transformers"
    metadata = package.with_name(f"transformers-{installed}.dist-info")
    for folder in (package, metadata):
        folder.mkdir(parents=True)
    (package / "__init__.py").write_text("raise ValueError('It does not import.')")
    (metadata / "METADATA").write_text(f"Name: transformers\nVersion: {installed}\n")
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    crash = subprocess.run(
        [sys.executable, "-m", "fastragen", "doctor"], env=environment, capture_output=True, text=True
    )
    (needed,) = re.findall(r'"(transformers>=.*)"', (ROOT / "pyproject.toml").read_text())
    assert "It does not import." in crash.stderr
    assert (f"Run `pip install '{needed}'`" in crash.stderr) == is_blamed


def test_a_note_is_said_once_although_a_task_sets_up_logging(tmp_path):
    (tmp_path / "task.py").write_text(
        "import logging\nlogging.basicConfig()\nlogging.getLogger('fastragen.envs').warning('Mind this.')\n"
        "class Task:\n    def reset(self): ...\n    def step(self): ...\n"
    )
    command = ["train", "quickstart", f"env.name={tmp_path}/task.py:Task", "--dry-run"]
    said = subprocess.run([sys.executable, "-m", "fastragen", *command], capture_output=True, text=True, check=True)
    assert said.stderr == "note: Mind this.\n"


def test_a_missing_option_names_the_task_as_the_config_does(capsys):
    Path("score.py").write_text("def score(completions, **columns): ...")
    assert main(["train", "quickstart", "env={name: dataset, reward: 'score.py:score'}"]) == 2
    assert "env.data is missing, and the task dataset needs it." in capsys.readouterr().err


def test_the_report_names_its_extra_if_that_is_missing(refusal, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "plotly", None)
    monkeypatch.delitem(sys.modules, "fastragen.cli.report.page", raising=False)
    assert "pip install plotly" in refusal("report", str(tmp_path))


def test_the_advice_for_a_missing_extra_names_all_its_packages():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, advice in _EXTRAS.items():
        assert all(re.match(r"[\w-]+", requirement)[0] in advice for requirement in extras[extra]), extra
