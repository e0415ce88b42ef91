"""Spend rollouts on the tasks whose rewards are likely to vary. docs/screening.md describes the method."""

from itertools import cycle, islice

from fastragen.episode import Episode, by_group

FEWEST_PILOTS = 2  # that have a variance


def representative(episodes: list[Episode], prompts: int) -> list[Episode]:
    """Return the episodes that were played whatever the rewards: no refill's, and under screening only pilots."""
    usual = [episode for episode in episodes if episode.group < prompts]
    return [episode for episode in usual if episode.pilot] or usual


def evened_out(sample: list[Episode]) -> list[Episode]:
    """Repeat the episodes of tasks that had fewer pilots, so that every task weighs the same in a mean."""
    groups = by_group(sample).values()
    size = max(map(len, groups), default=0)
    return [episode for group in groups for episode in islice(cycle(group), size)]


def completed(episodes: list[Episode]) -> list[Episode]:
    """Leave out the groups of which only pilots were played."""
    groups = {episode.group for episode in episodes if not episode.pilot}
    return [episode for episode in episodes if episode.group in groups]


def screening_metrics(played: list[Episode], skipped: int, group_size: int) -> dict[str, float]:
    candidates = len(by_group(played))
    return {
        "screen/completed": len(by_group(completed(played))),
        "screen/skipped": skipped,
        "screen/episodes_avoided": (candidates + skipped) * group_size - len(played),
    }
