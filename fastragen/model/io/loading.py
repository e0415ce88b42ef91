"""Find a stored model, and load it whole or read any rows of any weight."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig

from fastragen.errors import ModelError, first_line
from fastragen.model.hf.anatomy import towers
from fastragen.model.hf.architecture import empty_model, read_model_config
from fastragen.model.hf.conversion import Group, find_groups
from fastragen.model.io.quantization import open_weights, remove_quantization
from fastragen.model.io.weight_files import ALL_ROWS, find_file

logger = logging.getLogger(__name__)


def inspect_model(name: str, tokenizer_name: str | None = None) -> tuple[Any, Any]:
    """The model's config and tokenizer. No weights are fetched."""
    config = read_model_config(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name or name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"cannot load the tokenizer of {name} ({first_line(error)})") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of missing files
        raise ModelError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    if tokenizer.chat_template is None and (path := find_file(tokenizer_name or name, "chat_template.json")):
        tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"]  # its processor's
    tokens = max(tokenizer.get_vocab().values()) + 1
    rows = config.get_text_config().vocab_size
    if tokens - len(tokenizer.added_tokens_decoder) > rows:
        raise ModelError(f"the tokenizer of {name} has {tokens} tokens, but the model only {rows}.")
    return config, tokenizer


def load_model(name: str) -> Any:
    """Load on the CPU, in fp32 whatever the checkpoint holds: in bf16, a small AdamW step rounds to nothing."""
    return Pretrained(name).load()


