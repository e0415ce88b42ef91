"""Save a trained model in the form that it came in: the same class, tensor names and layout, a tensor at a time."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from fastragen.model.hf.conversion import Group
from fastragen.model.io.loading import Pretrained, tied_names

LARGEST_FILE = 50 * 10**9  # as in transformers
_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}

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


class SafetensorsWriter:
    """Writes the headers first, from the tensors' shapes and dtypes. The tensors may then come in any order."""

    def __init__(self, folder: Path, shapes: dict[str, Tensor]) -> None:
        self._shapes = shapes
        self._places: dict[str, tuple[Path, int]] = {}
        self.unwritten = set(shapes)
        shards = _split(shapes)
        if len(shards) == 1:
            self._write_header(folder / SAFE_WEIGHTS_NAME, shards[0])
            return
        for number, keys in enumerate(shards, 1):
            self._write_header(folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors", keys)
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in shapes.values())},
            "weight_map": {key: path.name for key, (path, _) in self._places.items()},
        }
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def write(self, key: str, tensor: Tensor) -> None:
        """Write a tensor in the dtype that was announced for it."""
        announced = self._shapes[key]
        if tensor.shape != announced.shape:
            raise ValueError(f"{key} has the shape {list(tensor.shape)}, and not {list(announced.shape)}")
        flat = tensor.detach().to("cpu", announced.dtype).contiguous().view(-1)
        path, offset = self._places[key]
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(flat.view(torch.uint8).numpy().data)
        self.unwritten.discard(key)

    def _write_header(self, path: Path, keys: list[str]) -> None:
        entries = {}
        starts = {}
        end = 0
        for key in sorted(keys, key=lambda key: (-self._shapes[key].element_size(), key)):  # so that each is aligned
            tensor = self._shapes[key]
            starts[key] = end
            end += tensor.nbytes
            offsets = starts[key], end
            entries[key] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        self._places |= {key: (path, 8 + len(header) + start) for key, start in starts.items()}


def _split(shapes: dict[str, Tensor]) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    size = 0
    for key, tensor in shapes.items():
        if size and size + tensor.nbytes > LARGEST_FILE:
            shards.append([])
            size = 0
        shards[-1].append(key)
        size += tensor.nbytes
    return shards
