"""What the loop needs of a kind of step, and what it gives a step to work with."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from fastragen.collapse.diagnosis import Finding
from fastragen.config.schema import Config
from fastragen.data.images.pictures import files_digest
from fastragen.distributed.world import World
from fastragen.envs.task.rewards import TrainerState
from fastragen.episode import Episode
from fastragen.rollout.collector import Collector
from fastragen.run.out_of_memory import explaining_out_of_memory
from fastragen.run.progress import Metrics, Progress
from fastragen.run.record import Record
from fastragen.run.resuming import IMAGES_SUFFIX, Digests
from fastragen.run.stopping import Ending
from fastragen.startup.assembly import Parts
from fastragen.startup.length import Pace, pace_of_tasks
from fastragen.startup.preflight import Plan
from fastragen.update.learner import Learner


class Step:
    """A kind of step. It is made before any weights load, so that it can refuse its data early."""

    def __init__(self, config: Config, plan: Plan) -> None:
        self.plan = plan
        self.pace: Pace = pace_of_tasks(config, plan)

    def data_digests(self) -> Digests:
        """Return hashes of the data's rows and image files, by which a resumed run can tell if they have changed."""
        digests = {label: task.data_digest for label, task in self.plan.tasks.items()}
        for label, task in self.plan.tasks.items():
            if (split := task.data_split) is not None:
                pictures = (picture for question in (*split.trained, *split.held_out) for picture in question.pictures)
                digests[label + IMAGES_SUFFIX] = files_digest(pictures)
        return {label: digest for label, digest in digests.items() if digest}

    def begin(self, resources: "Resources", progress: Progress) -> None:
        """Get ready to go on from `progress`. This is called again once a checkpoint has been read."""
        self.resources = resources

    def take(self, number: int, row: Metrics) -> list[Episode]:
        """Get a batch of episodes, train on it, and return it. Metrics go into `row` as they become known."""
        raise NotImplementedError

    def finish(self, row: Metrics, episodes: list[Episode]) -> None:
        """Take in a step that has ended without an error."""

    def note_validation(self, row: Metrics) -> None:
        """Take in a validation's metrics."""

    @property
    def averages(self) -> dict[str, float]:
        """The moving averages that a checkpoint keeps."""
        return {}

    def judge(self, row: Metrics) -> Metrics:
        """Take in a step's whole row just before it is logged, and return any further metrics."""
        return {}

    def harm(self) -> Finding | None:
        """Return what the run has lost as of its last logged row, if going back could cure it."""
        return None

    def summing_up(self) -> str:
        """Return what to say of a run that has taken all its steps."""
        return "Done"

    def notices(self, row: Metrics) -> list[str]:
        """Return any advice or alarm that follows from a step's logged row."""
        return []

    def reason_to_stop(self) -> Ending | None:
        """Return why the run should end before its last step, if it should."""
        return None


@dataclass
class Resources:
    """A run's loaded models, engine and record."""

    config: Config
    plan: Plan
    world: World
    parts: Parts
    learner: Learner
    collector: Collector
    record: Record
    loaded_engine: ExitStack = field(default_factory=ExitStack)  # closing it frees the engine's weights
    rollout_costs: list[dict[str, float]] = field(default_factory=list)  # of each rank, in the last step

    def prepare_to_play(self, finished_steps: int) -> None:
        """Sync the engine's weights, unless it has them. It keeps them until a step closes `loaded_engine`.

        So a validation and the rollout after it, which have the same weights, share one sync, as do DAPO's rounds.
        """
        driver = self.collector.driver
        with driver.costs.timing("sync"):
            self.loaded_engine.enter_context(self.parts.engine.loaded())
        self.parts.engine.recall(self.record.progress.replies)
        driver.trainer_state = TrainerState(finished_steps, self.config.train.steps)

    @contextmanager
    def phase(self, name: str, row: Metrics) -> Iterator[None]:
        """Show a phase on the console, explain it if memory runs out, and add its time and tokens to `row`."""
        is_playing = name in ("rollout", "validation")
        self.record.display.doing(name)
        started = time.perf_counter()
        with explaining_out_of_memory(self.plan.engine if is_playing else name):
            yield
        row[f"time/{name}"] = time.perf_counter() - started
        costs = self.collector.driver.costs if is_playing else self.parts.policy.costs
        ranks = self.world.gather(costs.take())
        if name == "rollout":
            self.rollout_costs = ranks
            parts = "generation", "environment", "sync", "decoding_steps"
            row |= {f"time/{part}": max(own[part] for own in ranks) for part in parts}
        if name in ("rollout", "collapse", "update"):
            row |= {f"tokens/{name}_{kind}": sum(own[kind] for own in ranks) for kind in ("computed", "represented")}
