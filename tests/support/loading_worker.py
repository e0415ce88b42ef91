"""Run by every rank: load and export each model in a folder, and save what the rank held, read and allocated."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor

from fastragen.config.loading import load_config
from fastragen.distributed.world import World
from fastragen.model.io.weight_files import WeightFiles
from fastragen.model.sharding import ShardedModel
from fastragen.startup.assembly import gather_export
from fastragen.trainer import Trainer
from tests.support.memory import tracking_peak


def tensors_in(scorer):
    model = scorer.decoder.model
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: (t.full_tensor() if isinstance(t, DTensor) else t).detach() for name, t in tensors.items()}


def measure(config):
    world, read, sizes, peaks = World.from_environment(), WeightFiles.read, [], []

    def counting(*arguments):
        tensors = read(*arguments)
        sizes.extend(tensor.nbytes for tensor in tensors)
        return tensors

    def tracked(*arguments):
        with tracking_peak() as peak:
            model = ShardedModel(*arguments)
        peaks.append(peak.bytes)
        return model

    with patch.object(WeightFiles, "read", counting), patch("fastragen.startup.assembly.ShardedModel", tracked):
        trainer = Trainer(config, world)
    with tracking_peak() as export:
        save = gather_export(config, trainer.parts.policy, trainer.plan.formats.tokenizer)
        world.on_main(lambda: save(Path(config.output_dir)))
    found = {"bytes read": sum(sizes), "loading": max(peaks), "export": export.bytes}
    found["policy"] = tensors_in(trainer.parts.policy)
    if trainer.parts.critic:
        found["critic"] = tensors_in(trainer.parts.critic)
    torch.save(found, f"{config.output_dir}.{world.rank}.pt")
    world.disconnect()


if __name__ == "__main__":
    for file in sorted(Path(load_config(sys.argv[2]).output_dir).glob("*.yaml")):
        measure(load_config(str(file)))
