"""A step of a warm start: one optimizer step towards a task's expert, saved rollouts, or chat messages."""

from functools import partial

from fastragen.config.purposes import EXPERT
from fastragen.config.schema import Config
from fastragen.data.images.pictures import files_digest
from fastragen.episode import Episode
from fastragen.rollout.summary import summarize, usable_episodes
from fastragen.run.progress import Metrics
from fastragen.run.resuming import IMAGES_SUFFIX, SFT_LABEL, Digests
from fastragen.startup.length import Pace
from fastragen.startup.preflight import Plan
from fastragen.steps.imitate.expert import Expert
from fastragen.steps.imitate.files import Recorded
from fastragen.steps.imitate.transcriber import Transcriber
from fastragen.steps.step import Step


class Imitate(Step):
    def __init__(self, config: Config, plan: Plan) -> None:
        super().__init__(config, plan)
        transcriber = Transcriber(config.rollout, plan.context)
        batch = config.train.mini_batch
        self.demonstrations: Expert | Recorded
        if config.sft.data == EXPERT:
            self.demonstrations = Expert(config, plan.mixture, plan.tasks, plan.formats, transcriber)
            self.pace = self.pace._replace(per_step=batch)
        else:
            self.demonstrations = Recorded(config, plan.tasks, plan.formats, transcriber)
            count = self.demonstrations.count
            self.pace = Pace(min(batch, count), count, f"{count:,} episodes to imitate")

    def data_digests(self) -> Digests:
        recorded = self.demonstrations
        if not isinstance(recorded, Recorded):
            return super().data_digests()
        own = {SFT_LABEL: recorded.digest, SFT_LABEL + IMAGES_SUFFIX: files_digest(recorded.pictures)}
        return super().data_digests() | {label: digest for label, digest in own.items() if digest}

    def take(self, number: int, row: Metrics) -> list[Episode]:
        resources = self.resources
        world = resources.world
        resources.loaded_engine.close()  # a validation leaves it loaded
        episodes = world.together(partial(self.demonstrations.for_step, number))
        usable = world.together(partial(usable_episodes, episodes)) if episodes else []
        with resources.phase("update", row):
            row |= resources.learner.imitate(usable, number)
        for episode in usable:
            episode.kept = True
        row |= summarize(episodes, "train")
        return episodes
