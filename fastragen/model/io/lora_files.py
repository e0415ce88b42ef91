"""An adapter apart from its model, in peft's format: reading it, saving it, and merging it into stored weights."""

import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.pytorch_utils import Conv1D

from fastragen.errors import UserError, first_line, missing_extra
from fastragen.model.hf.anatomy import towers, unfreeze_towers
from fastragen.model.io.loading import Pretrained, tied_names
from fastragen.model.io.saving import Weights
from fastragen.model.lora import rounded_without_bias

_PREFIX = "base_model.model."
# Whatever these settings are, an adapter adds B A alpha / r to a layer's weight.
_PLAIN_SETTINGS = {
    "auto_mapping", "base_model_name_or_path", "exclude_modules", "fan_in_fan_out", "inference_mode", "lora_alpha",
    "lora_dropout", "peft_version", "r", "revision", "target_modules", "task_type",
}  # fmt: skip


@dataclass(frozen=True)
class Adapter:
    base: Pretrained
    config: Any  # peft's
    tensors: dict[str, Tensor]  # named like model.layers.0.mlp.up_proj.lora_A.weight

    @classmethod
    def of_parameters(cls, base: Pretrained, config: Any, parameters: Weights) -> "Adapter":
        """From the adapters' parameters, named as they are inside a model."""
        return cls(base, config, {name.replace(".default.", "."): tensor.cpu() for name, tensor in parameters})

    @classmethod
    def read(cls, base: Pretrained, folder: Path, text_only_name: Callable[[str], str]) -> "Adapter":
        """`text_only_name` gives a layer's name in an adapter that was made for the language model alone."""
        try:
            from peft import PeftConfig, load_peft_weights
        except ImportError:
            raise missing_extra(f"The adapter in {folder}", "lora") from None
        try:
            config = PeftConfig.from_pretrained(str(folder))
            stored = load_peft_weights(str(folder), device="cpu", local_files_only=True)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise UserError(f"Cannot read the adapter in {folder} ({first_line(error)}).") from error
        adapter = cls(base, config, {key.removeprefix(_PREFIX): tensor for key, tensor in stored.items()})
        return adapter._with_composite_names(text_only_name)

    def save(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        config = copy.deepcopy(self.config)
        config.inference_mode = True
        is_local = Path(self.base.name).is_dir()  # then it is to be found from any folder
        config.base_model_name_or_path = str(Path(self.base.name).resolve()) if is_local else self.base.name
        model = self.base.meta_model
        if MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None) is not type(model):
            # For a causal LM, peft's auto classes would build the language model alone, or nothing.
            config.task_type = None
            config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": "transformers"}
        config.save_pretrained(str(folder))
        tensors = {_PREFIX + key: tensor.to(dtype).contiguous() for key, tensor in self.tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})

    def merged_weights(self, dtype: torch.dtype = torch.float32) -> Weights:
        """Return the weights that the adapter changes. They are merged in fp32, and rounded as a run's engine's are.

        Plain LoRA is merged a layer at a time. Anything else, such as DoRA, is left to peft, on the whole model.
        """
        in_towers = tuple(f"{name}." for name in towers(self.base.meta_model))
        if any(key.startswith(in_towers) and ".lora_A." not in key and own.any() for key, own in self.tensors.items()):
            unfreeze_towers(self.base.meta_model)  # or they would be saved in the files' dtype, and the change lost
        layers = self._plain_layers()
        merged = self._merged_by_peft() if layers is None else self._merged_in_turn(layers)
        frozen = {name for name, parameter in self.base.meta_model.named_parameters() if not parameter.requires_grad}
        return ((name, weight if name in frozen else rounded_without_bias(weight, dtype)) for name, weight in merged)

    def _plain_layers(self) -> dict[str, nn.Module] | None:
        """Return the adapted layers, or None unless this is plain LoRA that fits them."""
        from peft import LoraConfig

        settings = self.config.to_dict()
        for key, default in LoraConfig().to_dict().items():
            if key not in _PLAIN_SETTINGS and (settings.get(key) or None) != (default or None):
                return None
        layers = {}
        shapes = {}
        for name, module in self.base.meta_model.named_modules():
            if f"{name}.lora_A.weight" in self.tensors and isinstance(module, nn.Linear | Conv1D):
                outputs, inputs = module.weight.shape if isinstance(module, nn.Linear) else module.weight.T.shape
                layers[name] = module
                shapes[f"{name}.lora_A.weight"] = self.config.r, inputs
                shapes[f"{name}.lora_B.weight"] = outputs, self.config.r
        return layers if shapes == {key: tensor.shape for key, tensor in self.tensors.items()} else None

    def _merged_in_turn(self, layers: dict[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
        for name, layer in layers.items():
            up, down = (self.tensors[f"{name}.lora_{half}.weight"].float() for half in "BA")
            change = up @ down * (self.config.lora_alpha / self.config.r)
            weight = self.base.read(f"{name}.weight").float()
            yield f"{name}.weight", weight + (change.T if isinstance(layer, Conv1D) else change)

    def _merged_by_peft(self) -> Weights:
        from peft import PeftModel

        base = self.base.load()
        try:
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
                warnings.filterwarnings("error", "Found missing adapter keys")
                self.save(Path(folder))
                model = PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()
        except (AttributeError, ValueError, RuntimeError, UserWarning) as error:
            raise UserError(f"Cannot merge the adapter into {self.base.name} ({first_line(error):.300}).") from error
        if len(tied_names(model)) > len(tied_names(self.base.meta_model)):  # the adapter has a head of its own
            self.base.untie()
        return [(name, parameter.detach()) for name, parameter in model.named_parameters()]

    def _with_composite_names(self, text_only_name: Callable[[str], str]) -> "Adapter":
        """Rename an adapter that was made for a composite model's language model alone."""
        modules = dict(self.base.meta_model.named_modules())
        layers = [name for name, module in modules.items() if isinstance(module, nn.Linear | nn.Embedding)]
        new_names = {text_only_name(name): name for name in layers if text_only_name(name) not in modules}
        tensors = {}
        targets = set()
        for key, tensor in self.tensors.items():
            layer, marker, rest = key.partition(".lora_") if ".lora_" in key else key.rpartition(".")
            tensors[new_names.get(layer, layer) + marker + rest] = tensor
            if marker == ".lora_":
                targets.add(new_names.get(layer, layer))
        if tensors.keys() == self.tensors.keys():
            return self
        config = copy.deepcopy(self.config)
        config.target_modules = targets
        return Adapter(self.base, config, tensors)
