"""Quantized checkpoints. Training needs plain weights, so MXFP4 and FP8 are dequantized as they are read."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from fastragen.errors import ModelError
from fastragen.model.io.weight_files import ALL_ROWS, WeightFiles

_WHAT_TO_DO = (
    "Only mxfp4 and fp8 checkpoints can be trained. Give the unquantized model that it was made from; "
    "to save memory, set lora.rank."
)


def check_quantization(name: str, config: Any) -> None:
    """Refuse a model whose config names a method that cannot be dequantized."""
    settings = _settings(config)
    if settings and settings.get("quant_method") not in ("mxfp4", "fp8"):
        method = settings.get("quant_method") or "a method that its quantization_config does not name"
        raise ModelError(f"{name} is quantized with {method}. {_WHAT_TO_DO}")


def remove_quantization(config: Any) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def open_weights(name: str, config: Any) -> WeightFiles:
    """Return a model's files as they would be if it had not been quantized."""
    method = _settings(config).get("quant_method", "")
    files = {"mxfp4": _Mxfp4Files, "fp8": _Fp8Files}.get(method, WeightFiles)(name, config)
    for key, tensor in files.shapes.items():
        is_mask = tensor.dtype == torch.bool or (tensor.dtype == torch.uint8 and not method)  # as old GPT-2s have
        if tensor.element_size() == 1 and not is_mask:
            raise ModelError(f"{name} has {key} quantized in a way that its config does not explain. {_WHAT_TO_DO}")
    return files


def _settings(config: Any) -> dict[str, Any]:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next(filter(None, found), {})


class _Mxfp4Files(WeightFiles):
    """gpt-oss's stacked experts are stored as `NAME_blocks`, with two numbers in a byte, and `NAME_scales`."""

    def __init__(self, name: str, config: Any) -> None:
        super().__init__(name, config)
        stems = {key.removesuffix("_blocks") for key in self.shapes if key.endswith("_blocks")}
        self._packed = {key for key in stems if f"{key}_scales" in self.shapes}
        for key in sorted(self._packed):
            experts, outputs, blocks, block_bytes = self.shapes.pop(f"{key}_blocks").shape
            del self.shapes[f"{key}_scales"]
            # bf16 holds each of its numbers exactly.
            shape = experts, 2 * blocks * block_bytes, outputs
            self.shapes[key] = torch.empty(shape, dtype=torch.bfloat16, device="meta")

    def read(self, keys: Iterable[str], rows: slice = ALL_ROWS) -> list[Tensor]:
        tensors = []
        for key in keys:
            if key in self._packed:
                tensors.append(convert_moe_packed_tensors(*super().read([f"{key}_blocks", f"{key}_scales"], rows)))
            else:
                tensors += super().read([key], rows)
        return tensors

    def read_stored(self, key: str) -> Tensor:
        return super().read_stored(f"{key}_blocks" if key in self._packed else key)


class _Fp8Files(WeightFiles):
    """A weight in FP8 has a `NAME_scale_inv` beside it, with a factor for each of its blocks or for all of it."""

    def __init__(self, name: str, config: Any) -> None:
        super().__init__(name, config)
        self._block = _settings(config).get("weight_block_size", (128, 128))
        narrow = (key for key, tensor in self.shapes.items() if tensor.dtype == torch.float8_e4m3fn)
        self._scaled = {key for key in narrow if self._has_scales(key)}
        for key in self._scaled:
            del self.shapes[f"{key}_scale_inv"]
            self.shapes[key] = self.shapes[key].float()
        self.shapes = {key: tensor for key, tensor in self.shapes.items() if not key.endswith("activation_scale")}

    def _has_scales(self, key: str) -> bool:
        scales = self.shapes.get(f"{key}_scale_inv")
        if scales is None or not scales.is_floating_point():
            return False
        *stack, height, width = self.shapes[key].shape
        if self._block is None:
            return scales.numel() == 1 or scales.shape == (*stack, 1, 1)
        return scales.shape == (*stack, -(height // -self._block[0]), -(width // -self._block[1]))

    def read(self, keys: Iterable[str], rows: slice = ALL_ROWS) -> list[Tensor]:
        keys = list(keys)
        scaled = [key for key in keys if key in self._scaled]
        scales = dict(zip(scaled, super().read([f"{key}_scale_inv" for key in scaled]), strict=True))
        return [
            tensor.float() * self._factors(key, scales[key].float(), rows) if key in scales else tensor
            for key, tensor in zip(keys, super().read(keys, rows), strict=True)
        ]

    def _factors(self, key: str, scales: Tensor, rows: slice) -> Tensor:
        """Spread the blocks' factors over these rows of a weight."""
        if scales.numel() == 1:
            return scales.reshape(())
        if self._block is None:
            return scales[rows]
        height, width = self.shapes[key].shape[-2:]
        down = torch.arange(height) // self._block[0]
        across = torch.arange(width) // self._block[1]
        return (scales[down[rows]] if scales.ndim == 2 else scales[rows][..., down, :])[..., across]
