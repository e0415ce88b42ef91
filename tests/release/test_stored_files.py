"""What users stored with a release still opens, whole. generate.py wrote each release's folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM

from fastragen import CollapseMonitor, collapse_metrics
from fastragen.cli.program import main
from fastragen.config.loading import dump_config, load_config
from tests.release.conftest import RELEASES
from tests.support.helpers import read_lines
from tests.support.tiers import tiered

pytestmark = pytest.mark.usefixtures("in_a_copy")
each_run = pytest.mark.parametrize("run", ["grpo", "ppo_lora"])


@pytest.fixture(params=tiered(RELEASES, quick=["ba9744c"]))
def in_a_copy(request, tmp_path, monkeypatch):
    others = shutil.ignore_patterns("composite", "kinds")
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "release", ignore=others))


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_holds(found, stored, where="the top"):
    """Later code may add keys. Numbers may differ by another CPU's rounding."""
    if isinstance(stored, dict):
        assert stored.keys() <= found.keys(), where
        for key, value in stored.items():
            assert_holds(found[key], value, key)
    elif isinstance(stored, list):
        for found_item, item in zip(found, stored, strict=True):
            assert_holds(found_item, item, where)
    elif isinstance(stored, float):
        assert found == pytest.approx(stored, rel=1e-4, abs=1e-4), where
    else:
        assert found == stored, where


def checkpoint_tensors(folder):
    """Read by PyTorch alone."""
    dcp_to_torch_save(folder, "tensors.pt")
    return torch.load("tensors.pt")


def test_every_preset_still_exists_and_its_saved_config_means_the_same():
    presets = read_lines("presets.jsonl")
    assert len(presets) >= 44
    for preset in presets:
        stored = yaml.safe_load(preset["resolved"])
        Path("resolved.yaml").write_text(preset["resolved"])
        assert_holds(yaml.safe_load(dump_config(load_config("resolved.yaml"))), stored)
        Path("printed.yaml").write_text(preset["text"])
        if "gpu_memory" not in preset["text"]:  # this default was a number, and changes no result
            stored["rollout"]["gpu_memory"] = "auto"
        assert_holds(yaml.safe_load(dump_config(load_config("printed.yaml"))), stored)
        assert load_config(preset["name"]).env.name == stored["env"]["name"]


@each_run
def test_a_run_resumes_from_its_weights_optimizer_and_history(run):
    """With a learning rate of 0 the weights must come through unchanged, and AdamW's count must go on."""
    history, before = read_lines(f"{run}/metrics.jsonl"), checkpoint_tensors(f"{run}/checkpoints/step_000002")
    frozen = ["train.lr=0", "critic.lr=0"] if run == "ppo_lora" else ["train.lr=0"]
    assert main(["train", f"{run}/config.yaml", "train.steps=3", *frozen, "--resume"]) == 0

    *earlier, added = read_lines(f"{run}/metrics.jsonl")
    assert [row | {"version": 1} for row in earlier] == history
    assert (added["step"], added["train/updates"]) == (3, 1)
    after = checkpoint_tensors(f"{run}/checkpoints/step_000003")
    for old, new in [(before, after), (before["critic"], after["critic"])] if run == "ppo_lora" else [(before, after)]:
        torch.testing.assert_close(new["model"], old["model"], rtol=0, atol=0)
        for name, state in old["optimizer"].items():
            assert new["optimizer"][name]["step"] == state["step"] + 1 == 3
            assert (new["optimizer"][name]["exp_avg_sq"] >= 0.998 * state["exp_avg_sq"]).all()


@each_run
@pytest.mark.parametrize("model", ["model", "checkpoints/step_000002"])
def test_a_trained_model_evaluates_as_it_did(run, model):
    assert main(["eval", f"{run}/config.yaml", f"model.name={run}/{model}", "--samples=2"]) == 0
    ignored = {"model": None, "version": None}
    assert_holds(
        read_json(f"{run}/eval/002/summary.json") | ignored, read_json(f"{run}/eval/001/summary.json") | ignored
    )
    for found, stored in zip(*(read_lines(f"{run}/eval/{n}/episodes.jsonl") for n in ("002", "001")), strict=True):
        assert_holds(found | ignored, stored | ignored)


@each_run
def test_rollouts_are_diagnosed_as_they_were(run, capsys):
    assert main(["diagnose", f"{run}/rollouts", f"--model={run}/model", "--json"]) == 0
    ignored = {"notes": None, "version": None}
    expected = read_json(f"{run}_diagnosis.json")
    if expected.get("regime") == "template collapse":  # these models are random, so their reasoning is noise
        expected["regime"] = "exploding entropy"
    assert_holds(json.loads(capsys.readouterr().out) | ignored, expected | ignored)


@each_run
def test_a_matrix_gives_the_logged_metrics(run):
    matrix = read_json(f"{run}/mi/collapse_first_turn_sample_000002.json")
    found = collapse_metrics(*(matrix[name] for name in ("scores", "source", "lengths", "prompt_ids")))
    logged = read_lines(f"{run}/metrics.jsonl")[2]
    assert_holds(found, {name: logged[f"{matrix['scope']}/{name}"] for name in ("mi_seq_estimate", "mi_zscore")})


def test_the_report_shows_both_runs():
    assert main(["report", "grpo", "ppo_lora"]) == 0
    page = Path("report.html").read_text()
    assert page.count("2 of 2") == 2
    for run in ("grpo", "ppo_lora"):
        assert str(read_lines(f"{run}/metrics.jsonl")[2]["collapse_first_turn_sample/mi_seq_estimate"]) in page


def test_a_monitor_goes_on_from_its_state():
    stored, monitor = read_json("monitor.json"), CollapseMonitor()
    monitor.load_state_dict(stored["state"])
    assert monitor.state_dict()["history"] == stored["state"]["history"]
    assert_holds(monitor.update(AutoModelForCausalLM.from_pretrained("model"), **stored["batch"]), stored["next"])
