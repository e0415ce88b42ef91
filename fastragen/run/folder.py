"""A run's folder, which only rank 0 touches. docs/reference/files.md describes each format."""

import fcntl
import json
import logging
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from fastragen.config.loading import dump_config
from fastragen.config.schema import Config
from fastragen.data.images.pictures import Illustrated, Picture
from fastragen.data.images.saved import name_images
from fastragen.data.text import read_text
from fastragen.episode import ROLLOUTS_VERSION, Episode, has_images
from fastragen.errors import RunError, UserError, first_line
from fastragen.redaction import without_secrets
from fastragen.run import resuming
from fastragen.run.files import flush, write_atomically
from fastragen.run.out_of_memory import explaining_out_of_memory
from fastragen.run.progress import Metrics, Progress
from fastragen.run.resuming import SETTINGS_FILE, Revisions, Stretch, read_stretches, record_stretch

logger = logging.getLogger(__name__)

METRICS_VERSION = MATRIX_VERSION = ENDING_VERSION = 1
STARTING_MODEL = "starting_model"  # a whole copy of the checkpoint or the adapter that a run started from
CHAT_TEMPLATE = "chat_template.jinja"  # a copy of `model.chat_template`, for the run's checkpoints
_ENDING = "fastragen.json"
_CONTENTS = ("config.yaml", "metrics.jsonl", "rollouts", "mi", "checkpoints", "model")


class RunFolder:
    def __init__(self, config: Config, digests: resuming.Digests | None = None) -> None:
        """Without the `digests` of the tasks' data, `check` leaves the data out."""
        self.config = config
        self.digests = digests
        self.path = Path(config.output_dir).expanduser()
        self._lock: IO[str] | None = None

    def check(self, resume: bool) -> None:
        """Refuse to overwrite a run, to resume it as another run, or to use a folder that cannot be written to."""
        found = [name for name in _CONTENTS if (self.path / name).exists()] if not self._never_began() else []
        if found and not resume:
            raise UserError(
                f"{self.path} already holds a run (it has {found[0]}), and runs are never overwritten. "
                "Add --resume to continue it, or output_dir=ANOTHER_FOLDER to start a new one."
            )
        if found and "config.yaml" not in found:
            raise UserError(f"{self.path} has no config.yaml, so it is not a run that can be resumed.")
        resuming.check_settings(self._changes(), self.path)
        if not self.config.checkpoint.allow_new_data and (change := self._new_data()):
            raise UserError(f"{change} Put the old data back, or add checkpoint.allow_new_data=true.")
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"output_dir: {nearest} is not a folder that can be written to. Choose another.")

    def check_holds(self, config_file: Path) -> None:
        """Refuse a run's own config file if its output_dir is somewhere else.

        The config of a run that was copied or moved still names the old place.
        """
        home = config_file.parent
        is_of_a_run = config_file.name == "config.yaml" and (home / "metrics.jsonl").exists()
        if is_of_a_run and home.resolve() != self.path.resolve():
            raise UserError(
                f"{config_file} belongs to the run in {home}, but its output_dir is {self.path}. "
                f"Add output_dir={home} to resume that run."
            )

    def claim(self, resume: bool) -> None:
        """Create the folder and lock it.

        Called once everything has loaded, so that a failed start does not use up the folder.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / ".lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another process is training in {self.path}. Stop it first.") from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s), so take care to run one job in it.", self.path, error.strerror)
        self.check(resume)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def begin(self, progress: Progress, announces_changes: bool = True) -> Revisions:
        """Record the config, and take the metrics back to the point from which the run goes on."""
        metrics = self.path / "metrics.jsonl"
        history = progress.history
        if (self.path / "model").exists():
            if not progress.step and read_ending(self.path)["step"]:
                raise UserError(
                    f"The run in {self.path} has finished, and left no checkpoint to continue from. To train its "
                    f"model further, set model.name={self.path / 'model'} and another output_dir."
                )
            exported = read_ending(self.path)["step"]
            if exported > progress.step and exported >= self.config.train.steps:
                raise UserError(
                    f"The run in {self.path} finished at step {exported}, and its newest checkpoint is from step "
                    f"{progress.step}. To go on from there, raise train.steps past {exported}."
                )
        self.check_length(progress.step)
        for key, (old, new) in self._changes().items() if announces_changes else ():
            logger.warning("%s", resuming.describe_change(key, old, new))
        if change := self._new_data():
            logger.warning(change)
        if self.digests:
            write_atomically(self.path / resuming.DATA_FILE, resuming.digests_text(self.digests))
        else:  # a start that failed may have left one
            (self.path / resuming.DATA_FILE).unlink(missing_ok=True)
        if (template := self.config.model.chat_template) is not None:
            text, earlier = read_text(Path(template).expanduser()), self.path / CHAT_TEMPLATE
            if progress.step and earlier.exists() and read_text(earlier) != text:
                logger.warning("The text of model.chat_template has changed since step %d.", progress.step)
            write_atomically(earlier, text)
        else:
            (self.path / CHAT_TEMPLATE).unlink(missing_ok=True)
        revisions = record_stretch(self.path, self._stretches(), self.config, progress.step)
        write_atomically(self.path / "config.yaml", dump_config(self.config))
        logged = metrics.read_text(encoding="utf-8", errors="replace").splitlines() if metrics.exists() else []
        if superseded := logged[len(history) :]:
            with (self.path / "metrics.superseded.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(line + "\n" for line in superseded)
        write_atomically(metrics, "".join(map(_metrics_line, history)))
        return revisions

    def check_length(self, step: int) -> None:
        if step > self.config.train.steps:
            raise UserError(
                f"The run in {self.path} is at step {step}, past train.steps ({self.config.train.steps}). "
                f"Set train.steps={step} to end it there."
            )

    def has_a_remedy(self) -> bool:
        """Whether the run is resumed with a change to what is trained."""
        return any(map(resuming.may_be_a_remedy, self._changes()))

    def append_metrics(self, row: Metrics) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(_metrics_line(row))

    def save_rollouts(self, step: int, split: str, episodes: list[Episode]) -> None:
        write_episodes(self.path / f"rollouts/{split}_{step:06d}.jsonl", step, split, episodes)

    def save_matrices(self, step: int, matrices: dict[str, dict[str, Any]]) -> None:
        for scope, matrix in matrices.items():
            header = {"version": MATRIX_VERSION, "step": step, "scope": scope}
            self._write(f"mi/{scope}_{step:06d}.json", json.dumps(header | matrix) + "\n")

    def save_model(self, write: Callable[[Path], None], tokenizer: Any, step: int, reason: str) -> Path:
        final, partial, old = (self.path / name for name in ("model", "model.partial", "model.old"))
        shutil.rmtree(partial, ignore_errors=True)
        try:
            with explaining_out_of_memory("export"):
                write(partial)
            tokenizer.save_pretrained(partial)
            write_atomically(partial / _ENDING, json.dumps({"version": ENDING_VERSION, "step": step, "reason": reason}))
            for path in partial.iterdir():
                flush(path)
        except Exception as error:  # safetensors and tokenizers report a failed write with errors of their own
            free = shutil.disk_usage(self.path).free >> 20
            shutil.rmtree(partial, ignore_errors=True)
            if isinstance(error, RunError | UserError):  # these say their own cause
                raise
            raise RunError(
                f"Could not save {final} ({first_line(error)}); the disk had {free} MiB free. "
                "Make room, then add --resume."
            ) from error
        if final.exists():  # a finished run was resumed for more steps
            shutil.rmtree(old, ignore_errors=True)
            final.rename(old)
        partial.rename(final)
        shutil.rmtree(old, ignore_errors=True)
        return final

    def _never_began(self) -> bool:
        """Whether the folder holds only what a failed start leaves, which need not be protected."""
        names = {path.name for path in self.path.iterdir()} if self.path.is_dir() else set()
        names -= {"eval", "tensorboard", "wandb", "wandb_id", "report.html", resuming.DATA_FILE, STARTING_MODEL}
        names -= {CHAT_TEMPLATE, resuming.FINGERPRINT, SETTINGS_FILE}
        return names == {".lock", "config.yaml", "metrics.jsonl"} and not (self.path / "metrics.jsonl").stat().st_size

    def _is_continued(self) -> bool:
        return (self.path / "config.yaml").exists() and not self._never_began()

    def _stretches(self) -> list[Stretch]:
        return read_stretches(self.path) if self._is_continued() else []

    def _changes(self) -> resuming.Changes:
        """Compare with the recorded settings, as config.yaml itself may have been edited in order to resume."""
        stretches = self._stretches()
        return resuming.changed_settings(stretches[-1].config, self.config) if stretches else {}

    def _new_data(self) -> str | None:
        if self.digests is None or not self._is_continued():
            return None
        return resuming.describe_new_data(self.digests, self.path)

    def _write(self, name: str, text: str) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        write_atomically(self.path / name, text)


def read_ending(run: Path) -> dict[str, Any]:
    """Return the `step` of a run's exported model, and the `reason` that it ended."""
    path = run / "model" / _ENDING
    try:
        ending = json.loads(path.read_bytes())
        return {"step": int(ending["step"]), "reason": str(ending["reason"])}
    except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Move {path.parent} out of the run.") from None


