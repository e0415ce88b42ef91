"""Group-in-Group Policy Optimization (Feng et al. 2025), written as a user's own advantage would be."""

from collections import defaultdict

import torch

from fastragen.algo.advantages import group_advantages
from fastragen.config.schema import AlgorithmConfig
from fastragen.episode import DECIMALS, Episode


def gigpo(episodes: list[Episode], config: AlgorithmConfig) -> list[list[float]]:
    """Add to each episode's advantage that of each turn, among the group's turns that saw the same observation."""
    of_episodes = _compare([episode.total_reward for episode in episodes], [0] * len(episodes), config)
    states: defaultdict[str, int] = defaultdict(lambda: len(states))
    peers = [states[turn.observation] for episode in episodes for turn in episode.turns]
    returns = [value for episode in episodes for value in _discounted_returns(episode, config.turn_gamma)]
    of_turns = iter(_compare(returns, peers, config))
    return [
        [own + config.turn_weight * next(of_turns) for _ in episode.turns]
        for episode, own in zip(episodes, of_episodes, strict=True)
    ]


def _discounted_returns(episode: Episode, gamma: float) -> list[float]:
    """The return from each turn on."""
    returns = []
    total = 0.0
    for _, reward in reversed(episode.turn_spans()):
        total = reward + gamma * total
        returns.append(round(total, DECIMALS))
    return returns[::-1]


def _compare(returns: list[float], peers: list[int], config: AlgorithmConfig) -> list[float]:
    return group_advantages(config.traits, torch.tensor(returns, dtype=torch.float64), torch.tensor(peers)).tolist()
