"""Decide which of one engine's episodes to start, by what each group's pilots have earned."""

from statistics import variance

from fastragen.episode import Episode
from fastragen.rollout.batch import Feed
from fastragen.rollout.runtime.waits import Coroutine
from fastragen.rollout.scoring import Judge
from fastragen.rollout.screening.memory import Memory

# More pilots at once would save decoding steps, but more promising groups would then find the batch full.
_OPTIMISM = 2
_NEGLIGIBLE = 0.1  # of the largest variance among the pilots

_GROUPS_THAT_SHOW_AN_OUTAGE = 3


class Pilots(Feed):
    """Starts the episodes that its `Waves` choose, and reports a group's returns to them once its pilots have ended."""

    def __init__(self, waves: "Waves", episodes: list[Episode]) -> None:
        self._waves = waves
        self._episodes = episodes
        self._is_sound: dict[int, bool] = {}  # of each pilot that has ended
        self._lost: set[int] = set()  # pilots with an I/O error, which may yet be played again
        self._tried: set[int] = set()
        self._failing_groups: set[int] = set()  # since the last episode without an I/O error

    def take(self) -> list[int]:
        return self._waves.take()

    def seems_cut_off(self) -> bool:
        """Whether a server seems to be down. Lost pilots hold back the next ones, so they are never most of a batch."""
        return len(self._failing_groups) >= _GROUPS_THAT_SHOW_AN_OUTAGE

    def following(self, key: int, play: Coroutine, judge: Judge) -> Coroutine:
        episode = self._episodes[key]
        self._lost.discard(key)
        failure = yield from play
        if episode.pilot and not (failure and failure.is_io_error):
            failure = (yield from self._end(key, judge, failure is None and episode.usable)) or failure
        if not (failure and failure.is_io_error):
            self._failing_groups.clear()
        else:
            if key not in self._tried:  # one that fails again may have a fault of its own
                self._failing_groups.add(episode.group)
            if episode.pilot:
                self._lost.add(key)
        self._tried.add(key)
        return failure

    def giving_up(self, judge: Judge) -> dict[int, Coroutine]:
        """Return the work of judging groups without their lost pilots."""
        work = {key: self._end(key, judge, False, is_final=True) for key in sorted(self._lost)}
        self._lost.clear()
        return work

    def _end(self, key: int, judge: Judge, is_sound: bool, is_final: bool = False) -> Coroutine:
        """If scoring the group meets an I/O error, that is returned as this pilot's, so that it is tried again."""
        self._is_sound[key] = is_sound
        members = self._waves.pilots_with(key)
        if not all(member in self._is_sound for member in members):
            return None
        sound = [member for member in members if self._is_sound[member]]
        failure = yield from judge.score_group(sound)
        if failure and failure.is_io_error and not is_final:
            del self._is_sound[key]
            judge.forget(key)
            return failure
        # A function that has failed is called again once the batch is played, and its failure is reported then.
        returns = [] if failure else judge.expected_returns({member: self._episodes[member] for member in sound})
        self._waves.report(key, returns)
        return None


class Waves:
    """Completes the first `places` promising candidates. The order in which pilots end changes only when, not which."""

    def __init__(self, episodes: list[Episode], group_size: int, places: int, memory: Memory) -> None:
        """`episodes` are all that might be played, a group after another. They are named by their indices."""
        self._episodes = episodes
        self._size = group_size
        self._count = len(episodes) // group_size
        self._places = places
        self._memory = memory
        self._rate = min(1.0, _OPTIMISM * max(memory.promising_share, 0.01))
        self._started = 0
        self._is_promising: dict[int, bool] = {}
        self._variances: dict[int, float] = {}
        self._completed: set[int] = set()
        self._ready: list[int] = []
        self._advance()

    def take(self) -> list[int]:
        """Return the episodes that can start now, each once."""
        ready = self._ready
        self._ready = []
        return ready

    def pilots_with(self, key: int) -> list[int]:
        """Return the pilots of an episode's group."""
        return self._members(key // self._size, are_pilots=True)

    def report(self, key: int, returns: list[float]) -> None:
        """Take in the returns of the pilots of an episode's group, without those that failed."""
        candidate = key // self._size
        self._variances[candidate] = variance(returns) if len(returns) > 1 else 0.0
        self._is_promising.setdefault(candidate, self._judge(candidate, returns))
        self._advance()

    def _advance(self) -> None:
        self._start_pilots()
        contenders = [number for number in range(self._started) if self._is_promising.get(number, True)]
        for candidate in contenders[: self._places]:
            if candidate in self._is_promising:
                self._complete(candidate)
        if len(self._variances) == self._count:
            self._fill_with_the_best_of_the_rest()

    def _start_pilots(self) -> None:
        """Keep enough candidates going for the open places. Verdicts are counted in order, however they arrive."""
        self._start_up_to(self._places)
        judged = 0
        open_places = self._places
        while open_places:
            self._start_up_to(judged + round(open_places / self._rate))
            if judged not in self._is_promising:
                return
            open_places -= self._is_promising[judged]
            judged += 1

    def _start_up_to(self, end: int) -> None:
        for candidate in range(self._started, min(end, self._count)):
            self._started += 1
            pilots = self._members(candidate, are_pilots=True)
            self._ready += pilots
            if self._judge(candidate, [0.0] * len(pilots)):  # whatever its pilots earn, so it need not wait for them
                self._is_promising[candidate] = True

    def _fill_with_the_best_of_the_rest(self) -> None:
        """The candidates have run out. Without this, a run whose variances have all fallen would never train again."""
        least = _NEGLIGIBLE * max(self._variances.values(), default=0.0)
        for candidate in sorted(self._variances, key=lambda number: (-self._variances[number], number)):
            if len(self._completed) < self._places and self._variances[candidate] > least:
                self._complete(candidate)

    def _complete(self, candidate: int) -> None:
        if candidate not in self._completed:
            self._completed.add(candidate)
            self._ready += self._members(candidate, are_pilots=False)

    def _judge(self, candidate: int, returns: list[float]) -> bool:
        first = self._episodes[candidate * self._size]
        return self._memory.is_promising(first.task, first.seed, returns)

    def _members(self, candidate: int, are_pilots: bool) -> list[int]:
        keys = range(candidate * self._size, (candidate + 1) * self._size)
        return [key for key in keys if self._episodes[key].pilot == are_pilots]
