"""Ranks read their own shards from the files, and export a weight at a time."""

import os
from pathlib import Path

import pytest
import torch

from fastragen.config.loading import dump_config
from fastragen.distributed.world import World
from fastragen.model.io.saving import SafetensorsWriter
from fastragen.trainer import Trainer
from tests.support.jobs import results, run
from tests.support.loading_worker import tensors_in
from tests.support.published import (
    assert_same_bits,
    everything_in,
    from_pretrained,
    publish,
    publish_fp8,
    publish_mxfp4,
    tensors_of,
)
from tests.support.tiers import exhaustive_case, slow_case
from tests.support.training import train


def publish_in_small_files(folder):
    """The profiler counts all of a file as memory while it is mapped, however little of it is read."""
    model = from_pretrained(publish(folder, "mixtral", num_hidden_layers=12))
    (folder / "model.safetensors").unlink()
    model.bfloat16().save_pretrained(folder, max_shard_size=10_000)


PPO = {"algorithm": {"name": "ppo"}}
CASES = {
    "tied": (lambda folder: publish(folder, "qwen2"), PPO),
    "experts": (publish_in_small_files, {}),
    "composite": (lambda folder: publish(folder, "gemma4"), {}),
    "lora": (lambda folder: publish(folder, "qwen3_5_moe"), PPO | {"lora": {"rank": 3, "export": "merged"}}),
    "transposed": (lambda folder: publish(folder, "qwen3_vl_moe"), {}),
    "split": (lambda folder: publish(folder, "hrm_text"), {}),
    "mxfp4": (publish_mxfp4, {}),
    "fp8": (publish_fp8, {}),
}


@pytest.mark.parametrize(
    ("ranks", "shards", "names"),
    [
        slow_case(2, 2, ["tied", "experts", "composite", "lora"]),
        exhaustive_case(3, 3, list(CASES)),  # the third has none of four experts
        exhaustive_case(4, 2, ["tied", "experts"]),
    ],
    ids=["two", "uneven shards", "sharded and replicated"],
)
def test_ranks_hold_what_transformers_loads_and_none_holds_it_all(ranks, shards, names, make_config, tmp_path):
    (folder := tmp_path / "run").mkdir()
    configs = {}
    for name in names:
        publisher, changes = CASES[name]
        publisher(tmp_path / name)
        configs[name] = {"model": {"name": str(tmp_path / name)}, "output_dir": str(folder / name)} | changes
        sharded = make_config(**configs[name], parallel={"shard_size": shards})
        (folder / f"{name}.yaml").write_text(dump_config(sharded))
    run(make_config(), ranks=ranks, module=["tests.support.loading_worker"])

    for name in names:
        expected = everything_in(from_pretrained(tmp_path / name))
        alone = Trainer(make_config(**configs[name] | {"output_dir": str(tmp_path / "alone")}), World()).parts
        for rank in range(ranks):
            found = torch.load(folder / f"{name}.{rank}.pt")
            base = {key.replace(".base_layer", ""): t for key, t in found["policy"].items() if ".lora_" not in key}
            assert_same_bits(base, expected)
            assert_same_bits(found["policy"], tensors_in(alone.policy))  # adapters start as they do on one rank
            if alone.critic:
                assert_same_bits(found["critic"], tensors_in(alone.critic))
        assert_same_bits(everything_in(from_pretrained(folder / name)), expected)

    stored = tensors_of(tmp_path / "experts").values()
    in_files, in_fp32 = sum(tensor.nbytes for tensor in stored), sum(4 * tensor.numel() for tensor in stored)
    found = [torch.load(folder / f"experts.{rank}.pt") for rank in range(ranks)]
    assert sum(each["bytes read"] for each in found) == in_files * ranks // shards
    for each in found:
        assert each["bytes read"] <= in_files / 2
        assert each["loading"] < 0.6 * in_fp32  # its half, and the rows on their way there
        assert each["export"] < 0.25 * in_fp32


@pytest.mark.parametrize(
    "changes", [exhaustive_case({}), slow_case({"lora": {"rank": 3, "export": "merged"}})], ids=["all", "lora"]
)
def test_two_ranks_train_a_composite_as_one_does(changes, make_config, tmp_path):
    settings = PPO | changes | {"model": {"name": publish(tmp_path / "m", "gemma4")}, "train": {"lr": 1e-4}}
    together, alone = (make_config(output_dir=str(tmp_path / name), **settings) for name in "ab")
    run(together, ranks=2)
    train(alone)
    (rows, weights), (expected_rows, expected_weights) = results(together), results(alone)
    for row, expected in zip(rows, expected_rows, strict=True):
        keys = [key for key in expected if key.startswith(("train/", "critic/"))]
        assert row["train/updates"] and row["critic/updates"]
        assert [row[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-3, abs=1e-4)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=together.train.lr / 2)


def fill_the_disk_during_the_export():
    write = SafetensorsWriter.write

    def write_some(writer, key, tensor):
        if ".layers.1." in key:
            raise OSError(28, os.strerror(28))
        write(writer, key, tensor)

    SafetensorsWriter.write = write_some


@pytest.mark.slow
def test_an_export_that_fails_midway_ends_every_rank_with_its_cause(make_config):
    config = make_config(train={"steps": 1}, parallel={"timeout": 20})
    output = run(config, ranks=2, prepare=fill_the_disk_during_the_export, status=1)
    assert "No space left" in output and "Another rank" not in output
    assert not list(Path(config.output_dir).glob("model*"))
