"""Write safetensors files a tensor at a time. The library writes a file only from tensors that are all in memory."""

import json
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

LARGEST_FILE = 50 * 10**9  # as in transformers
_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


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
