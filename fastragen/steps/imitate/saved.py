"""Read the rollouts that a run has saved, to imitate them."""

import math
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from fastragen.config.loading import load_saved_config
from fastragen.data.images.patches import images_in
from fastragen.data.images.saved import with_images
from fastragen.data.messages import Observation
from fastragen.data.rows import Row
from fastragen.envs.task.data import shared
from fastragen.episode import ROLLOUTS_VERSION, Episode, ToolCall, Turn
from fastragen.errors import first_line
from fastragen.rollout.formats.protocol import Brief, Draft, ReplyFormat
from fastragen.rollout.formats.tags import END_ANSWER, END_THINK
from fastragen.run.migrations import current_episode
from fastragen.steps.imitate.transcriber import Exchange, Learnt

_COMPARED = 8  # tokens at the end of a prompt


def read_episode(row: Row) -> Episode:
    if (version := row.cells.get("version")) != ROLLOUTS_VERSION:
        raise row.error(f"its format version is {version!r}, and this fastragen reads {ROLLOUTS_VERSION}.")
    if row.cells.get("turns") and row.cells.get("tokens") == []:
        raise row.error("it is an outside model's episode, which has no tokens to imitate. Give chat messages.")
    try:
        saved = with_images(current_episode(row.cells), row.folder)
        values = {field.name: saved[field.name] for field in fields(Episode) if field.name in saved}
        values["turns"] = [
            Turn(**turn | {"calls": [ToolCall(**call) for call in turn["calls"]]}) for turn in values["turns"]
        ]
        values["cut_off"] = saved["cut_off"] or []
        episode = Episode(**values)
        is_whole = all(0 < position < len(episode.tokens) for position in episode.sampled) and all(
            0 <= turn.context < turn.start < turn.end <= len(episode.tokens) for turn in episode.turns
        )
    except (TypeError, LookupError, AttributeError) as error:
        raise row.error(f"it is not an episode as a run saves it ({first_line(error)}).") from None
    if not is_whole:
        raise row.error("its turns or sampled positions lie outside its tokens.")
    return episode


def can_be_imitated(episode: Episode) -> bool:
    def is_sound(turn: Turn) -> bool:
        return all(call.failure != "malformed" for call in turn.calls) and any([*turn.actions, *turn.calls])

    return episode.usable and episode.forfeit is None and all(map(is_sound, episode.turns))


def learnt_of_turns(episode: Episode, row: Row, reply_format: ReplyFormat, is_vouched_for: bool) -> list[Learnt]:
    """Return what each turn teaches. A reply that was cut off teaches nothing.

    If the rollout went on to close it for the model, and its success `is_vouched_for`, the model's own words count.
    """
    is_listed = current_episode(row.cells)["cut_off"] is not None
    learnt: list[Learnt] = []
    for turn, (sampled, _) in zip(episode.turns, episode.turn_spans(), strict=True):
        was_closed = sampled < turn.end - turn.start
        has_closed_answer = episode.format == "tags" and END_ANSWER in turn.reply
        if not sampled or not (has_closed_answer or _has_ended(episode, turn, row, reply_format, is_listed)):
            learnt.append("nothing")
        else:
            learnt.append("all" if not was_closed else "words" if is_vouched_for else "nothing")
    return learnt


def with_loss_on(episode: Episode, learnt: list[Learnt]) -> Episode:
    """Return the episode without loss on the turns that teach nothing."""
    spans = [range(turn.start, turn.end) for turn, own in zip(episode.turns, learnt, strict=True) if own == "nothing"]
    masked = {position for span in spans for position in span}
    kept = [number for number, position in enumerate(episode.sampled) if position not in masked]
    logprobs = [episode.logprobs[number] for number in kept if number < len(episode.logprobs)]
    return replace(episode, sampled=[episode.sampled[number] for number in kept], logprobs=logprobs)


def _has_ended(episode: Episode, turn: Turn, row: Row, reply_format: ReplyFormat, is_listed: bool) -> bool:
    """Whether the model ended a reply, or an agent's stop text did. `is_listed` says that its file records cut-offs."""
    if turn.end in episode.cut_off:
        return False
    if turn.shared is not None and (is_listed or not turn.reply.rstrip().endswith(turn.content or "")):
        return True
    # A reply's text lacks its end token.
    tokens = episode.tokens[turn.start : turn.end]
    if reply_format.template.decode(tokens) == turn.reply:
        return tokens[-1] in reply_format.end_tokens
    if is_listed or reply_format.template.decode(tokens[:-1]) == turn.reply:
        return True
    # Its tokens are of another tokenizer, so only its length can tell.
    return len(tokens) < _max_tokens(row.folder) and not (episode.out_of_context and turn is episode.turns[-1])


def _max_tokens(folder: Path) -> float:
    """Return the limit on a reply in the run that has saved these rollouts, if they still lie in its folder."""
    path = folder.with_name("config.yaml") if folder.name == "rollouts" else None
    if path is None or not path.is_file():
        return math.inf
    return shared(f"config in {path}", partial(load_saved_config, path)).rollout.max_tokens


def is_in_own_tokens(episode: Episode, reply_format: ReplyFormat, context: int) -> bool:
    """Whether this format, with its tokenizer and template, ends a prompt and reads the replies as the episode has."""
    if episode.format != reply_format.name:
        return False
    images = reply_format.template.images
    for start, image in images_in(episode.tokens):
        if images is None or episode.tokens[start] not in images.tokens_for(image.picture):
            return False
    first = episode.turns[0]
    prompt = reply_format.first_prompt(Brief(tools=episode.tools), episode.messages or first.observation)
    # The tags format does not record its instruction, nor an agent's episode which of its tools the first call had.
    compared = len(prompt) if episode.messages and not has_branches(episode) else _COMPARED
    return episode.tokens[: first.start][-compared:] == prompt[-compared:] and all(
        turn.end - turn.context <= context
        and reply_format.parse([], episode.tokens[turn.start : turn.end], Brief()).text == turn.reply
        for turn in episode.turns
    )


def has_branches(episode: Episode) -> bool:
    """Whether an agent's calls make several conversations, of which only the first one's messages are saved."""
    return episode.turns[0].shared is not None and episode.turns[-1].context > 0


def as_exchanges(episode: Episode, brief: Brief, learnt: list[Learnt]) -> tuple[Brief, list[Exchange]]:
    """Return what was said, so that it can be encoded for another model."""
    if episode.messages:
        brief = replace(brief, instruction="", tools=episode.tools)
    exchanges = []
    observation: Observation = episode.messages
    for turn, own in zip(episode.turns, learnt, strict=True):
        if turn.content is None:
            draft = Draft(turn.reply.partition(END_THINK)[0] if turn.reasoning_end > turn.start else "", turn.actions)
        else:
            draft = Draft(turn.thought or "", [turn.content], turn.calls)
        exchanges.append(Exchange(observation or turn.observation, draft, turn.rewards, own))
        observation = [call.as_result() for call in turn.calls]
    return brief, exchanges
