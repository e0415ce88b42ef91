"""Read the rollouts that a run has saved, to imitate them."""

from dataclasses import fields, replace

from fastragen.data.messages import Observation
from fastragen.data.patches import images_in
from fastragen.data.rows import Row
from fastragen.data.saved_images import with_images
from fastragen.episode import ROLLOUTS_VERSION, Episode, ToolCall, Turn
from fastragen.errors import first_line
from fastragen.rollout.demonstrations.transcriber import Exchange
from fastragen.rollout.formats import Brief, Draft, ReplyFormat

_COMPARED = 8  # tokens at the end of a prompt


def read_episode(row: Row) -> Episode:
    if (version := row.cells.get("version")) != ROLLOUTS_VERSION:
        raise row.error(f"its format version is {version!r}, and this fastragen reads {ROLLOUTS_VERSION}.")
    try:
        saved = with_images(row.cells, row.folder)
        values = {field.name: saved[field.name] for field in fields(Episode) if field.name in saved}
        values["turns"] = [
            Turn(**turn | {"calls": [ToolCall(**call) for call in turn.get("calls", ())]}) for turn in values["turns"]
        ]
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

    return episode.usable and all(map(is_sound, episode.turns))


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


def as_exchanges(episode: Episode, reply_format: ReplyFormat, brief: Brief) -> tuple[Brief, list[Exchange]]:
    """Return what was said, so that it can be encoded for another model."""
    if episode.messages:
        brief = replace(brief, instruction="", tools=episode.tools)
    exchanges = []
    observation: Observation = episode.messages
    for turn in episode.turns:
        if turn.content is None:
            draft = Draft(reply_format.read_message(turn.reply)[0], turn.actions)
        else:
            draft = Draft(turn.thought or "", [turn.content], turn.calls)
        exchanges.append(Exchange(observation or turn.observation, draft, turn.rewards))
        observation = [call.as_result() for call in turn.calls]
    return brief, exchanges
