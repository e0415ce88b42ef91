"""Which transformers class a stored model has, and that class built without weights."""

import copy
import inspect
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.initialization import meta_device_safe_creation_ops

from fastragen.errors import ModelError, first_line
from fastragen.model.hf.anatomy import freeze_towers
from fastragen.model.io.quantization import check_quantization


def read_model_config(name: str) -> Any:
    """The config of a causal LM, or of a composite model that has one. Nothing else is fetched."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"cannot find a model at {name!r} ({first_line(error)})\nGive a folder that holds a "
            "config.json, or a Hub name such as Qwen/Qwen2.5-0.5B-Instruct. A gated model needs `hf auth login`."
        ) from error
    if config.is_encoder_decoder or not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or _runs_on_text_alone(config)):
        raise ModelError(f"{name} is a {config.model_type} model. Choose a causal language model.")
    check_quantization(name, config)
    return config


def auto_class(config: Any) -> Any:
    """The transformers class that builds all of a model, with any vision tower."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    is_composite = config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    # A model that was saved without its towers may have kept their config.
    came_as_causal_lm = config.architectures == [MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return AutoModelForImageTextToText if is_composite and not came_as_causal_lm else AutoModelForCausalLM


def empty_model(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Build a model on the meta device, with any towers frozen."""
    with torch.device("meta"), meta_device_safe_creation_ops():
        model = auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)
    freeze_towers(model)
    return model.eval()


def _runs_on_text_alone(config: Any) -> bool:
    """Whether this is an image-text-to-text model that needs no image."""
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    arguments = inspect.signature(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].forward).parameters
    image = arguments.get("pixel_values")
    decodes = "input_ids" in arguments and ("cache" in arguments or "past_key_values" in arguments)
    return decodes and (image is None or image.default is None)
