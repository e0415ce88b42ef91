"""Rename and reshape a model's weights as its published checkpoints have them.

transformers changes them as it loads. For example, it stacks a layer's experts into one tensor.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, revert_weight_conversion

from fastragen.model.conversion import decided


class CheckpointNames:
    """Converts a model's weights a group at a time, so that there is never a copy of them all."""

    def __init__(self, model: Any) -> None:
        self.model_type: str = model.config.model_type
        # The architecture's conversions, and not those that this model was loaded with, which may include dequantizing.
        # A change of prefix is for loading another class's checkpoint.
        self._conversions = [
            decided(conversion, fits=False) if isinstance(conversion, WeightConverter) else conversion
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
