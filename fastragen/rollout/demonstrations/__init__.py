"""Episodes to imitate in a warm start: a task's expert's, saved rollouts, or chat messages."""

from collections.abc import Sequence
from typing import Protocol

from fastragen.config import Config
from fastragen.config.purposes import EXPERT
from fastragen.data.images import Picture
from fastragen.envs import Task
from fastragen.envs.mixture import Mixture
from fastragen.episode import Episode
from fastragen.rollout.demonstrations.expert import Expert
from fastragen.rollout.demonstrations.files import Recorded
from fastragen.rollout.demonstrations.transcriber import Transcriber
from fastragen.rollout.formats.choice import Formats


class Demonstrations(Protocol):
    count: int | None  # how many there are, unless they are played as they are needed
    digest: str | None  # of the data, so that a resumed run can tell if that has changed
    pictures: Sequence[Picture]  # those in the data, for the same end

    def for_step(self, step: int) -> list[Episode]:
        """Return a step's episodes. They depend on the step alone, and are the same on every rank."""


def load_demonstrations(
    config: Config, mixture: Mixture, tasks: dict[str, Task], formats: Formats, context: int
) -> Demonstrations:
    transcriber = Transcriber(config.rollout, context)
    if config.sft.data == EXPERT:
        return Expert(config, mixture, tasks, formats, transcriber)
    return Recorded(config, tasks, formats, transcriber)
