"""Decide which failed episodes to play again, so that a task's server can restart in the middle of a batch."""

import logging
import time
from collections.abc import Callable, Mapping

from fastragen.episode import Episode
from fastragen.rollout.failures import Failure

logger = logging.getLogger(__name__)

PAUSE = 1.0  # seconds between attempts


class Outage:
    """One batch's attempts to recover from I/O errors, such as broken connections."""

    def __init__(
        self,
        episodes: Mapping[int, Episode],
        patience: float,
        reached_tasks: set[str],
        seems_down: Callable[[], bool] = bool,
    ) -> None:
        """`reached_tasks` have begun an episode before. Another task's address may just be wrong.

        `seems_down` is a further sign of a server that is worth waiting for.
        """
        self.seems_down = seems_down
        self.has_run_out = False  # of patience
        self.episodes = episodes
        self.patience = patience
        self.reached_tasks = reached_tasks
        self._deadline: float | None = None

    def to_play_again(self, failures: dict[int, Failure]) -> list[int]:
        """Given the last attempt's failures, by their episodes' indices, return the episodes for the next attempt."""
        lost = [
            key
            for key, failure in failures.items()
            if failure.is_io_error and self.episodes[key].task in self.reached_tasks
        ]
        if not lost or not self.patience:
            return []
        if self._deadline is None:  # a server that is back already has forgotten its episodes, so one attempt is due
            self._deadline = time.monotonic() + self.patience
            logger.warning(
                "%d of %d episodes failed with an I/O error, and are played again. If the task's server is down, it "
                "has %g s to come back (rollout.outage_wait). The first: %s",
                *(len(lost), len(self.episodes), self.patience, failures[lost[0]].cause.splitlines()[-1]),
            )
            return lost
        # A few episodes that fail again, at a server that is up, have met a fault of their own.
        is_down = 2 * len(lost) > len(self.episodes) or any(failures[key].was_refused for key in lost)
        if not (is_down or self.seems_down()):
            return []
        self.has_run_out = time.monotonic() >= self._deadline
        return [] if self.has_run_out else lost
