"""`fastragen show`: saved episodes as text."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastragen.errors import UserError
from fastragen.run.reading import read_episodes
from fastragen.terminal import one_line, printable

Saved = dict[str, Any]  # an episode, as docs/reference/files.md describes it

OUTCOMES: dict[str, Callable[[Saved], bool]] = {
    "success": lambda episode: episode["success"] and not episode["error"],
    "failure": lambda episode: not episode["success"] and not episode["error"],
    "error": lambda episode: bool(episode["error"]) or episode["forfeit"] == "agent_failed",
    "invalid": lambda episode: any(turn["invalid"] for turn in episode["turns"]),
    "tool-error": lambda episode: any(
        call["failure"] not in (None, "not_run") for turn in episode["turns"] for call in turn["calls"]
    ),
    "kept": lambda episode: episode["kept"],
    "dropped": lambda episode: not episode["kept"],
}
_MARGIN = 9
_LABELS = {"user": "task", "assistant": "model", "developer": "system"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="RUN_DIR", help="or an evaluation's folder, or a file of episodes")
    add("--step", type=int, metavar="N", help="by default the latest")
    add("--split", choices=("train", "val"), default="train")
    add("--group", type=int, metavar="G", help="only the episodes of this prompt")
    add("--outcome", choices=OUTCOMES, help="kept and dropped are by the filter")
    add("--limit", type=int, default=0, metavar="N", help="at most N episodes; by default all")


def run(arguments: argparse.Namespace) -> None:
    if arguments.limit < 0:
        raise UserError(f"--limit must be 0, for all episodes, or more, not {arguments.limit}.")
    choice = arguments.step, arguments.split, arguments.group, arguments.outcome, arguments.limit
    print(show(Path(arguments.source).expanduser(), *choice))


def show(source: Path, step: int | None, split: str, group: int | None, outcome: str | None, limit: int) -> str:
    """Return the chosen episodes of one step. With a `limit` of 0, all of them."""
    path = _find_file(source, step, split)
    episodes = read_episodes(path)
    groups = sorted({episode["group"] for episode in episodes})
    if group is not None and group not in groups:
        raise UserError(f"{path} has no group {group}. It has {_listing(groups)}.")
    chosen = [
        (number, episode)
        for number, episode in enumerate(episodes, 1)
        if group in (None, episode["group"]) and (outcome is None or OUTCOMES[outcome](episode))
    ]
    shown = chosen[: limit or None]
    blocks = ["\n".join(_lines(number, episode)) for number, episode in shown]
    ending = f"Shown: {len(shown)} of the {len(episodes)} episodes in {path}."
    if len(shown) < len(chosen):
        ending += f" --limit 0 shows all {len(chosen)} that match."
    return "\n\n".join([*blocks, one_line(ending)])


def call_text(call: dict[str, Any]) -> str:
    """Write a saved tool call as `name(argument=1)`."""
    arguments = ", ".join(
        f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call["arguments"].items()
    )
    return f"{call['name']}({arguments})" if call["name"] else "(a call that cannot be read)"


def result_text(call: dict[str, Any]) -> str:
    return "(not run, as the episode had ended)" if call["failure"] == "not_run" else call["result"]


def _find_file(source: Path, step: int | None, split: str) -> Path:
    if (source / "episodes.jsonl").is_file():  # an evaluation's folder
        source /= "episodes.jsonl"
    if source.is_file():
        if step is not None:
            raise UserError(f"{source} holds one step. Leave out --step, or give a run's folder.")
        return source
    if not (source / "metrics.jsonl").is_file():
        raise UserError(f"{source} is not a run's folder. Give the output_dir, an evaluation's folder or a file.")
    paths = (source / "rollouts").glob(f"{split}_*.jsonl")
    saved = {int(number): path for path in paths if (number := path.stem.partition("_")[2]).isdecimal()}
    name = "training" if split == "train" else "validation"
    if not saved:
        raise UserError(f"The run in {source} has saved no {name} episodes. See rollout.save_every.")
    if step is not None and step not in saved:
        raise UserError(f"{source} has no {name} episodes of step {step}. It has those of {_listing(sorted(saved))}.")
    return saved[max(saved) if step is None else step]


def _lines(number: int, episode: Saved) -> Iterator[str]:
    place = [f"step {episode['step']}", f"episode {number}", episode["task"], f"group {episode['group']}"]
    result = [f"return {episode['return']:g}", "success" if episode["success"] else "no success"]
    result = ["no reward"] if episode["unrewarded"] else result
    result += [words for key, words in (("kept", "trained on"), ("out_of_context", "out of context")) if episode[key]]
    result += [episode["forfeit"].replace("_", " ")] if episode["forfeit"] else []
    result += [f"{name} {value:g}" for name, value in (episode["rewards"] | episode["metrics"]).items()]
    yield one_line(f"── {', '.join(filter(None, place))}, seed {episode['seed']}: {', '.join(result)}")
    for message in episode["messages"][:-1]:
        yield _labelled(_LABELS.get(message["role"], message["role"]), _with_files(message, message["content"]))
    calls: list[dict[str, Any]] = []
    for turn in episode["turns"]:
        if not calls:  # or else their results are the observation
            yield _labelled("task", _with_files(turn, turn["observation"]))
        yield _labelled("model", turn["reply"])
        calls = turn["calls"]
        for call in calls:
            yield _labelled("tool", f"{one_line(call_text(call))} → {_with_files(call, result_text(call))}")
        if turn["rewards"]:
            rewards = ", ".join(f"{reward + 0:g}" for reward in turn["rewards"])
            yield _labelled("reward", rewards + (" (the turn was invalid)" if turn["invalid"] else ""))
    for name, text in episode["notes"].items():
        yield _labelled("note", f"{one_line(name)}: {text}")
    if episode["error"]:
        yield _labelled("error", episode["error"])


def _with_files(holder: dict[str, Any], text: str) -> str:
    """Return a text with each image's file in place of the image. `holder` is its message, turn or call."""
    parts = holder.get("parts", [text])
    return "".join(part if isinstance(part, str) else f"[{part['image'] or 'a broken image'}]" for part in parts)


def _labelled(label: str, text: str) -> str:
    """Indent every line, so that no text can pass for a heading or a label."""
    return f"{one_line(label):>{_MARGIN - 3}} │ " + f"\n{'│':>{_MARGIN - 1}} ".join(printable(text).split("\n"))


def _listing(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers if len(numbers) <= 8 else [*numbers[:3], "…", *numbers[-3:]]))
