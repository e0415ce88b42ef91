"""Run a model's vision encoder once for each distinct image, and gather its gradients if it is trained.

A sweep's passes take each image's features as constants, and add up their gradients. Afterwards the encoder goes
forward and backward once for each image, however many passes showed it.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fastragen.data.images.patches import Shown
from fastragen.distributed.world import World
from fastragen.errors import UserError
from fastragen.model.cpu_linear import faster_linears
from fastragen.model.hf.anatomy import tower_parameters
from fastragen.model.io.loading import Pretrained, set_buffers
from fastragen.model.lora import plain_weights
from fastragen.vision.processor import ImageProcessor, blank_picture

Run = Callable[[Callable[[], Tensor], bool], Tensor]  # calls its work with the model usable; told if it is the last


class ImageEncoder:
    """Ranks meet images at their own pace, so an encoder is never sharded. Its results are kept on the host."""

    def __init__(
        self,
        load: Callable[[], Any],
        processor: ImageProcessor,
        device: torch.device,
        capacity: int,
        is_trained: bool = False,
    ) -> None:
        """`load` gives a model that has its towers, and is called when one is needed. `capacity` is in bytes."""
        self.processor = processor
        self.device = device
        self.is_trained = is_trained
        self.version = 0  # of the weights
        self._encoded = 0
        self._load = load
        self._capacity = capacity
        self._cache: OrderedDict[int, Tensor] = OrderedDict()
        self._held = 0

    @cached_property
    def model(self) -> Any:
        return self._load()

    def features(self, image: Shown) -> Tensor:
        """Return what `encode` gives, from the cache if it is there."""
        if (features := self._cache.pop(image.key, None)) is None:
            # Alone, so that its rounding does not depend on what else was missing, and a resumed run is the same.
            with torch.no_grad(), faster_linears(self.model, self.device, frozen=False):
                features = encode(self.model, self.processor.process(image.picture), self.device).cpu()
            if len(features) != image.count:
                raise UserError(
                    f"The model's processor gives an image {image.count} tokens, but its encoder {len(features)}. "
                    "Check vision.processor."
                )
            self._encoded += 1
            self._held += features.nbytes
        self._cache[image.key] = features
        while self._held > self._capacity:
            self._held -= self._cache.popitem(last=False)[1].nbytes
        return features

    def take_count(self) -> int:
        """Return how many images were encoded since the last call."""
        count = self._encoded
        self._encoded = 0
        return count

    @torch.no_grad()
    def follow(self, trained: Any) -> None:
        """Take the current weights of a model whose encoder is trained. If it is sharded, all ranks must call this."""
        if trained is not self.model:
            own = tower_parameters(self.model)
            for name, weight in plain_weights(trained, self.device, next(iter(own.values())).dtype, own):
                own[name].copy_(weight)
        self._cache.clear()
        self._held = 0
        self.version += 1


class FeatureGradients:
    """Adds up the gradients of each image's features over a sweep, and then takes them through the encoder."""

    def __init__(self, encoder: ImageEncoder) -> None:
        self._encoder = encoder
        self._sums: dict[Shown, Tensor] = {}

    def features(self, image: Shown) -> Tensor:
        features = self._encoder.features(image)
        if not torch.is_grad_enabled():
            return features
        leaf = features.detach().float().requires_grad_()
        leaf.register_hook(partial(self._add, image))
        return leaf

    def backward(self, model: Any, run: Run, world: World) -> None:
        """Take the gradients through `model`'s encoder. All ranks must call this."""
        rounds = max(world.gather(len(self._sums)))
        if not rounds:
            return
        work = [(image.picture, gradient) for image, gradient in self._sums.items()]
        # Each pass gathers weights from every rank, so one with fewer images runs idle passes.
        work += [(blank_picture(), torch.zeros(()))] * (rounds - len(work))
        device = self._encoder.device
        for number, (picture, gradient) in enumerate(work, 1):
            processed = self._encoder.processor.process(picture)
            features = run(partial(encode, model, processed, device), number == rounds)
            (features * gradient.to(device)).sum().backward()

    def _add(self, image: Shown, gradient: Tensor) -> None:
        self._sums[image] = gradient + self._sums.get(image, 0)


def encode(model: Any, processed: Any, device: torch.device) -> Tensor:
    """Return one image's [patches, 1 + n, width]: its embeddings, and what Qwen3-VL adds after its first n layers."""
    find_features = model.base_model.get_image_features
    names = inspect.signature(find_features).parameters
    output = find_features(**{name: processed[name].to(device) for name in names if name in processed})
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.stack([torch.cat(list(level)) if level[0].ndim == 2 else level for level in levels], 1)


def load_towers(location: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Return a model of which only the towers have weights."""
    source = Pretrained(location)
    model = source.empty(dtype).requires_grad_(False)
    for name, parameter in tower_parameters(model).items():
        weight = source.read(name).to(device, dtype, memory_format=torch.contiguous_format, copy=True)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(weight, False))
    set_buffers(model, source.buffers(), device)
    return model
