"""The files that say how a model's images and sound are prepared, and what a run changes in them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastragen.model.io.weight_files import find_file

ProcessorFiles = dict[str, bytes]  # by their names

_IMAGES = "preprocessor_config.json"
_WHOLE = "processor_config.json"  # newer models have the settings for images in this one, which then counts
_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = ("audio_tokenizer_config.json", _TEMPLATE, _IMAGES, _WHOLE, "video_preprocessor_config.json")


def read_processor_files(name: str) -> ProcessorFiles:
    return {file: Path(path).read_bytes() for file in PROCESSOR_FILES if (path := find_file(name, file))}


def write_processor_files(files: ProcessorFiles, folder: Path) -> None:
    for name, contents in files.items():
        (folder / name).write_bytes(contents)


def image_settings(files: ProcessorFiles) -> dict[str, Any]:
    return json.loads(files.get(_WHOLE, b"{}")).get("image_processor") or json.loads(files.get(_IMAGES, b"{}"))


def with_changes(files: ProcessorFiles, image_options: Mapping[str, Any], template: str | None) -> ProcessorFiles:
    """Return the files with these options for images, and with this chat template in place of any that they hold."""
    changed = dict(files)
    for name in files.keys() & {_IMAGES, _WHOLE, _TEMPLATE}:
        settings = json.loads(files[name])
        if name == _IMAGES:
            settings.update(image_options)
        if "image_processor" in settings:
            settings["image_processor"].update(image_options)
        if "chat_template" in settings and template is not None:  # a processor prefers this to the tokenizer's
            settings["chat_template"] = template
        if settings != json.loads(files[name]):
            changed[name] = json.dumps(settings, indent=2).encode() + b"\n"
    return changed
