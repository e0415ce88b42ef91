"""Match a checkpoint's tensors with a model's, by transformers' rules, and convert them in either direction.

transformers changes tensors as it loads them: for example, a checkpoint lists a layer's experts one by one, and the
model stacks them. It converts a whole model at once. Here its rules are applied to the smallest group that they allow.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from fastragen.model.io.weight_files import ALL_ROWS, WeightFiles


@dataclass
class Group:
    """Tensors in the files that become tensors of the model together. Most groups are one tensor, at most renamed."""

    model: Any
    first_name: str  # in the model
    converter: Any
    keys: dict[str, list[str]] = field(default_factory=dict)  # in the files, by the converter's pattern for them
    renamed: dict[str, str] = field(default_factory=dict)  # each key, by the name that the converter knows it by
    shapes: dict[str, Tensor] = field(default_factory=dict)  # of what they become, on the meta device

    @classmethod
    def of_one(cls, model: Any, name: str) -> "Group":
        """A parameter that is stored as the model has it."""
        return cls(model, name, None, keys={"": [name]}, shapes={name: model.get_parameter(name)})

    @property
    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    def read(self, files: WeightFiles, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Return some rows of one of the model's tensors. If they are rows in the files too, only they are read."""
        operations = [] if self.converter is None else self.converter.operations
        if all(map(_keeps_rows, operations)):
            return self.convert(lambda keys: files.read(keys, rows))[name]
        first, *later = operations
        if isinstance(first, MergeModulelist) and first.dim == 0 and all(map(_keeps_rows, later)):
            return self.convert(lambda keys: files.read(keys[rows]))[name]
        # These rows are not contiguous in the files, so each rank reads the whole tensor and keeps its own part.
        return self.convert(files.read)[name][rows]

    def convert(self, read: Callable[[list[str]], list[Tensor]]) -> dict[str, Tensor]:
        """Return the model's tensors, given a way to read the files'."""
        tensors = {pattern: read(keys) for pattern, keys in self.keys.items()}
        if self.converter is None:
            return {self.first_name: tensors[""][0]}
        return self._apply(copy.deepcopy(self.converter), self.first_name, tensors)

    def revert(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the files' tensors, given all of the model's in this group."""
        if self.converter is None:
            return {self.keys[""][0]: weights[self.first_name]}
        reverse = self.converter.reverse_transform()
        tensors: dict[str, list[Tensor]] = {}
        for name in sorted(weights, key=dot_natural_key):
            tensors.setdefault(reverse.rename_source_key(name)[1], []).append(weights[name])
        reverted = self._apply(reverse, reverse.rename_source_key(self.first_name)[0], tensors)
        return {self.renamed[_without_prefix(self.model, name)]: tensor for name, tensor in reverted.items()}

    def _apply(self, converter: Any, name: str, tensors: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        converter.collected_tensors.update(tensors)
        results = converter.convert(name, model=self.model, config=self.model.config)
        return {key: result[0] if isinstance(result, list) else result for key, result in results.items()}


def find_groups(model: Any, stored: dict[str, Tensor]) -> list[Group]:
    """Group the `stored` tensors that the model uses. Only the shapes of either are looked at."""
    wanted = model.state_dict()
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    groups: dict[str, Group] = {}
    for key in sorted(stored, key=dot_natural_key):
        renamed, _ = rename_source_key(key, renamings, [])
        name, pattern = rename_source_key(renamed, [], converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:  # it has its final name already
            name, pattern = key, None
        if name not in wanted:
            continue
        converter = None
        if pattern is not None:
            converter = next(rule for rule in converters if rule.rename_source_key(renamed)[1] is not None)
            converter = _unconditional(converter, stored[key].shape == wanted[name].shape)
        group = groups.setdefault(name, Group(model, name, converter))
        group.keys.setdefault("" if converter is None else pattern, []).append(key)
        group.renamed[_without_prefix(model, renamed)] = key
    return list(groups.values())


class CheckpointNames:
    """Converts a model's weights a group at a time, so that there is never a copy of them all."""

    def __init__(self, model: Any) -> None:
        self.model_type: str = model.config.model_type
        # The architecture's conversions, and not those that this model was loaded with, which may include dequantizing.
        # A change of prefix is for loading another class's checkpoint.
        self._conversions = [
            _unconditional(conversion, fits=False) if isinstance(conversion, WeightConverter) else conversion
            for conversion in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(conversion, PrefixChange)
        ]
        self._stand_in = copy.copy(model)
        self._stand_in._weight_conversions = self._conversions

    def convert(self, group: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the checkpoint's tensors for one of the `groups`."""
        return revert_weight_conversion(self._stand_in, group)

    def groups(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """Yield each weight alone, but together those that transformers split from one tensor, such as a fused qkv."""
        joins = [
            conversion.reverse_transform()
            for conversion in self._conversions
            if isinstance(conversion, WeightConverter) and len(conversion.target_patterns) > 1
        ]
        waiting: dict[str, dict[str, Tensor]] = {}
        for name, tensor in weights:
            for join in joins:
                joined_name, matched_pattern = join.rename_source_key(name)
                if matched_pattern is not None:
                    parts = waiting.setdefault(joined_name, {})
                    parts[name] = tensor
                    if len(parts) == len(join.source_patterns):
                        yield waiting.pop(joined_name)
                    break
            else:
                yield {name: tensor}
        if waiting:
            raise ValueError(f"Some parts of the checkpoint's {min(waiting)} are not among the weights.")


def _unconditional(converter: Any, fits: bool) -> Any:
    """Turn a rule that transposes a tensor only if it does not fit into one that always does, or into None.

    Left as it is, the reverse of such a rule would never transpose.
    """
    if len(converter.operations) > 1 or not getattr(converter.operations[0], "check_dims", False):
        return converter
    if fits:
        return None
    converter = copy.deepcopy(converter)
    converter.operations[0].check_dims = False
    return converter


def _keeps_rows(operation: Any) -> bool:
    """Whether each row of its result comes from the same row of its inputs."""
    if isinstance(operation, Transpose):
        return min(operation.dim0, operation.dim1) > 0 and not operation.check_dims
    return isinstance(operation, Concatenate) and operation.dim > 0


def _without_prefix(model: Any, name: str) -> str:
    """A checkpoint of a model's body alone lacks this prefix."""
    return name.removeprefix(f"{model.base_model_prefix}.")
