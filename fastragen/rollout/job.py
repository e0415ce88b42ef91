"""Share a batch of episodes among the ranks' engines, and give every rank the whole result."""

import random

from fastragen.episode import Episode
from fastragen.rollout.driver import Driver
from fastragen.rollout.engine import Sampling
from fastragen.run.signals import StopRequest
from fastragen.world import World


def play_everywhere(
    driver: Driver,
    world: World,
    stop: StopRequest,
    episodes: list[Episode],
    split: str,
    sampling: Sampling,
    rng: random.Random,
) -> list[Episode]:
    """An episode's draws come from its own seed, so they do not depend on the rank that plays it."""
    seeds = [rng.getrandbits(63) for _ in episodes]
    team_size = driver.config.tensor_parallel
    (team, seat), teams = divmod(world.rank, team_size), world.size // team_size
    # Neighbours stay together, so that a group shares one prefix cache.
    mine = slice(0) if seat else slice(len(episodes) * team // teams, len(episodes) * (team + 1) // teams)
    for episode in episodes[mine]:
        episode.engine = world.rank
    driver.play(episodes[mine], split, sampling, seeds[mine], should_stop=lambda: stop.signal is not None)
    played = [episode for share in world.gather(episodes[mine]) for episode in share]
    stop.check(world)
    return played
