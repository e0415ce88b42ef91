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


def as_in_checkpoint(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Convert the `weights` of `model` as they come, so that there is never a copy of them all."""
    # The architecture's conversions, and not those that this model was loaded with, which may include dequantizing.
    # A change of prefix is for loading another class's checkpoint.
    conversions = [
        decided(conversion, fits=False) if isinstance(conversion, WeightConverter) else conversion
        for conversion in get_model_conversion_mapping(model, add_legacy=False)
        if not isinstance(conversion, PrefixChange)
    ]
    stand_in = copy.copy(model)
    stand_in._weight_conversions = conversions
    for group in _groups(weights, conversions):
        yield from revert_weight_conversion(stand_in, group).items()


def _groups(weights: Iterable[tuple[str, Tensor]], conversions: list[Any]) -> Iterator[dict[str, Tensor]]:
    """Yield each weight alone, but together those that transformers split from one tensor, such as a fused qkv."""
    joins = [
        conversion.reverse_transform()
        for conversion in conversions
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
