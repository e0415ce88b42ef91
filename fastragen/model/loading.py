"""Find a model, and load it with fp32 master weights."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from fastragen.config import ModelConfig
from fastragen.errors import UserError, first_line
from fastragen.model.decoder import Decoder

logger = logging.getLogger(__name__)


def choose_device(config: ModelConfig) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise UserError("model.device is cuda, but torch sees no GPU. Set model.device=cpu, or check the driver.")
    if config.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    """What matmuls run in. On most CPUs bf16 is emulated, and a hundred times slower than fp32."""
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float32


def inspect_model(name: str) -> tuple[Any, Any]:
    """The model's config and tokenizer. No weights are fetched."""
    location = _location(name)
    try:
        config = AutoConfig.from_pretrained(location, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"model.name: cannot find a model at {name!r} ({first_line(error)})\nGive a folder that holds a "
            "config.json, or a Hub name such as Qwen/Qwen2.5-0.5B-Instruct. A gated model needs `hf auth login`."
        ) from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise UserError(f"model.name: {name} is a {config.model_type} model. Choose a causal language model.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"model.name: cannot load the tokenizer of {name} ({first_line(error)})") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of missing files
        raise UserError(f"model.name: {name} has no tokenizer files. Save the tokenizer beside the model.")
    return config, tokenizer


def load_decoder(name: str, device: torch.device, dtype: torch.dtype) -> Decoder:
    """Weights stay in fp32 whatever `dtype` is: in bf16, a small AdamW step rounds to nothing."""
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            _location(name), dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"model.name: cannot load the weights of {name} ({first_line(error)})") from error
    if report["missing_keys"]:
        raise UserError(f"model.name: {name} has no weights for {min(report['missing_keys'])}. Is it a causal LM?")
    _make_saveable(model)
    return Decoder(model.to(device), None if dtype == torch.float32 else dtype)


def end_tokens(model: Any) -> set[int]:
    listed = (getattr(source, "eos_token_id", None) for source in (model.generation_config, model.config))
    return {token for ids in listed if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}


def _location(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _make_saveable(model: Any) -> None:
    """transformers loads a generation config that contradicts itself, but would refuse to save it after the run."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        logger.warning("The model's generation_config.json is inconsistent. The export keeps only its token ids.")
        names = ("bos_token_id", "eos_token_id")
        model.generation_config = GenerationConfig(**{name: getattr(model.generation_config, name) for name in names})
