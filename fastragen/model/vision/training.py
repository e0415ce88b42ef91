"""Gradients for a vision encoder that is trained.

A sweep's passes take each image's features as constants, and add up their gradients. Afterwards the encoder goes
forward and backward once for each image, however many passes showed it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastragen.data.patches import Shown
from fastragen.distributed.world import World
from fastragen.model.vision.encoder import ImageEncoder, encode
from fastragen.model.vision.processor import blank_picture

Run = Callable[[Callable[[], Tensor], bool], Tensor]  # calls its work with the model usable; told if it is the last


class FeatureGradients:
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
