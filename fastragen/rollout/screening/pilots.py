"""Follow a screened batch's episodes to their end, and tell the waves what each group's pilots have earned."""

from collections.abc import Callable

from fastragen.episode import Episode
from fastragen.rollout.judging import Case, with_forfeits_last
from fastragen.rollout.scheduler import Coroutine
from fastragen.rollout.screening.waves import Waves

_GROUPS_THAT_SHOW_AN_OUTAGE = 3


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
        self._lost: set[int] = set()  # pilots with an I/O error, which may yet be played again
        self._tried: set[int] = set()
        self._failing_groups: set[int] = set()  # since the last episode without an I/O error

    def seem_cut_off(self) -> bool:
        """Whether a server seems to be down. Lost pilots hold back the next ones, so they are never most of a batch."""
        return len(self._failing_groups) >= _GROUPS_THAT_SHOW_AN_OUTAGE

    def following(self, key: int, play: Coroutine) -> Coroutine:
        episode = self._episodes[key]
        self._lost.discard(key)
        failure = yield from play
        if episode.pilot and not (failure and failure.is_io_error):
            failure = (yield from self._end(key, failure is None and episode.usable)) or failure
        if not (failure and failure.is_io_error):
            self._failing_groups.clear()
        else:
            if key not in self._tried:  # one that fails again may have a fault of its own
                self._failing_groups.add(episode.group)
            if episode.pilot:
                self._lost.add(key)
        self._tried.add(key)
        return failure

    def giving_up(self) -> dict[int, Coroutine]:
        """Return the work of judging groups without their lost pilots."""
        work = {key: self._end(key, False, is_final=True) for key in sorted(self._lost)}
        self._lost.clear()
        return work

    def _end(self, key: int, is_sound: bool, is_final: bool = False) -> Coroutine:
        """If scoring the group meets an I/O error, that is returned as this pilot's, so that it is tried again."""
        self._is_sound[key] = is_sound
        members = self._waves.pilots_with(key)
        if not all(member in self._is_sound for member in members):
            return None
        sound = [member for member in members if self._is_sound[member]]
        failure = yield from self._score([member for member in sound if member in self._cases])
        if failure and failure.is_io_error and not is_final:
            del self._is_sound[key]
            if (case := self._cases.pop(key, None)) and case.task.lends_instances:
                case.game.close()
            return failure
        # A function that has failed is called again once the batch is played, and its failure is reported then.
        self._waves.report(key, [] if failure else self._returns_of(sound))
        return None

    def _returns_of(self, keys: list[int]) -> list[float]:
        pairs = [(self._episodes[key], self._cases.get(key)) for key in keys]
        returns = [episode.total_reward if case is None else case.expected_return for episode, case in pairs]
        forfeits = [episode.forfeit is not None if case is None else case.lacks_an_answer for episode, case in pairs]
        return with_forfeits_last(returns, forfeits)
