import json
import random
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
import torch

from fastragen.cli.program import main
from fastragen.config.loading import dump_config
from fastragen.evaluation import interval
from fastragen.rollout.driver import Driver
from fastragen.rollout.summary import pass_at
from tests.support.helpers import read_lines, write_rows
from tests.support.training import train


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    return result, read_lines(Path(result["folder"]) / "episodes.jsonl")


@pytest.mark.parametrize("rank", [None, 4])
def test_a_model_an_adapter_and_a_checkpoint_repeat_their_validation(rank, make_config, capsys):
    config = make_config(lora={"rank": rank}, train={"lr": 0.02}, eval={"every": 1}, checkpoint={"every": 1})
    rows, run = train(config), Path(config.output_dir)
    tokens = []
    for step, model in enumerate([config.model.name, run / "checkpoints/step_000001", run / "model"]):
        result, episodes = evaluate(capsys, run / "config.yaml", f"model.name={model}")
        tokens.append([episode["tokens"] for episode in episodes])
        assert tokens[-1] == [episode["tokens"] for episode in read_lines(run / f"rollouts/val_{step:06d}.jsonl")]
        assert result["success"] == rows[step]["val/success"]
    assert tokens[0] != tokens[1] != tokens[2]
    assert sorted(path.name for path in (run / "eval").iterdir()) == ["001", "002", "003"]
    assert main(["eval", str(run / "config.yaml"), f"model.name={run}"]) == 2
    assert "is a run's folder" in capsys.readouterr().err


def test_in_bf16_a_model_is_held_once_and_in_bf16(make_config, tmp_path, capsys, monkeypatch):
    """In fp32, with a copy for the engine, the `sokoban-24gb` preset could be trained but not evaluated."""
    held, play = {}, Driver.play

    def watching(driver, *arguments):
        with driver.engine.loaded():
            for model in (driver.engine.decoder.model, driver.engine.weights.func.__self__.model):
                held.update({parameter.data_ptr(): parameter.dtype for parameter in model.parameters()})
            assert len(held) == len(list(model.parameters()))
            return play(driver, *arguments)

    monkeypatch.setattr(Driver, "play", watching)
    (tmp_path / "c.yaml").write_text(dump_config(make_config(model={"dtype": "bfloat16"}, lora={"rank": 4})))
    assert evaluate(capsys, tmp_path / "c.yaml")[0]["tasks"] == 4
    assert set(held.values()) == {torch.bfloat16}


def test_pass_at_k_is_the_share_of_subsets_with_a_success(make_config, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(dump_config(make_config(eval={"episodes": 6, "temperature": 1})))
    result, episodes = evaluate(capsys, tmp_path / "c.yaml", "--samples", 5)
    groups = [[episode["success"] for episode in episodes if episode["seed"] == seed] for seed in range(6)]
    for k in (1, 2, 4, 5):
        assert result[f"pass@{k}"] == pytest.approx(fmean(any(some) for own in groups for some in combinations(own, k)))
    assert 0 < result["success_interval"][0] < result["success"] < result["pass@5"]
    assert pass_at(2, 4, 1) == 0.5


def test_an_output_dir_that_cannot_be_written_is_refused(tiny_model, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["eval", "sokoban", f"model.name={tiny_model}", f"output_dir={tmp_path}/file/run"]) == 2
    assert "not a writable folder" in capsys.readouterr().err


def test_a_small_data_set_is_not_repeated(make_config, tmp_path, capsys):
    data = write_rows(tmp_path, [{"nums": [1, n], "target": n} for n in range(20)])
    (tmp_path / "c.yaml").write_text(dump_config(make_config(env={"name": "countdown", "data": data})))
    assert evaluate(capsys, tmp_path / "c.yaml")[0]["tasks"] == 2


def test_the_interval_is_wilsons_and_allows_for_attempts_that_agree():
    assert interval([1] * 81 + [0] * 182, 1) == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe 1998
    assert interval([0] * 20, 1) == pytest.approx([0, 0.1611], abs=1e-4)
    rng, covered = random.Random(0), 0
    for _ in range(400):
        chances = [rng.betavariate(0.3, 0.7) for _ in range(50)]
        low, high = interval([fmean(rng.random() < chance for _ in range(8)) for chance in chances], 8)
        covered += low <= 0.3 <= high
    assert 0.92 <= covered / 400 <= 0.98


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    assert "kernels        torch, and they agree with float64" in capsys.readouterr().out
