"""The requests that coroutines wait on. They outlast an update: a reply then goes on under the new weights."""

from dataclasses import dataclass, field, replace

from fastragen.engines.protocol import Begun, Completion, Engine, Request, Sampling
from fastragen.episode import Episode


@dataclass(eq=False)
class _Open:
    request: Request
    versions: list[int] = field(default_factory=list)  # of the tokens that it has begun with


class Generation:
    def __init__(self) -> None:
        self.version = 0  # of the weights: how many steps they have finished
        self.open: dict[int, _Open] = {}
        # For each way of sampling, the reply with the most tokens of this version. Only those count as sampled.
        self.witnesses: dict[Sampling, Episode] = {}
        self._engine: Engine | None = None

    @property
    def is_paused(self) -> bool:
        return self._engine is None

    def submit(self, key: int, request: Request) -> None:
        self.open[key] = _Open(request)
        if self._engine is not None:
            self._engine.submit(key, request)

    def forget(self, key: int) -> None:
        self.open.pop(key, None)

    def resume(self, engine: Engine, version: int) -> None:
        """Give every open request to an engine that has just woken."""
        if version != self.version:
            self.witnesses = {}
        self.version = version
        self._engine = engine
        for key, waiting in self.open.items():
            engine.submit(key, waiting.request)

    def pause(self) -> None:
        """Keep what the unfinished replies have sampled, before the engine sleeps."""
        assert self._engine is not None
        for key, begun in self._engine.unfinished().items() if self.open else ():
            if (waiting := self.open.get(key)) is not None:
                self._note(waiting, begun)
                waiting.request = replace(waiting.request, begun=begun)
        self._engine = None

    def step(self) -> list[tuple[int, Completion]]:
        assert self._engine is not None
        finished = []
        for key, completion in self._engine.step():
            if (waiting := self.open.pop(key, None)) is not None:
                self._note(waiting, completion)
                finished.append((key, replace(completion, versions=waiting.versions)))
        return finished

    def _note(self, waiting: _Open, reply: Begun | Completion) -> None:
        """Give a reply's new tokens the present version."""
        request = waiting.request
        waiting.versions += [self.version] * (len(reply.tokens) - len(waiting.versions))
        fresh = waiting.versions.count(self.version)
        best = self.witnesses.get(request.sampling)
        if fresh > (0 if best is None else len(best.sampled)):
            witness = self.witnesses[request.sampling] = Episode(0, 0, request.prompt + reply.tokens[:-fresh])
            witness.token_sets = {len(request.prompt) + number: own for number, own in reply.sets.items()}
            witness.append_sampled(reply.tokens[-fresh:], reply.logprobs[-fresh:])