class Pretrained:
    def __init__(self, name: str) -> None:
        """Check that the files fit the model that their config describes, from their headers."""
        self.name = name
        self.config = read_model_config(name)
        self.files = open_weights(name, self.config)
        remove_quantization(self.config)
        self.generation_config = _read_generation_config(name)
        self.meta_model = self.empty()
        self.groups = find_groups(self.meta_model, self.files.shapes)
        self._wanted: dict[str, Tensor] = self.meta_model.state_dict(keep_vars=True)
        for group in self.groups:
            self._measure(group)
        self._groups = {name: group for group in self.groups for name in group.shapes}
        self._stored_as = self._find_stored_names()
        self.missing = self._wanted.keys() - self._stored_as.keys()  # towers' tensors, which are read as zeros
        self._check_nothing_is_missing()
        self._notice_unused()

    def empty(self, dtype: torch.dtype = torch.float32) -> Any:
        """Return the model on the meta device."""
        model = empty_model(self.config, dtype)
        model.generation_config = self.generation_config
        return model

    def load(self) -> Any:
        """Return the whole model on the CPU, in fp32."""
        model = self.empty()
        for name, parameter in model.named_parameters():
            weight = self.read(name).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            torch.utils.swap_tensors(parameter, nn.Parameter(weight, parameter.requires_grad))
        set_buffers(model, self.buffers(), torch.device("cpu"))
        return model

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Return some rows of one of the model's tensors, in the dtype of the files. Copy it before changing it."""
        wanted = self._wanted[name][rows] if self._wanted[name].ndim else self._wanted[name]
        if name not in self._stored_as or not wanted.numel():
            return torch.zeros_like(wanted, device="cpu")
        stored = self._stored_as[name]
        return self._groups[stored].read(self.files, stored, rows)

    def buffers(self) -> dict[str, Tensor]:
        """Return the model's buffers: those in the files, and those that it computes, such as rotary frequencies."""
        model = self.empty()
        blank = {name: torch.zeros_like(buffer, device="cpu") for name, buffer in model.named_buffers()}
        set_buffers(model, blank, torch.device("cpu"))
        for parameter in model.parameters():
            parameter._is_hf_initialized = True  # so that only the buffers are
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()
        return {
            name: self.read(name).to(buffer.dtype, copy=True) if name in self._stored_as else buffer
            for name, buffer in model.named_buffers()
        }

    def trainable_keys(self) -> set[str]:
        """Return the stored tensors that training all of the language model replaces."""
        parameters = self.meta_model.named_parameters(remove_duplicate=False)
        trainable = {name for name, parameter in parameters if parameter.requires_grad}
        return {key for group in self.groups if group.shapes.keys() <= trainable for key in group.all_keys}

    def untie(self) -> None:
        """Give the head a weight of its own. If the files have none, it is read from the embeddings'."""
        for part in (self.config, self.config.get_text_config()):
            part.tie_word_embeddings = False
        self.meta_model = self.empty()

    def _measure(self, group: Group) -> None:
        """Find what a group's tensors become, and check that the model has room for just that."""
        try:
            shapes = group.convert(lambda keys: [self.files.shapes[key] for key in keys])
        except (RuntimeError, ValueError) as error:
            problem = f"the weights of {self.name} for {group.first_name} do not fit together ({first_line(error)})"
            raise ModelError(problem) from error
        for name, found in shapes.items():
            if found.shape != self._wanted[name].shape:
                raise ModelError(
                    f"{self.name} has {name} in the shape {list(found.shape)}, but its config.json calls for "
                    f"{list(self._wanted[name].shape)}."
                )
        group.shapes = shapes

    def _find_stored_names(self) -> dict[str, str]:
        """Return the name to read each tensor under. Files may have a tied weight under either name, or both."""
        stored_as = {name: name for name in self._groups}
        are_equal = True
        for names in tied_names(self.meta_model).values():
            if stored := [name for name in names if name in self._groups]:
                stored_as = dict.fromkeys(names, stored[0]) | stored_as
            if len(stored) > 1:
                first, *others = (self._groups[name].read(self.files, name) for name in stored)
                are_equal &= all(torch.equal(first, other) for other in others)
        if not are_equal:
            logger.warning("The config of %s ties weights that differ in its files. They are kept apart.", self.name)
            self.untie()
        return stored_as

    def _check_nothing_is_missing(self) -> None:
        missing = self.missing
        beside = tuple(f"{name}." for name in towers(self.meta_model))
        if needed := [name for name in missing if not name.startswith(beside)]:
            raise ModelError(f"{self.name} has no weights for {min(needed)}. Is it a causal LM?")
        if missing:
            logger.warning("%s has no weights for %s, so it can be used on text only.", self.name, min(missing))

    def _notice_unused(self) -> None:
        """Name a stored tensor that the model has no place for, unless transformers expects such a one."""
        expected = [*(self.meta_model._keys_to_ignore_on_load_unexpected or ()), r"\.inv_freq$", r"\.position_ids$"]
        unused = self.files.shapes.keys() - {key for group in self.groups for key in group.all_keys}
        if others := [key for key in unused if not any(re.search(pattern, key) for pattern in expected)]:
            logger.warning("The model has no use for some tensors of %s, such as %s.", self.name, min(others))


def end_tokens(model: Any) -> set[int]:
    listed = (getattr(source, "eos_token_id", None) for source in (model.generation_config, model.config))
    return {token for ids in listed if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}


def tied_names(model: nn.Module) -> dict[str, list[str]]:
    """Return all the names of each parameter, by the first of them."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return {each[0]: each for each in names.values()}


def set_buffers(model: nn.Module, buffers: dict[str, Tensor], device: torch.device) -> None:
    """Give a model copies of these buffers. They keep their dtype: rotary frequencies must stay in fp32."""
    copies = {buffer: buffers[name].to(device, copy=True) for name, buffer in model.named_buffers()}
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, copies[buffer])


def _read_generation_config(name: str) -> Any:
    try:
        if find_file(name, "generation_config.json") is None:
            return GenerationConfig.from_pretrained(name, "config.json", _from_model_config=True)
        return GenerationConfig.from_pretrained(name)
    except OSError as error:
        raise ModelError(f"cannot read the generation_config.json of {name} ({first_line(error)})") from error
