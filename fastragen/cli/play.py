"""`fastragen play`: a person stands in for the engine, so prompts and rewards come from the trainer's own driver."""

import argparse
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fastragen.cli.shared import add_config, read_config
from fastragen.config.schema import Config
from fastragen.data.images.patches import Patch, images_in
from fastragen.data.images.pictures import Picture
from fastragen.engines.protocol import Begun, Completion, Request, Sampling
from fastragen.envs.task.mixture import Mixture, config_key
from fastragen.envs.task.registry import load_task
from fastragen.envs.task.tools import typed_call
from fastragen.episode import AGENT_ERROR, PROMPT_END, Episode
from fastragen.errors import RunError, UserError, suggest
from fastragen.terminal import one_line, printable

if TYPE_CHECKING:
    from fastragen.rollout.formats.choice import Formats

_HELP = {
    "tags": "Type an answer, and the tags are put around it for you. A reply with a tag in it is sent as it is, and "
    "scored as a model's would be.",
    "chat": "Type a reply, which is sent as it is. To call a tool, you can write name(argument=1), or one such call on "
    "each of several lines.",
}
_KEYS = "For several lines, put them between ``` lines. Ctrl-D ends the game."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--seed", type=int, default=0, help="the task's seed, as saved with each rollout")
    parser.add_argument("--split", choices=("train", "val"), default="train")
    parser.add_argument("--task", metavar="LABEL", help="which task of a mixture")


def run(arguments: argparse.Namespace) -> None:
    config = read_config(arguments)
    if arguments.seed < 0:
        raise UserError(f"--seed must be 0 or more, not {arguments.seed}.")
    play(config, arguments.seed, arguments.split, arguments.task)


def play(config: Config, seed: int, split: str, label: str | None) -> None:
    from fastragen.rollout.driver import Driver
    from fastragen.rollout.formats.choice import Formats
    from fastragen.rollout.scoring import penalize_forfeits
    from fastragen.startup.images import check_images, image_processor
    from fastragen.startup.preflight import context_length
    from fastragen.startup.trained import inspect_start

    mixture = Mixture(config.env)
    if label is not None and label not in mixture.configs:
        raise UserError(
            f"--task: the config has no task labelled {label!r}. {suggest(label, filter(None, mixture.configs))}"
        )
    episode = Episode(0, seed, task=label or mixture.draw(0)[0])
    task = load_task(mixture.configs[episode.task], config_key(episode.task), config.needs_a_reward)
    model, tokenizer = inspect_start(config)
    images = image_processor(config, model, tokenizer)
    check_images(config, {episode.task: task}, images)
    formats = Formats(tokenizer, config.rollout, images)
    person = _Person(formats, episode)
    context = context_length(config, model.get_text_config())
    rollout = config.rollout.model_copy(
        update={"outage_wait": 0, "episode_timeout": None}
    )  # a person types slowly, and once
    driver = Driver(person, formats, {episode.task: task}, rollout, context)
    try:
        driver.play([episode], split, Sampling(), [0])
    except EOFError:
        print("\n── stopped")
        return
    if episode.error is not None:
        raise RunError(f"The task failed, and training would leave this episode out.\n{episode.error}")
    if AGENT_ERROR in episode.notes:
        print(printable(f"── the agent failed\n{episode.notes[AGENT_ERROR]}"))
    penalize_forfeits([episode])
    person.show_rewards(has_ended=True)
    for name, value in episode.rewards.items():
        print(f"── {one_line(name)} gave {value + 0:g}")
    ending = "success" if episode.success else "out of context" if episode.out_of_context else "no success"
    print(f"── return {episode.total_reward:g}, {ending}")


