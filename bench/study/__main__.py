"""Train a part of the study, or go on with it, then write its results and print its tables."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from bench.study import alarms, answers, learning, plan, precision, records, recovery, runner, sokoban, stale
from bench.study.answers import Arms
from bench.study.plots import plot, plot_learning
from bench.study.records import Record
from bench.study.warm_start import warm_start
from examples.distillation.untrained import save_untrained
from fastragen.cli.report.runs import read_run
from fastragen.config.loading import load_config
from fastragen.distributed.launch import cores_for_each
from fastragen.errors import RunError, UserError
from fastragen.run.files import write_atomically

ROOT = Path(__file__).parents[2]


class Study:
    def __init__(self, runs: Path, output: Path, jobs: int) -> None:
        self.runs, self.output, self.jobs = runs, output, jobs

    def collapse(self) -> list[str]:
        self._train(plan.FILTERS, plan.GRADIENTS)
        arms, gradients = self._read(plan.FILTERS, records.of_lake), self._read(plan.GRADIENTS, records.of_gradients)
        results = self._save("collapse_study", {"arms": arms, "gradients": gradients["none"]})
        (self.output / "docs").mkdir(exist_ok=True)
        plot(results, self.output / "docs")
        return answers.of_study(results)

    def learning(self) -> list[str]:
        self._warm_start(plan.LEARNING, sokoban.phrases(load_config(plan.SOKOBAN)), plan.SOKOBAN_SFT)
        self._train(plan.LEARNING)
        arms = self._save("learning_study", {"arms": self._read(plan.LEARNING, learning.record_of)})["arms"]
        (self.output / "docs").mkdir(exist_ok=True)
        plot_learning(arms, self.output / "docs")
        return learning.tables(arms)

    def recovery(self) -> list[str]:
        self._train(plan.RECOVERY)
        return recovery.tables(
            self._save("recovery_study", {"arms": self._read(plan.RECOVERY, recovery.record_of)})["arms"]
        )

    def corrections(self) -> list[str]:
        return self._stale(plan.CORRECTIONS)

    def staleness(self) -> list[str]:
        return self._stale(plan.STALENESS)

    def _stale(self, experiment: plan.Experiment) -> list[str]:
        self._warm_start(plan.LEARNING, sokoban.phrases(load_config(plan.SOKOBAN)), plan.SOKOBAN_SFT)
        runner.train_all(experiment.runs(self.runs), self.jobs)
        results = self._save(f"{experiment.name}_study", {"arms": self._read(experiment, stale.record_of)})
        return [stale.outcomes(results["arms"])]

    def precision(self) -> list[str]:
        self._warm_start(plan.PRECISION, precision.PHRASES, plan.WALKING_SFT)
        runner.train_all(plan.PRECISION.runs(self.runs), self.jobs)
        arms = self._read(plan.PRECISION, precision.record_of)
        return [precision.outcomes(self._save("precision_study", {"arms": arms})["arms"])]

    def tuning(self) -> list[str]:
        self._train(plan.TUNING)
        runs = plan.TUNING.runs(self.runs)
        settings = alarms.sweep(list(map(records.of_lake, runs)), [read_run(run.folder, "").rows for run in runs])
        return [alarms.sweep_table(self._save("alarm_tuning", {"settings": settings})["settings"])]

    def quickstart(self) -> list[str]:
        self._train(plan.QUICKSTART)
        arms = self._read(plan.QUICKSTART, records.of_quickstart)
        return answers.of_quickstart(self._save("quickstart_study", {"arms": arms}))

    def _warm_start(self, experiment: plan.Experiment, phrases: list[str], sft: str) -> None:
        if not (untrained := self.runs / f"{experiment.name}_untrained").exists():
            save_untrained(phrases, untrained)
        overrides = (f"model.name={untrained}", *sft.split())
        runner.warm_start_by_sft(
            plan.Run("sft", 0, experiment.config, overrides, (self.runs / experiment.model).parent)
        )

    def _train(self, *experiments: plan.Experiment) -> None:
        if experiments[0].config == plan.SETTING and not (model := self.runs / plan.MODEL).exists():
            print(f"Training the warm start, into {model}", flush=True)
            warm_start(load_config(plan.SETTING), model)
        runner.train_all([run for experiment in experiments for run in experiment.runs(self.runs)], self.jobs)
        for experiment in experiments:
            first_seed = experiment.runs(self.runs)[: len(experiment.arms)]
            runner.report(first_seed, self.runs / f"{experiment.name}.html")

    def _read(self, experiment: plan.Experiment, read: Callable[[plan.Run], Record]) -> Arms:
        return {arm: [read(run) for run in experiment.runs(self.runs) if run.arm == arm] for arm in experiment.arms}

    def _save(self, name: str, results: Record) -> Record:
        """Returns them rounded as they are saved, so that the file gives the same tables."""
        results = json.loads(json.dumps({"version": 1} | results), parse_float=lambda text: float(f"{float(text):.5g}"))
        (path := self.output / "bench" / "results" / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        a_list_to_a_line = re.sub(
            r"\[\n[-\d\s.,e+]*\]", lambda found: "".join(found[0].split()), json.dumps(results, indent=1)
        )
        write_atomically(path, a_list_to_a_line + "\n")
        print(f"The results are in {path}")
        return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.study", description=__doc__)
    parts = "collapse", "learning", "precision", "tuning", "quickstart", "corrections", "staleness", "recovery"
    parser.add_argument("part", nargs="?", choices=parts, default="collapse")
    parser.add_argument("--runs", type=Path, default=Path("runs/study"), help="where the runs go (runs/study)")
    parser.add_argument("--jobs", type=int, help="runs at a time (one for each core, but two at most for quickstart)")
    parser.add_argument("--record", action="store_true", help="replace the repository's own results and plots")
    arguments = parser.parse_args()
    if arguments.jobs is None:  # a quickstart takes 5 GiB
        arguments.jobs = min(cores_for_each(1), 2) if arguments.part == "quickstart" else cores_for_each(1)
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more")
    torch.set_num_threads(1)  # as in the runs, and for the same reason
    study = Study(arguments.runs, ROOT if arguments.record else arguments.runs, arguments.jobs)
    try:
        print("", *getattr(study, arguments.part)(), sep="\n\n")
    except (UserError, RunError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
