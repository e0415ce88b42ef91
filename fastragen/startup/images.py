"""Decide whether a run can show images, and give each of its models an encoder."""

import logging
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch

from fastragen.config.schema import Config
from fastragen.data.images.patches import images_in
from fastragen.data.messages import pictures_of
from fastragen.distributed.world import World
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode
from fastragen.errors import ModelError, first_line
from fastragen.model.io.loading import Pretrained
from fastragen.rollout.instance import TaskInstance
from fastragen.startup.machine import GIB
from fastragen.startup.trained import base_of, inherited_image_options, starting_model
from fastragen.vision.encoder import ImageEncoder, load_towers
from fastragen.vision.processor import ImageProcessor

logger = logging.getLogger(__name__)


class Encoders(NamedTuple):
    policy: ImageEncoder
    starting: ImageEncoder  # for the reference and the critic. It is the policy's, unless that is trained.


def image_processor(config: Config, model_config: Any, tokenizer: Any) -> ImageProcessor:
    name = starting_model(config)
    return ImageProcessor(
        base_of(name), model_config, tokenizer, config.vision, inherited_image_options(name, tokenizer)
    )


def check_images(config: Config, tasks: dict[str, LoadedTask], images: ImageProcessor) -> None:
    """Refuse images for a model that cannot see them, and options that its processor does not take."""
    if config.vision.train or config.vision.processor:
        images.require("vision.train is set" if config.vision.train else "vision.processor is set")
    for label, task in tasks.items():
        if task.gives_images or (task.gives_images is None and images.obstacle and _opens_with_an_image(task, config)):
            source = " (from its data, unless env.image_column=false)" if task.data_digest else ""
            images.require(f"The task {label}".strip() + f" gives images{source}")
    if config.vision.processor or any(task.gives_images for task in tasks.values()):
        images.check()


def make_encoders(
    config: Config, images: ImageProcessor, whole_policy: Any, device: torch.device, dtype: torch.dtype
) -> Encoders:
    """`whole_policy` is None if the policy is sharded. The towers are then read again, when the first image comes."""
    read = partial(load_towers, config.model.location, device, dtype)
    capacity = int(config.vision.cache_gib * GIB)

    def load_for_policy() -> Any:
        if missing := Pretrained(config.model.location).missing:
            raise ModelError(f"{config.model.name} has no weights for {min(missing)}, so it cannot be shown images.")
        return read() if whole_policy is None else whole_policy

    policy = ImageEncoder(load_for_policy, images, device, capacity, config.vision.train)
    return Encoders(policy, ImageEncoder(read, images, device, capacity) if config.vision.train else policy)


def count_images(encoders: Encoders, episodes: list[Episode], world: World) -> dict[str, float]:
    shown = {image for episode in episodes for _, image in images_in(episode.tokens)}
    encoded = sum(world.gather(sum(encoder.take_count() for encoder in set(encoders))))
    return {"images/distinct": len(shown), "images/encoded": encoded}


def _opens_with_an_image(task: LoadedTask, config: Config) -> bool:
    try:
        with closing(TaskInstance(task, 0, "val", config.rollout.env_timeout)) as instance:
            return bool(pictures_of(instance.opening))
    except Exception as error:  # it may cost only some episodes, and is reported when it does
        logger.info("Resetting a task to look for images raised %s", first_line(error))
        return False