class _Person:
    """An engine whose replies are typed in."""

    loaded = awake = staticmethod(nullcontext)
    tokens_computed = 0

    def __init__(self, formats: "Formats", episode: Episode) -> None:
        self.formats = formats
        self.episode = episode
        self.seen: list[int] = []
        self.waiting: deque[tuple[int, Request]] = deque()  # an agent may make several calls at once
        self.replies = 0

    def recall(self, replies: Sequence[list[int]]) -> None:
        pass

    def unfinished(self) -> dict[int, Begun]:
        return {}

    def submit(self, key: int, request: Request) -> None:
        self.waiting.append((key, request))

    def step(self) -> list[tuple[int, Completion]]:
        episode = self.episode
        key, self.request = self.waiting.popleft()
        self.prompt = self.request.prompt
        self.replies += 1
        if self.replies == 1:
            print(_HELP[episode.format], _KEYS, file=sys.stderr)
        self.show_rewards()
        continues = self.prompt[: len(self.seen)] == self.seen
        note = "" if continues else ", in a new context"
        print(f"── turn {self.replies}, {len(self.prompt)} tokens{note}")
        unseen = self.prompt[len(self.seen) :] if continues else self.prompt
        one_patch_each = [token for token in unseen if not (isinstance(token, Patch) and token.number)]
        print(printable(self.formats.named(episode.format).template.decode(one_patch_each)))
        for _, image in images_in(unseen):
            print(f"── an image of {image.count} tokens: {self._saved(image.picture)}")
        tokens, length = self._in_chat(_read()) if episode.format == "chat" else self._in_tags(_read())
        if length > (limit := self.formats.config.max_tokens):
            print(f"── that is {length} tokens; a model would be cut off at rollout.max_tokens, {limit}")
        self.seen = self.prompt + tokens
        return [(key, Completion(tokens, [0.0] * len(tokens), "complete"))]

    def _saved(self, picture: Picture) -> Path:
        path = self.image_folder / picture.file_name
        path.write_bytes(picture.file())
        return path

    @cached_property
    def image_folder(self) -> Path:
        """A folder that is never removed, so that the last image can be opened after the episode has ended."""
        return Path(tempfile.mkdtemp(prefix="fastragen-play-"))

    def _in_chat(self, typed: str) -> tuple[list[int], int]:
        """Return the reply's tokens, and how many of them a model would have to sample."""
        from fastragen.rollout.formats.protocol import Draft

        chat = self.formats.chat
        lines = [line for line in typed.splitlines() if line.strip() not in ("", "```")]
        calls = [call for line in lines if (call := typed_call(line, self.episode.tools))]
        prompt_end = self.prompt[-PROMPT_END:]
        if calls and len(calls) == len(lines):
            tokens = chat.write(prompt_end, Draft("", [], calls))
            print(f"── sent as {printable(chat.template.decode(tokens))}")
            return tokens, len(tokens)
        if chat.markers.opened_by(chat.template.decode(prompt_end)) and chat.markers.closing not in typed:
            typed = chat.markers.closing + typed
            print(f"── sent as {printable(typed)}")
        tokens = chat.ended(chat.template.continuation(typed))
        return tokens, len(tokens)

    def _in_tags(self, typed: str) -> tuple[list[int], int]:
        """Return the reply's tokens, and how many of them a model would have to sample."""
        from fastragen.rollout.formats.tags import ANSWER, END_ANSWER, END_THINK, TAGS

        tags = self.formats.tags
        if any(tag in typed for tag in TAGS):
            tokens = self._as_a_model_would_end_it(tags.template.continuation(typed))
            return tokens, len(tokens)
        reply = (END_THINK + ANSWER if tags.think else "") + typed + END_ANSWER
        print(f"── sent as {printable(reply)}")
        tokens = tags.template.continuation(reply)
        return tokens, len(tags.template.continuation(typed) if tags.closes_answers else tokens)

    def _as_a_model_would_end_it(self, tokens: list[int]) -> list[int]:
        """Cut a reply off where its answer ends."""
        ends = (end for end in range(1, len(tokens)) if self.request.is_complete(tokens[:end]))
        return tokens[: next(ends, len(tokens))]

    def show_rewards(self, has_ended: bool = False) -> None:
        for turn in self.episode.turns[-1:]:
            rewards = ", ".join(f"{reward + 0:g}" for reward in turn.rewards)
            note = " (the last is the penalty for an invalid turn)" if turn.invalid else ""
            if rewards:
                print(f"── reward {rewards}{note}")
            if any(call.result for call in turn.calls) and has_ended:  # or else the next prompt shows them
                print(*(f"── {one_line(f'{call.name} returned {call.result}')}" for call in turn.calls), sep="\n")


def _read() -> str:
    """Read a line, or several if they are between ``` lines."""
    lines = [input("> ")]
    while sum(line.count("```") for line in lines) % 2:
        lines.append(input("  "))
    return "\n".join(lines)
