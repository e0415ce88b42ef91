"""Checksums of a stored model, by which a run or an adapter notices that its starting model has been replaced."""

import json
import zlib
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from fastragen.errors import UserError, first_line
from fastragen.model.io.loading import Pretrained
from fastragen.model.io.processor_files import PROCESSOR_FILES
from fastragen.model.io.weight_files import find_file
from fastragen.run.files import write_atomically
from fastragen.run.resuming import FINGERPRINT

VERSION = 1

_SAMPLE_OF_MODEL = 2**26  # numbers, shared equally among its tensors
_LEAST_SAMPLE = 2**14  # numbers of one tensor
_BLOCKS = 8  # in a tensor's sample
_FILES = (
    "config.json", "added_tokens.json", "chat_template.jinja", "merges.txt", "special_tokens_map.json",
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", *PROCESSOR_FILES,
)  # fmt: skip
# What transformers notes in a file about how it was loaded and saved.
_INCIDENTAL = {"_name_or_path", "dtype", "is_local", "local_files_only", "name_or_path", "transformers_version"}


@dataclass(frozen=True)
class Fingerprint:
    name: str
    revision: str | None  # of a Hub repository
    sample: int  # the most numbers that are read of a tensor
    files: dict[str, int]
    tensors: dict[str, int]

    @classmethod
    def of(cls, model: Pretrained) -> "Fingerprint":
        sample = max(_LEAST_SAMPLE, _SAMPLE_OF_MODEL // len(model.files.shapes))
        tensors = {key: _tensor_checksum(model.files.read_stored(key), sample) for key in sorted(model.files.shapes)}
        # The Hub's cache has a folder for each revision.
        revision = None if Path(model.name).is_dir() else Path(str(find_file(model.name, "config.json"))).parent.name
        return cls(model.name, revision, sample, _file_checksums(model), tensors)

    @classmethod
    def read(cls, folder: Path) -> "Fingerprint | None":
        """Return None if the folder has none, like an early release's or another trainer's."""
        path = folder / FINGERPRINT
        if not path.exists():
            return None
        try:
            saved = json.loads(path.read_bytes())
            if (version := saved["version"]) == VERSION:
                checksums = dict(saved["files"]), dict(saved["tensors"])
                return cls(saved["name"], saved["revision"], int(saved["sample"]), *checksums)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"Cannot read {path} ({first_line(error)}). Delete it to go on without that check."
            ) from None
        raise UserError(f"{path} has format version {version}, which needs a newer fastragen.")

    def save(self, folder: Path) -> None:
        write_atomically(folder / FINGERPRINT, json.dumps({"version": VERSION} | asdict(self)) + "\n")

    def check(self, model: Pretrained, folder: Path, unused: Collection[str] = (), name: str | None = None) -> None:
        """Refuse a model that differs, other than in the `unused` tensors.

        `folder` is where this was read from, and `name` is what the user calls the model, if it is a copy.
        """
        if (part := self._first_difference(model, unused)) is None:
            return
        if self.revision is None:
            source = "If it was a run's model/, `fastragen export` of that run's checkpoint writes it again"
        else:
            source = f"`hf download {self.name} --revision {self.revision}` fetches it"
        is_adapter = (folder / "adapter_config.json").exists()
        setting = "base_model_name_or_path in adapter_config.json" if is_adapter else "model.name in the run's config"
        raise UserError(
            f"{name or model.name} is not the model that {folder} started from: its {part} has changed. Put that model "
            f"back, or give its folder as {setting}. {source}. If the change is meant, delete "
            f"{folder / FINGERPRINT}."
        )

    def _first_difference(self, model: Pretrained, unused: Collection[str]) -> str | None:
        for key in sorted((self.tensors.keys() | model.files.shapes.keys()).difference(unused)):
            is_there = key in model.files.shapes
            if not is_there or _tensor_checksum(model.files.read_stored(key), self.sample) != self.tensors.get(key):
                return key
        return min((name for name, _ in self.files.items() ^ _file_checksums(model).items()), default=None)


def _tensor_checksum(tensor: Tensor, sample: int) -> int:
    """Return the checksum of evenly spaced blocks, which is enough as training changes a tensor throughout.

    They are taken as fp32, so that a model stays the same if it is saved again in a wider dtype or in other files.
    """
    flat = tensor.reshape(-1)
    blocks = [flat]
    if len(flat) > sample:
        size = sample // _BLOCKS
        blocks = [flat.narrow(0, (len(flat) - size) * block // (_BLOCKS - 1), size) for block in range(_BLOCKS)]
    numbers = torch.cat([block.float() for block in blocks])
    return zlib.crc32(numbers.numpy().data, zlib.crc32(str(list(tensor.shape)).encode()))


def _file_checksums(model: Pretrained) -> dict[str, int]:
    checksums = {}
    for name in _FILES:
        if (path := find_file(model.name, name)) is not None:
            contents = Path(path).read_bytes()
            if name.endswith("config.json"):
                settings = json.loads(contents, object_hook=lambda own: {k: own[k] for k in own.keys() - _INCIDENTAL})
                contents = json.dumps(settings, sort_keys=True).encode()
            checksums[name] = zlib.crc32(contents)
    return checksums
