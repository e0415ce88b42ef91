"""Follow a screened batch's episodes to their end, and tell the waves what each group's pilots have earned."""

from fastragen.episode import Episode
from fastragen.rollout.driver import Feed
from fastragen.rollout.judging import Judge
from fastragen.rollout.scheduler import Coroutine
from fastragen.rollout.screening.waves import Waves

_GROUPS_THAT_SHOW_AN_OUTAGE = 3


class Pilots(Feed):
    def __init__(self, waves: Waves, episodes: list[Episode], judge: Judge) -> None:
        self._waves = waves
        self._episodes = episodes
        self._judge = judge
        self._is_sound: dict[int, bool] = {}  # of each pilot that has ended
        self._lost: set[int] = set()  # pilots with an I/O error, which may yet be played again
        self._tried: set[int] = set()
        self._failing_groups: set[int] = set()  # since the last episode without an I/O error

    def take(self) -> list[int]:
        return self._waves.take()

    def seems_cut_off(self) -> bool:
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
        failure = yield from self._judge.score_group(sound)
        if failure and failure.is_io_error and not is_final:
            del self._is_sound[key]
            self._judge.forget(key)
            return failure
        # A function that has failed is called again once the batch is played, and its failure is reported then.
        returns = [] if failure else self._judge.expected_returns({member: self._episodes[member] for member in sound})
        self._waves.report(key, returns)
        return None
