"""The images of saved episodes. Each is one file, named by its pixels, in `images/` beside the episodes' file."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fastragen.data.images.patches import images_in, plain_ids, shown
from fastragen.data.images.pictures import Illustrated, Picture, illustrate
from fastragen.errors import ImageError

FOLDER = "images"
_FILE = re.compile(rf"{FOLDER}/([0-9a-f]{{32}})\.[a-z]+")


def name_images(saved: dict[str, Any], keep: Callable[[str, Picture], None]) -> None:
    """In an episode's fields, replace each image by a file's name. `keep` is given the name and the image to save."""

    def file_of(picture: Picture) -> str | None:
        try:
            name = f"{FOLDER}/{picture.file_name}"
        except ImageError:  # it has cost the episode, whose error names it, or else it was never shown
            return None
        keep(name, picture)
        return name

    for holder, key in _texts_of(saved):
        if isinstance(text := holder[key], Illustrated):
            holder["parts"] = [part if isinstance(part, str) else {"image": file_of(part)} for part in text.parts]
    if found := images_in(saved["tokens"]):
        saved["tokens"] = plain_ids(saved["tokens"])
        saved["images"] = [
            {"file": file_of(image.picture), "start": start, "count": image.count, "grid": image.grid}
            for start, image in found
        ]


def with_images(saved: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Undo what `name_images` did to the tokens and the texts. No image is read yet."""
    episode = dict(saved)
    episode["messages"] = [dict(message) for message in episode["messages"]]
    episode["turns"] = [turn | {"calls": list(map(dict, turn["calls"]))} for turn in episode["turns"]]
    for holder, key in _texts_of(episode):
        if parts := holder.pop("parts", None):
            holder[key] = illustrate(
                part if isinstance(part, str) else saved_picture(part["image"], folder) for part in parts
            )
    if images := episode.pop("images", None):
        episode["tokens"] = _with_patches(episode["tokens"], images, folder)
    return episode


def saved_picture(name: str | None, folder: Path) -> Picture:
    if (match := _FILE.fullmatch(name or "")) is None:  # so an edited file cannot name one outside the folder
        return Picture(None, "an image of a saved episode", "it was not saved")
    return Picture(folder / match[0], "an image of a saved episode", known_digest=match[1])


def _with_patches(ids: Sequence[int], images: Sequence[Mapping[str, Any]], folder: Path) -> list[int]:
    tokens = list(ids)
    for image in images:
        start = image["start"]
        grid = None if image["grid"] is None else (image["grid"][0], image["grid"][1])
        own = shown(saved_picture(image["file"], folder), ids[start], image["count"], grid)
        tokens[start:] = own.put_into(tokens[start:])
    return tokens


def _texts_of(episode: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Return each object that has a text which may hold images, with that text's key."""
    return [
        *((message, "content") for message in episode["messages"]),
        *((turn, "observation") for turn in episode["turns"]),
        *((call, "result") for turn in episode["turns"] for call in turn["calls"]),
    ]
