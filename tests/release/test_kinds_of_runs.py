"""Each kind of run that 1fbdb0a stored opens in every command, and resumes. generate_kinds.py wrote them."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastragen.cli.program import main
from tests.release.test_stored_files import assert_holds, checkpoint_tensors, read_json
from tests.support.helpers import read_lines
from tests.support.tiers import tiered

KINDS = ["chat", "tool", "agent", "image", "screened", "sft"]

pytestmark = pytest.mark.slow
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "1fbdb0a/kinds", tmp_path / "release"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@each_kind
def test_it_resumes_from_its_weights_and_history(kind, capsys):
    """With a learning rate of 0 the weights must come through unchanged. Its data must count as the same."""
    history, before = read_lines(f"{kind}/metrics.jsonl"), checkpoint_tensors(f"{kind}/checkpoints/step_000002")
    command = "sft" if kind == "sft" else "train"
    assert main([command, f"{kind}/config.yaml", "train.steps=3", "train.lr=0", "--resume"]) == 0
    *earlier, added = read_lines(f"{kind}/metrics.jsonl")
    assert (earlier, added["step"], added["train/failed_episodes"]) == (history, 3, 0)
    after = checkpoint_tensors(f"{kind}/checkpoints/step_000003")
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
    assert "has changed" not in capsys.readouterr().err


@each_kind
def test_its_episodes_are_shown(kind, capsys):
    assert main(["show", kind]) == 0
    count = len(read_lines(f"{kind}/rollouts/train_000002.jsonl"))
    shown = capsys.readouterr().out
    assert f"Shown: {count} of the {count} episodes" in shown
    assert ("add(a=4)" in shown) == (kind in ("tool", "sft"))


@pytest.mark.parametrize("kind", tiered(KINDS, quick=["image"]))
def test_it_is_exported(kind):
    assert main(["export", f"{kind}/checkpoints/step_000002", "exported"]) == 0
    exported, stored = (load_file(f"{folder}/model.safetensors") for folder in ("exported", f"{kind}/model"))
    torch.testing.assert_close(exported, stored, rtol=0, atol=0)
    assert main(["export", kind, "best"]) == 0


@pytest.mark.parametrize("kind", tiered(KINDS[:-1], quick=["tool", "image"]))
def test_it_is_diagnosed(kind, capsys):
    assert main(["diagnose", kind, f"--model={kind}/model", "--json"]) == 0
    stored = sum(len(read_lines(path)) for path in Path(kind).glob("rollouts/train_*.jsonl"))
    assert json.loads(capsys.readouterr().out)["rollouts"] == stored


def test_the_report_shows_them_all():
    assert main(["report", *KINDS]) == 0
    page = Path("report.html").read_text()
    assert page.count("<td>2 of 2</td>") == len(KINDS)
    assert "data:image/" in page.rpartition("const images")[2]


def test_an_evaluation_is_shown_and_its_config_repeats_it(capsys):
    assert main(["show", "chat/eval/001"]) == 0
    assert "Shown: 4 of the 4 episodes" in capsys.readouterr().out
    assert main(["eval", "chat/eval/001/config.yaml", "--samples=2"]) == 0
    found, stored = (read_json(f"chat/eval/{number}/summary.json") for number in ("002", "001"))
    assert found.keys() >= stored.keys()
    assert_holds(found, {key: stored[key] for key in ("version", "model", "tasks", "samples", "val/rewards/judge")})


def test_a_plan_has_every_field_that_it_had(capsys):
    def fields(values):
        return {key: fields(value) if isinstance(value, dict) else None for key, value in values.items()}

    assert main(["plan", "chat.yaml", "--gpus=2", "--gpu-memory=24", "--json"]) == 0
    assert_holds(fields(json.loads(capsys.readouterr().out)), fields(read_json("plan.json")))
