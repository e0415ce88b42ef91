"""Follow pilots to their end, and tell the waves what each group's have earned."""

from collections.abc import Callable

from fastragen.episode import Episode
from fastragen.rollout.judging import Case
from fastragen.rollout.scheduler import Coroutine
from fastragen.rollout.screening.waves import Waves


class Pilots:
    def __init__(
        self, waves: Waves, episodes: list[Episode], cases: dict[int, Case], score: Callable[[list[int]], Coroutine]
    ) -> None:
        """`cases` gains each episode that reward functions are to score. `score` calls those that take a group."""
        self._waves = waves
        self._episodes = episodes
        self._cases = cases
        self._score = score
        self._is_sound: dict[int, bool] = {}  # of each pilot that has ended
        self.lost: set[int] = set()  # to an I/O error; they may yet be played again

    def following(self, key: int, play: Coroutine) -> Coroutine:
        self.lost.discard(key)
        failure = yield from play
        if failure is not None and failure.is_io_error:
            self.lost.add(key)
        else:
            yield from self._end(key, failure is None and self._episodes[key].usable)
        return failure

    def giving_up(self) -> dict[int, Coroutine]:
        """Return the work of judging groups without their lost pilots."""
        work = {key: self._end(key, False) for key in sorted(self.lost)}
        self.lost.clear()
        return work

    def _end(self, key: int, is_sound: bool) -> Coroutine:
        self._is_sound[key] = is_sound
        members = self._waves.pilots_with(key)
        if all(member in self._is_sound for member in members):
            sound = [member for member in members if self._is_sound[member]]
            # A function that fails here is called again once the batch is played, and its failure reported then.
            if (yield from self._score([member for member in sound if member in self._cases])) is not None:
                sound = []
            self._waves.report(key, [self._return_of(member) for member in sound])
        return None

    def _return_of(self, key: int) -> float:
        case = self._cases.get(key)
        return self._episodes[key].total_reward if case is None else case.expected_return
