"""Check that every engine sampled from the trainer's weights."""

from collections import defaultdict
from statistics import fmean

from fastragen.episode import Episode
from fastragen.errors import RunError


def witnesses(episodes: list[Episode], trained_on: list[Episode]) -> list[Episode]:
    """An episode from each engine that the update will not check. Wrong weights earn equal rewards, so are filtered."""
    checked = {episode.engine for episode in trained_on}
    return list({episode.engine: episode for episode in episodes if episode.engine not in checked}.values())


def check_agreement(episodes: list[Episode], limit: float, step: int) -> float:
    """The mean gap for a token. Each engine is judged alone, so that sound ones cannot hide a broken one."""
    by_engine = defaultdict(list)
    for episode in episodes:
        if episode.logprob_gap is not None:
            by_engine[episode.engine].append((episode.logprob_gap, len(episode.sampled)))
    for engine, gaps in by_engine.items():
        if not (gap := fmean(*zip(*gaps, strict=True))) <= limit:
            raise RunError(
                f"At step {step} the engine's log-probs differ from the trainer's by {gap:.3g} a token"
                f"{f' on rank {engine}' * (len(by_engine) > 1)}, over the limit of {limit:g}. That is too much for "
                "rounding: the weight sync has failed, or the engine computes this architecture differently. Nothing "
                "from this step was kept in a checkpoint. Try rollout.engine=native; if such a gap is normal for this "
                "model, raise rollout.max_logprob_gap."
            )
    return fmean(*zip(*(pair for gaps in by_engine.values() for pair in gaps), strict=True))
