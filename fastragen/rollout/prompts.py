"""The tokens that come before each turn's reply."""

from fastragen.config.schema import RolloutConfig
from fastragen.data.images.patches import images_in
from fastragen.data.messages import Observation, opening_messages, pictures_of
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.formats.protocol import Brief, ReplyFormat
from fastragen.rollout.instance import TaskInstance
from fastragen.rollout.outside.formats import TextFormat


def format_for(instance: TaskInstance, formats: Formats) -> ReplyFormat:
    return formats.choose(has_tools=bool(instance.tools), has_messages=not isinstance(instance.opening, str))


def brief_for(instance: TaskInstance, task: LoadedTask, config: RolloutConfig) -> Brief:
    schemas = [tool.schema for tool in instance.tools.values()]
    return Brief(instance.instruction, config.max_actions or task.max_actions, schemas)


def note_opening(
    episode: Episode, reply_format: ReplyFormat | TextFormat, brief: Brief, observation: Observation
) -> None:
    """Record what the first prompt is made of."""
    episode.format = reply_format.name
    if reply_format.name == "chat":
        episode.messages = opening_messages(brief.instruction, observation)
        episode.tools = list(brief.tools)


def next_prompt(
    episode: Episode, reply_format: ReplyFormat, brief: Brief, observation: Observation, window: int | None
) -> tuple[int, list[int]]:
    """Return where the next turn's context starts in the episode, and the tokens to append for that turn.

    The model sees `window` turns, the next one among them, or with None all of them.
    """
    start, prompt = _next_prompt(episode, reply_format, brief, observation, window)
    if (images := reply_format.template.images) is not None and pictures_of(observation):
        images.check_count(len(images_in(episode.tokens[start:] + prompt)))
    return start, prompt


def _next_prompt(
    episode: Episode, reply_format: ReplyFormat, brief: Brief, observation: Observation, window: int | None
) -> tuple[int, list[int]]:
    turns = episode.turns
    if turns and (window is None or len(turns) < window):
        return 0, reply_format.next_prompt(episode.tokens[-1], observation)
    # This is the first turn, or the oldest turn leaves the context. Either way a new conversation begins.
    shown = turns[len(turns) - window + 1 :] if turns and window else []
    observations: list[Observation] = [*(turn.observation for turn in shown), observation]
    prompt = reply_format.first_prompt(brief, observations[0])
    for turn, following in zip(shown, observations[1:], strict=True):
        prompt += episode.tokens[turn.start : turn.end]
        prompt += reply_format.next_prompt(episode.tokens[turn.end - 1], following)
    return len(episode.tokens), prompt
