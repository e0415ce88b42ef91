"""Find a model, and load it with fp32 master weights."""

import logging
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)

from fastragen.errors import UserError, first_line

logger = logging.getLogger(__name__)


class ModelError(UserError):
    """A model that cannot be used. `problem` does not name the setting, for commands that take a model by a flag."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"model.name: {self.problem}"


def read_model_config(name: str) -> Any:
    """The config of a causal LM. Nothing else is fetched."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"cannot find a model at {name!r} ({first_line(error)})\nGive a folder that holds a "
            "config.json, or a Hub name such as Qwen/Qwen2.5-0.5B-Instruct. A gated model needs `hf auth login`."
        ) from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ModelError(f"{name} is a {config.model_type} model. Choose a causal language model.")
    return config


def inspect_model(name: str, tokenizer_name: str | None = None) -> tuple[Any, Any]:
    """The model's config and tokenizer. No weights are fetched."""
    config = read_model_config(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name or name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"cannot load the tokenizer of {name} ({first_line(error)})") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of missing files
        raise ModelError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    tokens = max(tokenizer.get_vocab().values()) + 1
    rows = config.get_text_config().vocab_size
    if tokens - len(tokenizer.added_tokens_decoder) > rows:
        raise ModelError(f"the tokenizer of {name} has {tokens} tokens, but the model only {rows}.")
    return config, tokenizer


def auto_class(config: Any) -> Any:
    """The transformers class that builds all of a model, with any vision tower."""
    is_composite = config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_composite else AutoModelForCausalLM


def load_model(name: str) -> Any:
    """Load on the CPU, in fp32 whatever the checkpoint holds: in bf16, a small AdamW step rounds to nothing."""
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot load the weights of {name} ({first_line(error)})") from error
    if report["missing_keys"]:
        raise ModelError(f"{name} has no weights for {min(report['missing_keys'])}. Is it a causal LM?")
    _make_saveable(model)
    return model


def end_tokens(model: Any) -> set[int]:
    listed = (getattr(source, "eos_token_id", None) for source in (model.generation_config, model.config))
    return {token for ids in listed if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}


def _make_saveable(model: Any) -> None:
    """Replace a generation config that contradicts itself. transformers loads one, but refuses to save it."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        logger.warning("The model's generation_config.json is inconsistent. The export keeps only its token ids.")
        names = ("bos_token_id", "eos_token_id")
        model.generation_config = GenerationConfig(**{name: getattr(model.generation_config, name) for name in names})
