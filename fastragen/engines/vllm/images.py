"""Give vLLM the trainer's own features of each image. So it holds no vision tower, and encodes nothing again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from fastragen.data.images.patches import Patch, images_in, plain_ids
from fastragen.vision.encoder import ImageEncoder

_WITH_DEEP_FEATURES = ("qwen3_vl", "qwen3_vl_moe")


class Image(NamedTuple):
    name: str  # vLLM's caches tell images apart by this
    start: int
    is_patch: list[bool]  # from its first patch to its last, as SmolVLM has markers among them
    features: Tensor
    grid: tuple[int, int] | None


class ImagePrompt(NamedTuple):
    """A prompt with its images' features, in a form that can be sent to the other ranks of an engine."""

    ids: list[int]
    images: list[Image]

    @classmethod
    def of(cls, tokens: list[int], encoder: ImageEncoder) -> "ImagePrompt":
        ends = [
            at + 1
            for at, token in enumerate(tokens)
            if isinstance(token, Patch) and token.number == token.image.count - 1
        ]
        images = []
        for (start, image), end in zip(images_in(tokens), ends, strict=True):
            is_patch = [isinstance(token, Patch) for token in tokens[start:end]]
            images.append(Image(f"{image.key}/{encoder.version}", start, is_patch, encoder.features(image), image.grid))
        return cls(plain_ids(tokens), images)

    def for_engine(self, model_config: Any) -> dict[str, Any]:
        """Return what vLLM's own processing would have made of it."""
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        places = [
            PlaceholderRange(
                image.start, len(image.is_patch), None if all(image.is_patch) else torch.tensor(image.is_patch)
            )
            for image in self.images
        ]
        return {
            "type": "multimodal",
            "prompt_token_ids": self.ids,
            "mm_kwargs": MultiModalKwargsItems({"image": [_arguments(image, model_config) for image in self.images]}),
            "mm_hashes": {"image": [image.name for image in self.images]},
            "mm_placeholders": {"image": places},
        }


def options_for_images(processor_options: dict[str, Any]) -> dict[str, Any]:
    """vLLM sizes its cache of features by the largest image that the processor allows, and that needs a tokenizer."""
    return {
        "enable_mm_embeds": True,
        "skip_tokenizer_init": False,
        "mm_processor_kwargs": processor_options,
        "mm_processor_cache_gb": 0,
    }


@contextmanager
def keeping_deep_features(model_type: str | None) -> Iterator[None]:
    """Qwen3-VL adds features after its first layers too. vLLM would drop those on seeing that it has no tower."""
    with ExitStack() as stack:
        if model_type in _WITH_DEEP_FEATURES:
            module = import_module(f"vllm.model_executor.models.{model_type}")
            stack.enter_context(patch.object(module, "StageMissingLayer", ()))
        yield


def has_deep_features(model: Any) -> bool:
    return len(getattr(model, "deepstack_input_embeds", ())) > 0


@torch.inference_mode()
def clear_deep_features(model: Any) -> None:
    """vLLM counts on these being zero between passes, but they lie in the memory that it gives up to sleep."""
    for level in model.deepstack_input_embeds:
        level.zero_()


def _arguments(image: Image, model_config: Any) -> Any:
    from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalFieldElem, MultiModalKwargsItem

    features = image.features.flatten(1)
    stacked = MultiModalFieldConfig.batched("image").field
    if image.grid is None:
        # SmolVLM takes features of one length at a time, and vLLM batches only what agrees in its shared fields.
        length = MultiModalFieldElem(torch.tensor(len(features)), MultiModalFieldConfig.shared("image", 1).field)
        return MultiModalKwargsItem(image_embeds=MultiModalFieldElem(features, stacked), length=length)
    merge = model_config.hf_config.vision_config.spatial_merge_size
    grid = torch.tensor([1, image.grid[0] * merge, image.grid[1] * merge])
    return MultiModalKwargsItem(
        image_embeds=MultiModalFieldElem(features, MultiModalFieldConfig.flat("image", [slice(len(features))]).field),
        image_grid_thw=MultiModalFieldElem(grid, MultiModalFieldConfig.batched("image", keep_on_cpu=True).field),
    )
