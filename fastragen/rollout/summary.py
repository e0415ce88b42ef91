"""Report on a batch of episodes: its metrics, the faults that stop a run, and notices of lesser ones."""

import logging
import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from fastragen.episode import AGENT_ERROR, Episode, by_group
from fastragen.errors import RunError, UserError
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.outside.episodes import text_turns

logger = logging.getLogger(__name__)

_ENOUGH_CALLS = 4  # fewer could well be the model's own mistakes


def summarize(episodes: list[Episode], split: str, sample: list[Episode] | None = None) -> dict[str, float]:
    """Return the metrics of all the episodes, and then those of each task of a mixture.

    Counts are always of all the episodes. If a `sample` of them is given, means are of that.
    """
    sample = episodes if sample is None else sample
    metrics = {f"{split}/{name}": value for name, value in _summary(episodes, sample, split).items()}
    for task in filter(None, dict.fromkeys(episode.task for episode in episodes)):
        own = _summary([e for e in episodes if e.task == task], [e for e in sample if e.task == task], split)
        metrics |= {f"{split}/{task}/{name}": value for name, value in own.items()}
    return metrics


def summarize_validation(episodes: list[Episode], samples: int) -> dict[str, float]:
    """Return the metrics of a validation. If it played each task several times, they include pass@k."""
    metrics = summarize(episodes, "val")
    for label in dict.fromkeys(["", *(episode.task for episode in episodes)]) if samples > 1 else ():
        own = [episode for episode in episodes if label in ("", episode.task)]
        values = {"tasks": len(by_group(own))} | pass_rates(own, samples)
        metrics |= {"/".join(filter(None, ["val", label, name])): value for name, value in values.items()}
    return metrics


def pass_rates(episodes: list[Episode], samples: int) -> dict[str, float]:
    """Return pass@k over groups of `samples` episodes, for each power of two up to that number, and for itself."""
    rewarded = {episode.group for episode in _rewarded_if_any(episodes)}
    successes = [sum(e.success for e in own) for group, own in by_group(episodes).items() if group in rewarded]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {f"pass@{k}": fmean(pass_at(k, samples, count) for count in successes) for k in ks}


def pass_at(k: int, attempts: int, successes: int) -> float:
    """Return the unbiased estimate of pass@k, after Chen et al. 2021."""
    return 1 - math.comb(attempts - successes, k) / math.comb(attempts, k)


def checked_batch(episodes: list[Episode], earlier: Sequence[Mapping[str, float]] = ()) -> list[Episode]:
    """Return the usable episodes. Stop the run if most have failed, or if an agent has never once finished."""
    usable = usable_episodes(episodes)
    check_that_agents_finish(episodes, earlier)
    return usable


def usable_episodes(episodes: list[Episode]) -> list[Episode]:
    """Drop the episodes whose environment failed, as that is not a reward of 0. If most have, stop the run."""
    if errors := [episode.error for episode in episodes if episode.error is not None]:
        count = f"{len(errors)} of {len(episodes)} episodes failed in the environment"
        if 2 * len(errors) > len(episodes):
            raise RunError(f"{count}. The first:\n{errors[0]}")
        first = errors[0].splitlines()[-1]
        logger.warning("%s. They are not trained on, and count as unsuccessful. The first: %s", count, first)
    if usable := [episode for episode in episodes if episode.usable]:
        if too_long := len(episodes) - len(errors) - len(usable):
            logger.warning(
                "%d of %d episodes are left out, as their first prompt fills the context.", too_long, len(episodes)
            )
        return usable
    raise UserError("No first prompt fits in the context. Raise rollout.max_context, or shorten the task's text.")


def check_that_agents_finish(episodes: list[Episode], earlier: Sequence[Mapping[str, float]] = ()) -> None:
    """Stop if a task's agent has failed in every episode, here and in the `earlier` rows of metrics.

    Its own code is then the likely cause, and there is nothing to learn from.
    """
    for task in dict.fromkeys(episode.task for episode in episodes):
        own = [episode for episode in episodes if episode.task == task and episode.usable]
        if not own or any(episode.forfeit != "agent_failed" for episode in own):
            continue
        prefixes = ["/".join(filter(None, [split, task])) for split in ("train", "val")]
        finished = (row.get(f"{p}/episodes", 0) - row.get(f"{p}/failed_agents", 0) for row in earlier for p in prefixes)
        if not any(finished):
            agent = f"The agent of {task}" if task else "The agent"
            raise RunError(
                f"{agent} has never finished. It failed in all {len(own)} episodes, the first with:\n"
                f"{own[0].notes[AGENT_ERROR]}"
            )


def explain_no_actions(episodes: list[Episode], formats: Formats) -> str | None:
    """If no reply gave its task an answer, say so, and why. There is then nothing to learn from."""
    turns = [turn for episode in episodes for turn in episode.turns]
    replies = [episode.tokens[turn.start : turn.end] for episode in episodes for turn in episode.turns]
    if len({episode.format for episode in episodes}) > 1:
        return None
    return formats.named(episodes[0].format).explain_no_answers(turns, replies)


