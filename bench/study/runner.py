"""Train what is not yet trained, one run to a core."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from bench.study.plan import Run
from fastragen.config.loading import load_config
from fastragen.config.schema import Config
from fastragen.errors import RunError, UserError
from fastragen.run.rewinding import read_recoveries, with_remedies

FASTRAGEN = (sys.executable, "-m", "fastragen")


def train_all(runs: list[Run], jobs: int) -> None:
    waiting = [run for run in runs if not _is_finished(run)]
    print(f"{len(waiting)} of {len(runs)} runs are left.", flush=True)
    pool = ThreadPoolExecutor(jobs)
    try:
        for count, done in enumerate(as_completed([pool.submit(_train, run) for run in waiting]), 1):
            print(f"{count}/{len(waiting)}  {done.result()}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def report(runs: list[Run], page: Path) -> None:
    if subprocess.call([*FASTRAGEN, "report", *(run.folder for run in runs), "-o", page]):
        raise RunError(f"Could not write {page}, for the reason above.")


def warm_start_by_sft(run: Run) -> None:
    if not (run.folder / "model").exists():
        print(f"Training the warm start, into {run.folder}", flush=True)
        _train(run, "sft")


def _train(run: Run, subcommand: str = "train") -> Path:
    run.folder.parent.mkdir(parents=True, exist_ok=True)
    command = [
        sys.executable,
        "-m",
        run.program,
        subcommand,
        run.config,
        *run.overrides,
        f"output_dir={run.folder}",
        "--resume",
    ]
    # With one thread, the result does not depend on the number of cores.
    with (log := run.folder.with_suffix(".log")).open("a") as file:
        status = subprocess.call(command, stdout=file, stderr=file, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if status:
        raise RunError(f"The run in {run.folder} ended with status {status}. See {log}.")
    return run.folder


def _is_finished(run: Run) -> bool:
    """Refuses a run of another setting, which `--resume` would go on with."""
    saved = run.folder / "config.yaml"
    wanted = with_remedies(load_config(run.config, run.overrides), read_recoveries(run.folder))
    if saved.exists() and _anywhere(load_config(str(saved))) != _anywhere(wanted):
        raise UserError(f"{run.folder} was trained with other settings. Move it away, or choose another --runs.")
    return (run.folder / "model").exists()


def _anywhere(config: Config) -> dict:
    return config.model_dump(exclude={"output_dir": True, "model": {"name"}})
