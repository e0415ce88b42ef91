"""Play batches of episodes on one engine, and keep what lasts from one to the next."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack

from fastragen.config.schema import RolloutConfig
from fastragen.distributed.signals import StopRequest
from fastragen.engines.protocol import Engine, Sampling
from fastragen.envs.task.protocol import LoadedTask
from fastragen.envs.task.rewards import TrainerState
from fastragen.episode import Episode
from fastragen.model.costs import Costs
from fastragen.rollout.batch import Feed, Rollout
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.instance import TaskInstance
from fastragen.rollout.outside.asking import Asker
from fastragen.rollout.prompts import format_for
from fastragen.rollout.replies import Sampler
from fastragen.rollout.runtime.scheduler import Scheduler
from fastragen.rollout.runtime.waits import Standing
from fastragen.rollout.scoring import Judge
from fastragen.rollout.summary import Notices, warning_signs


class Driver:
    episode_class = Episode

    def __init__(
        self, engine: Engine, formats: Formats | None, tasks: dict[str, LoadedTask], config: RolloutConfig, context: int
    ) -> None:
        """A subclass with a `sampler_for` of its own needs no `formats`."""
        self.engine = engine
        self.formats = formats
        self.tasks = tasks
        self.config = config
        self.context = context
        self.costs = Costs()
        self.scheduler = Scheduler(self.costs, config.env_timeout, config.max_active)
        self.notices = Notices()
        self.trainer_state = TrainerState()  # its step is the version of the engine's weights
        self.on_progress: Callable[[int, int], None] = lambda ended, total: None  # of the episodes being played
        self.reached_tasks: set[str] = set()  # those that have begun an episode
        self._ages = itertools.count()
        self._in_play: list[Rollout] = []

    @property
    def needs_whole_groups(self) -> bool:
        return any(reward.takes_a_group for task in self.tasks.values() for reward in task.rewards)

    def sampler_for(self, episode: Episode, instance: TaskInstance, sampling: Sampling, seed: int) -> Sampler | Asker:
        """Return what gets the model's replies in an episode that has just opened its task."""
        assert self.formats is not None
        return Sampler(format_for(instance, self.formats), sampling, seed, episode.group, self.context, self.costs)

    def play(
        self,
        episodes: list[Episode],
        split: str,
        sampling: Sampling,
        seeds: list[int],
        stop: StopRequest | None = None,
        feed: Feed | None = None,
    ) -> list[Episode]:
        """Play `episodes`, or those that a `feed` chooses, and return these. A `stop` leaves them unfinished."""
        rollout = self.start(episodes, split, sampling, seeds, self.trainer_state, feed)
        return self.finish(rollout, lambda: rollout.is_over, stop or StopRequest())

    def start(
        self,
        episodes: list[Episode],
        split: str,
        sampling: Sampling,
        seeds: list[int],
        trainer_state: TrainerState,
        feed: Feed | None = None,
    ) -> Rollout:
        """Put a batch into play, behind those that are. Its reward functions are told this `trainer_state`."""
        judge = Judge(self.config.env_timeout, trainer_state)
        rollout = Rollout(self, episodes, split, sampling, seeds, judge, Standing(next(self._ages)))
        self.scheduler.start(rollout.play(feed or Feed(len(episodes))))
        self._in_play.append(rollout)
        return rollout

    def finish(self, rollout: Rollout, is_done: Callable[[], bool], stop: StopRequest) -> list[Episode]:
        """Let this batch go first, until `is_done`, which it must not be before the batch is. Return its episodes."""
        rollout.standing.is_ahead = False
        self.run(is_done, stop)
        if stop.signal is not None:
            self.close()
            return rollout.settle()
        self._in_play.remove(rollout)
        played = rollout.settle()
        for kind, notice in warning_signs(played).items():
            self.notices.once_in_a_run(notice, kind)
        self.notices.end_batch()
        return played

    def run(self, is_done: Callable[[], bool], stop: StopRequest) -> None:
        """Wake the engine for all that is in play, until `is_done`. What is left then goes on without the engine."""
        try:
            with ExitStack() as awake:
                with self.costs.timing("sync"):
                    awake.enter_context(self.engine.awake())
                computed_before = self.engine.tokens_computed
                self.scheduler.run(self.engine, self.trainer_state.global_step, is_done, stop)
                self.costs.count(computed=self.engine.tokens_computed - computed_before)
        except BaseException:
            self.close()
            raise
        self.scheduler.go_on_meanwhile(stop)

    def close(self) -> None:
        """Give up whatever is in play: stop its agents and servers, and close its tasks."""
        self.scheduler.close()
        while self._in_play:
            self._in_play.pop().judge.end_batch(is_complete=False)
