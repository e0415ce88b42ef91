"""The tensors in a model's folder or Hub repository, read a few at a time and under the names that they have there."""

import json
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from fastragen.errors import ModelError, first_line

ALL_ROWS = slice(None)


class WeightFiles:
    """`shapes` has each tensor on the meta device."""

    def __init__(self, name: str, config: Any) -> None:
        self.name = name
        self.shapes: dict[str, Tensor] = {}
        self._paths: dict[str, str] = {}
        self._pickled: dict[str, Tensor] = {}
        with self._explaining_failure():
            for path in _find(name, config):
                if path.endswith(".safetensors"):
                    tensors = load_state_dict(path, map_location="meta")
                    self._paths |= dict.fromkeys(tensors, path)
                else:
                    tensors = load_state_dict(path)
                    self._pickled |= tensors
                self.shapes |= {key: tensor.to("meta") for key, tensor in tensors.items()}

    def read(self, keys: Iterable[str], rows: slice = ALL_ROWS) -> list[Tensor]:
        """Return these rows of each tensor.

        They are views of the files' pages, so only what is used is read, and it is let go with the result.
        """
        return self._views(keys, rows)

    def read_stored(self, key: str) -> Tensor:
        """Return a view of a tensor as it is stored, which for a quantized one is not what `read` returns."""
        return self._views([key], ALL_ROWS)[0]

    def _views(self, keys: Iterable[str], rows: slice) -> list[Tensor]:
        tensors = []
        with self._explaining_failure(), ExitStack() as stack:
            files: dict[str, Any] = {}
            for key in keys:
                if (path := self._paths.get(key)) is not None and path not in files:
                    files[path] = stack.enter_context(safe_open(path, framework="pt"))
                tensor = self._pickled[key] if path is None else files[path].get_tensor(key)
                tensors.append(tensor[rows] if tensor.ndim else tensor)
        return tensors

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, pickle.UnpicklingError, json.JSONDecodeError) as error:
            raise ModelError(f"cannot load the weights of {self.name} ({first_line(error)})") from error


def find_file(name: str, file_name: str) -> str | None:
    """Return the path of one of a model's files, fetching it if need be, or None if the model has no such file."""
    return cached_file(name, file_name, _raise_exceptions_for_missing_entries=False)


def _find(name: str, config: Any) -> list[str]:
    """Look for the files that `from_pretrained` does, in its order."""
    named = getattr(config, "transformers_weights", None)
    candidates = [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME]
    for candidate in candidates:
        if (path := find_file(name, candidate)) is not None:
            return get_checkpoint_shard_files(name, path)[0] if candidate.endswith(".index.json") else [path]
    raise FileNotFoundError(f"no file named {candidates[0]}")