def write_episodes(path: Path, step: int, split: str, episodes: list[Episode]) -> None:
    """Write episodes, and before them any of their images that the folder lacks."""

    def keep(name: str, picture: Picture) -> None:
        if not (file := path.parent / name).exists():
            file.parent.mkdir(exist_ok=True)
            write_atomically(file, picture.file())

    def as_saved(episode: Episode) -> dict[str, Any]:
        saved = asdict(replace(episode, tokens=[], token_versions=[], token_sets={})) | {"tokens": episode.tokens}
        del saved["token_versions"], saved["token_sets"]
        if _holds_images(episode):
            name_images(saved, keep)
        return saved

    path.parent.mkdir(exist_ok=True)
    header = {"version": ROLLOUTS_VERSION, "step": step, "split": split}
    rows = (header | {"return": e.total_reward} | as_saved(e) | _safe_notes(e) for e in episodes)
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))


def _holds_images(episode: Episode) -> bool:
    texts = [message["content"] for message in episode.messages]
    texts += [text for turn in episode.turns for text in (turn.observation, *(call.result for call in turn.calls))]
    return any(isinstance(text, Illustrated) for text in texts) or has_images(episode.tokens)


def _safe_notes(episode: Episode) -> dict[str, dict[str, str]]:
    """Return the notes without secrets, as a judge's reward function may log its server's error as one."""
    return {"notes": {name: without_secrets(text) for name, text in episode.notes.items()}}


def as_logged(row: Metrics) -> Metrics:
    """Return a row as metrics.jsonl holds it."""
    return {"version": METRICS_VERSION} | {key: value if math.isfinite(value) else None for key, value in row.items()}


def _metrics_line(row: Metrics) -> str:
    return json.dumps(as_logged(row)) + "\n"
