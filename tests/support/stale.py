"""Make batches start early without any wait, and a task some of whose episodes do wait."""

import os
import runpy
import sys
import time
from pathlib import Path

from fastragen.rollout.lookahead import LookaheadSource
from tests.support.helpers import read_lines
from tests.support.synthetic import Lottery


def start_early(set_attribute=setattr, every=3):
    """Start a batch after each few decoding steps, as far as allowed, so that updates find replies unfinished."""

    def start_the_next_if_due(self):
        due, self.counted = getattr(self, "counted", 0) + every, getattr(self, "counted", 0)
        decoded = self._driver.costs.totals["decoding_steps"]
        step = max(self._batches) + 1
        if decoded >= due or decoded < self.counted:
            self.counted = decoded
            if step <= min(self._step + self.config.rollout.staleness, self.config.train.steps):
                self._start(step)

    set_attribute(LookaheadSource, "_start_the_next_if_due", start_the_next_if_due)
    set_attribute(LookaheadSource, "_lead", lambda _: 0)


def saved_episodes(config, split="train"):
    paths = sorted(Path(config.output_dir, "rollouts").glob(f"{split}_*.jsonl"))
    return [episode for path in paths for episode in read_lines(path)]


def what_was_played(config, split="train"):
    keys = "step", "group", "seed", "tokens", "sampled", "return", "kept", "error"
    return [[episode[key] for key in keys] for episode in saved_episodes(config, split)]


def broken_off(config):
    """The saved turns that an update came in the middle of."""
    turns = [turn for episode in saved_episodes(config) for turn in episode["turns"]]
    return [turn for turn in turns if turn["versions"][0] < turn["versions"][1]]


class Slow(Lottery):
    """One task in `every` waits in each step. With a `folder`, an open instance has a file there."""

    blocking = True

    def __init__(self, seconds=0.3, every=3, folder=None):
        super().__init__()
        self.seconds, self.every, self.folder, self.file = seconds, every, folder, None

    def reset(self, *, seed, options):
        self.is_slow = seed % self.every == 0 and options["split"] == "train"
        if self.folder:
            self.file = Path(self.folder, f"{os.getpid()}-{id(self)}")
            self.file.touch()
        return super().reset(seed=seed, options=options)

    def step(self, action):
        time.sleep(self.seconds * self.is_slow)
        return super().step(action)

    def close(self):
        if self.file:
            self.file.unlink()


if __name__ == "__main__":
    start_early()
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__")
