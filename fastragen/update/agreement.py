"""Check that every engine sampled from the trainer's weights."""

from collections import defaultdict
from statistics import fmean

from fastragen.episode import Episode
from fastragen.errors import RunError


class EnginesDisagree(RunError):
    """An engine's log-probs are not the trainer's. Every rank finds so at the same point."""


def episodes_to_check(episodes: list[Episode], trained_on: list[Episode]) -> list[Episode]:
    """Pick an episode from each engine that has none in the update.

    A broken engine's episodes tend to earn equal rewards, so the filter drops them, and the update would not notice.
    """
    checked = {episode.engine for episode in trained_on}
    return list({episode.engine: episode for episode in episodes if episode.engine not in checked}.values())


def check_agreement(gaps: list[tuple[Episode, float]], limit: float, step: int) -> float:
    """Raise if any engine's mean log-prob gap is over `limit`, and otherwise return the mean over all engines.

    Each engine is judged alone, so that sound ones cannot hide a broken one.
    """
    by_engine = defaultdict(list)
    for episode, gap in gaps:
        by_engine[episode.engine].append((episode, gap))
    for engine, own_gaps in by_engine.items():
        gap = _mean_over_tokens(own_gaps)
        if not gap <= limit:  # written so that NaN fails
            where = f" on rank {engine}" if len(by_engine) > 1 else ""
            raise EnginesDisagree(
                f"At step {step} the engine's log-probs differ from the trainer's by {gap:.3g} a token"
                f"{where}, over the limit of {limit:g}. That is too much for "
                "rounding: the weight sync has failed, or the engine computes this architecture differently. This "
                "step's episodes were not trained on. Try rollout.engine=native; if such a gap is normal for this "
                "model, raise rollout.max_logprob_gap."
            )
    return _mean_over_tokens(gaps)


def _mean_over_tokens(gaps: list[tuple[Episode, float]]) -> float:
    return fmean([gap for _, gap in gaps], weights=[len(episode.sampled) for episode, _ in gaps])
