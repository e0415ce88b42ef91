"""Bring what an earlier release stored to today's form. Readers go through here, and then index plainly.

Every format is still at version 1, and has only gained fields and files.

Both ba9744c and 1fbdb0a:
- lack an episode's `forfeit`, `unjudged`, `unrewarded` and `cut_off`, and a turn's `versions`;
- wrote no settings.jsonl, and no `replies` in a checkpoint's progress.json;
- left secrets in config.yaml, and in the errors of saved episodes;
- wrote no base_model.json, so their starting model is not checked.

ba9744c also:
- lacks an episode's `pilot`, `metrics`, `rewards` and `notes`, and all that the chat format added to it and its turns;
- lacks `screening` in a checkpoint's progress.json, and wrote no data.json, so its data is not checked;
- built Qwen3.5, Llama 4, Mllama and Emu3 as their language model alone, whose weights have other names;
- saved other models' untrained towers in its checkpoints, which `Checkpoints.load` passes over.

1fbdb0a left the run's image options out of model/, so `fastragen export` takes them from the run's config.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastragen.config.loading import load_saved_config, read_values
from fastragen.errors import UserError
from fastragen.redaction import remember_secrets, without_secrets

_TEXT_ONLY_PREFIXES = {"model.language_model.": "model.", "model.text_model.": "model.", "language_model.": ""}


def current_episode(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved episode with all of today's fields.

    `cut_off` is None if it was not recorded. Unlike an empty list, that does not mean that every reply is whole.
    """
    lacking: dict[str, Any] = {"forfeit": None, "unjudged": False, "unrewarded": False, "cut_off": None}
    lacking |= {"pilot": False, "metrics": {}, "rewards": {}, "notes": {}}
    lacking |= {"format": "tags", "messages": [], "tools": []}
    return {**lacking, **saved, "turns": [_current_turn(turn) for turn in saved["turns"]]}


def hide_old_secrets(episodes: list[dict[str, Any]], path: Path) -> None:
    """In the episodes that were read from `path`, hide any secret of their config that an error or a note quotes."""
    for folder in path.absolute().parents[:2]:  # an evaluation's, or a run's
        with suppress(UserError):  # episodes can be read without their config
            remember_secrets(read_values(str(folder / "config.yaml")))
    for episode in episodes:
        episode["error"] = episode.get("error") and without_secrets(episode["error"])
        episode["notes"] = {name: without_secrets(text) for name, text in episode["notes"].items()}
        for call in (call for turn in episode["turns"] for call in turn["calls"] if call["failure"]):
            call["result"] = without_secrets(call["result"])


def current_progress(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's progress.json with all of today's fields."""
    return {"screening": {}, "replies": []} | saved


def unrecorded_settings(run: Path) -> dict[str, Any]:
    """Return the settings of a run that has no settings.jsonl. Those in its config.yaml stand for all of its steps."""
    return load_saved_config(run / "config.yaml").written_out()


def text_only_name(name: str) -> str:
    """Return what a parameter or a module of a composite model is called in its language model's own class."""
    for prefix, old_prefix in _TEXT_ONLY_PREFIXES.items():
        if name.startswith(prefix):
            return old_prefix + name.removeprefix(prefix)
    return name


def has_text_only_names(stored: Collection[str], trained: Collection[str]) -> bool:
    """Whether a checkpoint with these `stored` keys holds the `trained` parameters under their text-only names."""
    has_own_names = all(f"model.{name}" in stored for name in trained)
    return not has_own_names and all(f"model.{text_only_name(name)}" in stored for name in trained)


def with_text_only_names(tensors: dict[str, Any]) -> dict[str, Any]:
    """Return a run's state under those names, so that such a checkpoint can be loaded into it."""
    return {
        text_only_name(key): with_text_only_names(value) if isinstance(value, dict) else value
        for key, value in tensors.items()
    }


def _current_turn(saved: dict[str, Any]) -> dict[str, Any]:
    lacking: dict[str, Any] = {"reasoning_offset": 0, "thought": None, "content": None, "calls": [], "shared": None}
    return lacking | {"versions": None} | saved
