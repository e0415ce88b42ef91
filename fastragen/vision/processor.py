"""A model's own processor, which says what tokens and what tensors an image becomes."""

import inspect
from collections import OrderedDict
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import transformers

from fastragen.data.images.patches import Grid, shown
from fastragen.data.images.pictures import Picture, picture_of
from fastragen.errors import ImageError, ModelError, UserError, first_line, missing_extra, suggest
from fastragen.model.hf.architecture import empty_model
from fastragen.model.hf.probe import abilities_of
from fastragen.model.io.weight_files import find_file

if TYPE_CHECKING:  # scoring imports this module, and must work without pydantic
    from fastragen.config.schema import VisionConfig

# How a model merges an image into its text cannot be probed, so each of these is tested.
WITH_GRID_POSITIONS = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
SEEING = (*WITH_GRID_POSITIONS, "idefics3")
_REMEMBERED = 4096  # images whose tokens are kept


class ImageProcessor:
    def __init__(
        self,
        location: str,
        config: Any,
        tokenizer: Any,
        options: "VisionConfig",
        inherited: dict[str, Any] | None = None,
    ) -> None:
        """Any model has one. transformers' processor is loaded when the first image comes.

        `inherited` has the options that an adapter or a checkpoint was trained with, which the config's override.
        """
        self._inherited = inherited or {}
        self._location = location
        self._config = config
        self._tokenizer = tokenizer
        self._options = options.processor
        self._max_images = options.max_images
        self._expansions: OrderedDict[str, tuple[list[int], Grid | None]] = OrderedDict()

    @cached_property
    def obstacle(self) -> str | None:
        """Why the model cannot be shown images, if it cannot."""
        if (kind := self._config.model_type) not in SEEING:
            has_tower = getattr(self._config, "vision_config", None) is not None
            nature = "can be trained on text only" if has_tower else "is a text-only model"
            return f"{self._location} ({kind}) {nature}. Take Qwen2.5-VL, Qwen3-VL, Qwen3.5 or the first SmolVLM."
        if not any(find_file(self._location, name) for name in ("preprocessor_config.json", "processor_config.json")):
            return f"{self._location} has no preprocessor_config.json. Save its processor beside it."
        if None in self._markup_tokens:
            return f"the tokenizer of {self._location} lacks the tokens that its config has for an image."
        if (obstacle := abilities_of(empty_model(self._config)).obstacle) is not None:
            return f"images need prefix sharing, which this model cannot have: {obstacle}."
        return None if find_spec("PIL") else str(missing_extra("that", "vision"))

    def require(self, reason: str = "The task gives images") -> None:
        if self.obstacle is not None:
            raise UserError(f"{reason}, but {self.obstacle}")

    def check_count(self, images: int) -> None:
        if images > self._max_images:
            raise ImageError(f"a prompt has {images:,} images, and vision.max_images is {self._max_images}.")

    @property
    def placeholder(self) -> int:
        return self._config.image_token_id

    @property
    def markup(self) -> str:
        """What the model's chat template writes for an image."""
        return "".join(self._markup_tokens)

    @property
    def _markup_tokens(self) -> list[Any]:
        around = [getattr(self._config, f"vision_{side}_token_id", None) for side in ("start", "end")]
        ids = [token for token in (around[0], self.placeholder, around[1]) if token is not None]
        return self._tokenizer.convert_ids_to_tokens(ids)

    def tokens_for(self, picture: Picture) -> list[int]:
        """Return what takes the place of the template's one placeholder: the patches, and any markers among them."""
        self.require()
        if picture.digest not in self._expansions:
            self._expansions[picture.digest] = self._expansion(picture)
        self._expansions.move_to_end(picture.digest)
        if len(self._expansions) > _REMEMBERED:
            self._expansions.popitem(last=False)
        ids, grid = self._expansions[picture.digest]
        return shown(picture, self.placeholder, ids.count(self.placeholder), grid).put_into(ids)

    def process(self, picture: Picture) -> Any:
        """Return the processor's output for a text that is this image alone."""
        processor = self._processor
        pixels = picture.pixels()
        text = self._tokenizer.convert_ids_to_tokens(self.placeholder)
        try:
            return processor(text=[text], images=[[pixels]], add_special_tokens=False, return_tensors="pt")
        except (ValueError, ZeroDivisionError) as error:
            size = f"{pixels.width} × {pixels.height}"
            raise ImageError(f"the model's processor refuses {picture.name}, of {size}: {first_line(error)}") from None

    def check(self) -> None:
        """Refuse options that the processor cannot work with."""
        try:
            self._expansion(blank_picture())
        except (ImageError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"vision.processor: {first_line(error)}") from error

    def _expansion(self, picture: Picture) -> tuple[list[int], Grid | None]:
        output = self.process(picture)
        grid = None
        if self._config.model_type in WITH_GRID_POSITIONS:
            _, rows, columns = (output["image_grid_thw"][0] // self._config.vision_config.spatial_merge_size).tolist()
            grid = rows, columns
        return output["input_ids"][0].tolist(), grid

    @cached_property
    def _processor(self) -> Any:
        """It is put together without the part for video, which would need torchvision."""
        whole: Any = transformers.PROCESSOR_MAPPING[type(self._config)]

        class ForImages(whole):
            def check_argument_for_proper_class(self, *_: Any) -> None:
                pass

        try:
            images = transformers.AutoImageProcessor.from_pretrained(self._location, **self._inherited | self._options)
            settings = whole.get_processor_dict(self._location)[0]
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise ModelError(f"cannot load the processor of {self._location} ({first_line(error)})") from error
        known = {*images.valid_kwargs.__annotations__, *images.to_dict()}
        for name in self._options.keys() - known:
            raise UserError(f"Unknown key vision.processor.{name}. {suggest(name, sorted(known))}")
        parameters = inspect.signature(whole.__init__).parameters
        parts = dict.fromkeys(whole.get_attributes()) | {"image_processor": images, "tokenizer": self._tokenizer}
        return ForImages(**{name: value for name, value in settings.items() if name in parameters} | parts)


def blank_picture() -> Picture:
    from PIL import Image

    return picture_of(Image.new("RGB", (64, 64), "white"), "a blank image")
