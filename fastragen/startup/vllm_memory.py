"""What one vLLM engine needs on each of its GPUs. All sizes are in bytes."""

import math
from dataclasses import dataclass

from fastragen.config.schema import Config
from fastragen.startup.machine import GIB, Machine
from fastragen.startup.shape import Shape

SLEEPING = 3 * GIB // 2  # its graphs and workspaces, which it never frees

_HEADROOM = 1.5  # for prompts and observations that are longer than the config shows
_LEAST_CACHE = 4 * GIB  # so that a cache is left if vLLM needs more for itself than is estimated here
_LOGIT_COPIES = 4  # in fp32, while it samples


@dataclass(frozen=True)
class Play:
    """The episodes that one engine plays at once."""

    episodes: int
    tokens: int  # the distinct ones, when all have reached their end
    in_flight: int = 0  # tokens that a windowed layer holds beyond its windows, while their passes run


@dataclass(frozen=True)
class VllmNeeds:
    config: Config
    shape: Shape
    machine: Machine
    episode_tokens: int  # without the prompt
    prompt_tokens: int

    @property
    def without_cache(self) -> int:
        """Its weights, its graphs and a pass."""
        shape = self.shape
        rollout = self.config.rollout
        size = self.machine.dtype.itemsize
        widths = 3 * shape.mlp_width // rollout.tensor_parallel + (4 + shape.visited_experts) * shape.width
        logits = _LOGIT_COPIES * 4 * rollout.max_active * shape.vocab
        weights = shape.whole.total * size // rollout.tensor_parallel
        return weights + SLEEPING + self._pass_tokens * widths * size + logits

    @property
    def sync(self) -> int:
        """The largest layer on its way from the trainer, and the copy that vLLM loads it into."""
        return 2 * self.machine.dtype.itemsize * max(self.shape.head.total, self.shape.layer.total)

    @property
    def least(self) -> int:
        """The share below which it cannot play a single episode, or be synced in the room of its unmapped cache."""
        episode = self.cache_bytes(self._alone(self.config.rollout.max_context or self.episode_tokens))
        return self.without_cache + max(episode, self.sync)

    @property
    def wanted(self) -> int:
        """The share with which no episode is evicted, in training or validation, and none is cut short."""
        config = self.config
        plays = [self.main_play, self.validation] if config.eval.every else [self.main_play]
        longest = self._alone(config.rollout.max_context or self.shape.context or self.episode_tokens)
        cache = max(map(self.cache_bytes, [*plays, longest]))
        return self.without_cache + max(int(_HEADROOM * cache), _LEAST_CACHE)

    @property
    def main_play(self) -> Play:
        """A step's rollout, or the validation of a run that plays nothing else."""
        config = self.config
        if config.is_supervised or not self.shape.whole.trained:
            return self.validation
        prompts = config.rollout.prompts
        further = (config.filter.candidates - 1) * prompts if config.filter.screen else 0
        return self._play(prompts * config.rollout.group_size + further * config.filter.pilots, prompts + further)

    def cache_bytes(self, play: Play) -> int:
        """Return the size of these episodes' keys, values and recurrent states."""
        ranks = self.config.rollout.tensor_parallel
        size = self.machine.dtype.itemsize
        in_windows = min(play.tokens, play.episodes * (self.shape.window or play.tokens) + play.in_flight)
        total = 0
        for layer in self.shape.attention:
            heads = math.ceil(layer.key_heads / ranks)  # with fewer heads than ranks, each rank has a copy of one
            total += 2 * heads * layer.head_size * size * (in_windows if layer.is_windowed else play.tokens)
        # An episode has the state that it is at, and the cached one from which its next turn goes on.
        return total + 2 * play.episodes * sum(layer.state_bytes(size) for layer in self.shape.recurrences) // ranks

    def tokens_held(self, share: int) -> int:
        """Return how many tokens of episodes like those of the `main_play` fit in the cache that a `share` leaves."""
        play = self.main_play
        return max(0, share - self.without_cache) * play.tokens // max(1, self.cache_bytes(play))

    @property
    def validation(self) -> Play:
        tasks = self.config.eval.episodes
        return self._play(tasks * self.config.eval.samples, tasks)

    @property
    def _pass_tokens(self) -> int:
        """vLLM's own limit."""
        return 16384 if self.machine.memory >= 70 * GIB else 8192

    def _alone(self, tokens: int) -> Play:
        """One episode, as vLLM counts it before it agrees to start. It schedules two passes at a time."""
        return Play(1, tokens, in_flight=2 * self._pass_tokens)

    def _play(self, episodes: int, prompts: int) -> Play:
        """Return one engine's part of a batch. A group's episodes play side by side, and share their prompt."""
        rollout = self.config.rollout
        engines = self.machine.ranks // rollout.tensor_parallel
        active = min(rollout.most_cached, math.ceil(episodes / engines))
        return Play(active, active * self.episode_tokens + math.ceil(active * prompts / episodes) * self.prompt_tokens)
