"""Save a trained model in the form that it came in: the same class, tensor names and layout, a tensor at a time."""

import copy
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from fastragen.model.conversion import Group
from fastragen.model.pretrained import Pretrained, tied_names
from fastragen.model.safetensors_writer import SafetensorsWriter

Weights = Iterable[tuple[str, Tensor]]  # by the model's names, without adapters


def save_model(base: Pretrained, changed: Weights, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Write a copy of `base` that has the `changed` weights, without its tokenizer and its processor.

    `dtype` is for the parameters that require grad. Frozen towers, buffers and unused tensors keep theirs.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _save_configs(base, folder, dtype)
    _save_weights(base, changed, folder, dtype)


def _save_configs(base: Pretrained, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(base.config)
    config.architectures = [type(base.meta_model).__name__]
    vars(config).pop("transformers_weights", None)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.save_pretrained(folder)
    # Its `save_pretrained` refuses some settings that load, such as a temperature without `do_sample`.
    base.generation_config.to_json_file(folder / "generation_config.json")


def _save_weights(base: Pretrained, changed: Weights, folder: Path, dtype: torch.dtype) -> None:
    parameters = dict(base.meta_model.named_parameters(remove_duplicate=False))
    trainable = {name for name, parameter in parameters.items() if parameter.requires_grad}
    groups = {name: group for group in base.groups for name in group.shapes}
    shapes = dict(base.files.shapes)
    aliases = {name: names for names in tied_names(base.meta_model).values() for name in names}
    # A head that is no longer tied has no place in the files yet.
    added = [name for name in sorted(trainable) if groups.keys().isdisjoint(aliases[name])]
    for name in added:
        shapes[name] = parameters[name]
        groups[name] = Group.of_one(base.meta_model, name)
    for name in trainable & groups.keys():
        shapes |= {key: shapes[key].to(dtype) for key in groups[name].all_keys}
    writer = SafetensorsWriter(folder, shapes)

    def write(group: Group, weights: dict[str, Tensor]) -> None:
        unchanged = {name: base.read(name) for name in group.shapes if name not in weights}
        for key, tensor in group.revert(weights | unchanged).items():
            writer.write(key, tensor)

    waiting: dict[str, dict[str, Tensor]] = {}  # parts of what the files have as one tensor, such as a fused qkv
    for changed_name, weight in changed:
        for name in groups.keys() & aliases[changed_name]:
            group = groups[name]
            waiting.setdefault(group.first_name, {})[name] = weight.cpu()
            if len(waiting[group.first_name]) == len(group.shapes):
                write(group, waiting.pop(group.first_name))
    for name, weights in waiting.items():
        write(groups[name], weights)
    for name in writer.unwritten.intersection(added):
        write(groups[name], {})
    for key in sorted(writer.unwritten):
        writer.write(key, *base.files.read([key]))