def warning_signs(episodes: list[Episode]) -> dict[str, str]:
    """Return a notice, by its kind, for each sign that a task or a tool is not working as its author meant."""
    usable = [episode for episode in episodes if episode.usable and episode.turns]
    signs = {}
    for members in by_group([episode for episode in usable if episode.turns[0].shared is None]).values():
        if len({tuple(episode.tokens[: episode.turns[0].start]) for episode in members}) > 1:
            signs["seed"] = (
                "A group's episodes began with different prompts, so its advantages compare different tasks. Have the "
                "task draw everything from its seed."
            )
    if failed := next((episode for episode in usable if AGENT_ERROR in episode.notes), None):
        signs["agent"] = (
            "An agent failed after a reply. Such an episode is no success, and is trained on with its group's lowest "
            f"return. The first: {failed.notes[AGENT_ERROR].splitlines()[-1]:.300}"
        )
    if any(episode.unjudged for episode in usable):
        signs["unjudged"] = (
            "No reward function that decides success applied to an episode. It is no success, and is counted in "
            "unjudged_episodes. The first function decides, or else each that has `success: true` in env.reward."
        )
    made = [call for episode in usable for turn in episode.turns for call in turn.calls]
    for name in dict.fromkeys(call.name for call in made if call.failure == "error"):
        own = [call for call in made if call.name == name and call.failure in (None, "error")]
        if len(own) >= _ENOUGH_CALLS and all(call.failure for call in own):
            signs[f"tool {name}"] = (
                f"All {len(own)} calls of the tool {name} failed, the first with {own[0].result!r:.300}. If it has to "
                "run on the main thread, set env.blocking=false."
            )
    return signs


class Notices:
    """Gives only the first notice of each kind, since every episode of a batch may have the same to say."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._of_this_batch: dict[str, str] = {}

    def once_in_a_run(self, notice: str, kind: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning("%s", notice)

    def once_in_a_batch(self, notice: str, kind: str) -> None:
        self._of_this_batch.setdefault(kind, notice)

    def end_batch(self) -> None:
        for kind in list(self._of_this_batch):  # later batches add theirs meanwhile, on another thread
            logger.warning("%s", self._of_this_batch.pop(kind))


def _summary(episodes: list[Episode], sample: list[Episode], split: str) -> dict[str, float]:
    usable = [episode for episode in sample if episode.usable]
    turns = [turn for episode in usable for turn in episode.turns]
    values: dict[str, float] = {
        "episodes": sum(episode.usable for episode in episodes),
        "out_of_context": sum(episode.out_of_context for episode in episodes),
        "failed_episodes": sum(episode.error is not None for episode in episodes),
        "failed_agents": sum(episode.forfeit == "agent_failed" for episode in episodes),
        "unanswered_episodes": sum(episode.forfeit == "no_answer" for episode in episodes),
        "unjudged_episodes": sum(episode.unjudged for episode in episodes),
    }
    if unrewarded := sum(episode.unrewarded for episode in episodes):
        values["unrewarded_episodes"] = unrewarded
    if sample:  # of all that were attempted, since to leave out those that broke would flatter the model
        values["success"] = fmean(episode.success for episode in _rewarded_if_any(sample))
    if split == "train":
        values["kept_episodes"] = sum(episode.kept for episode in episodes)
    if not usable:
        return values
    values |= _means("metrics", [episode.metrics for episode in usable])
    values |= _means("rewards", [episode.rewards for episode in usable])
    values |= _sharing([episode for episode in usable if episode.turns[0].shared is not None])
    values |= _tool_use([episode for episode in usable if episode.tools])
    return {
        "reward": fmean(episode.total_reward for episode in _rewarded_if_any(usable)),
        "turns": len(turns) / len(usable),
        **_lengths(usable),
        "invalid_turns": fmean(turn.invalid for turn in turns),
    } | values


def _lengths(episodes: list[Episode]) -> dict[str, float]:
    """Return the replies' lengths. An outside model's are known only as far as its server has counted them."""
    if outside := text_turns(episodes):
        counts = [turn.usage["completion_tokens"] for turn in outside if turn.usage is not None]
        sampled = {"sampled_tokens": sum(counts) / len(episodes)} if len(counts) == len(outside) else {}
        return sampled | {"cut_off_turns": fmean(turn.is_cut_off for turn in outside)}
    turns = [turn for episode in episodes for turn in episode.turns]
    return {
        "sampled_tokens": fmean(len(episode.sampled) for episode in episodes),
        "reasoning_tokens": fmean(turn.reasoning_end - turn.reasoning_start for turn in turns),
    }


def _rewarded_if_any(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if not episode.unrewarded] or episodes


def _means(prefix: str, records: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each name, over the records that have it."""
    names = dict.fromkeys(name for record in records for name in record)
    return {f"{prefix}/{name}": fmean(record[name] for record in records if name in record) for name in names}


def _sharing(episodes: list[Episode]) -> dict[str, float]:
    """Return how much agents' calls have in common with their episodes' earlier ones."""
    if not episodes:
        return {}
    turns = [turn for episode in episodes for turn in episode.turns]
    return {
        "shared_prompt": sum(turn.shared or 0 for turn in turns) / sum(turn.start - turn.context for turn in turns),
        "sequences": fmean(len({turn.context for turn in episode.turns}) for episode in episodes),
    }


def _tool_use(episodes: list[Episode]) -> dict[str, float]:
    """Return each tool's calls and failures in an episode, and its seconds in a call.

    A name that the model made up is not given a metric of its own.
    """
    if not episodes:
        return {}
    calls = [call for episode in episodes for turn in episode.turns for call in turn.calls]
    values = {
        f"tools/{kind}_calls": sum(call.failure == kind for call in calls) / len(episodes)
        for kind in ("malformed", "unknown")
    }
    for name in dict.fromkeys(schema["function"]["name"] for episode in episodes for schema in episode.tools):
        own = [call for call in calls if call.name == name and call.failure in (None, "error")]
        values[f"tools/{name}/calls"] = len(own) / len(episodes)
        values[f"tools/{name}/failures"] = sum(call.failure is not None for call in own) / len(episodes)
        if own:
            values[f"tools/{name}/seconds"] = fmean(call.seconds for call in own)
    return values
