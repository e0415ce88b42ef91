"""`fastragen export`: a checkpoint, or a run's best weights, as a folder that transformers or peft loads."""

import argparse
import logging
import tempfile
from pathlib import Path

from fastragen.config.loading import load_saved_config
from fastragen.distributed.signals import raising_on_signals
from fastragen.errors import RunError, UserError, first_line
from fastragen.run.folder import read_ending
from fastragen.run.progress import Metrics, Progress, merit
from fastragen.run.reading import list_checkpoints, read_metrics, step_of
from fastragen.startup.entry import without_transformers_bars
from fastragen.terminal import one_line

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="CHECKPOINT_OR_RUN")
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    forms = parser.add_mutually_exclusive_group()
    for form, purpose in (("adapter", "keep LoRA's adapters apart"), ("merged", "add them into the weights")):
        forms.add_argument(f"--{form}", dest="form", action="store_const", const=form, help=purpose)


def run(arguments: argparse.Namespace) -> None:
    source, folder = Path(arguments.source).expanduser(), Path(arguments.folder).expanduser()
    with without_transformers_bars():
        print(one_line(export(source, folder, arguments.dtype, arguments.form)))


@raising_on_signals()
def export(source: Path, folder: Path, dtype: str, form: str | None) -> str:
    """Write the weights, and return a line that says what they are. `form` is "adapter", "merged" or the run's own."""
    import torch

    from fastragen.model.io.processor_files import write_processor_files
    from fastragen.model.io.saving import save_model
    from fastragen.startup.fingerprint import Fingerprint
    from fastragen.startup.trained import (
        adapter_of,
        changed_weights,
        inspect_trained,
        is_kept_as_adapter,
        open_base,
        processor_of,
        processor_of_run,
    )

    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and an export overwrites nothing. Give a new folder.")
    if not source.is_dir():
        raise UserError(f"There is no folder {source}. Give a run's output_dir, or one of its checkpoints.")
    described = str(source)
    if (source / "metrics.jsonl").exists():
        source, described = _best_of(source)
    if not any((source / name).exists() for name in ("config.json", "adapter_config.json", ".metadata")):
        raise UserError(f"{source} is neither a run, nor a checkpoint, nor a model. Give a run's output_dir.")
    base = open_base(str(source))
    tokenizer = inspect_trained(str(source))[1]
    processor = processor_of(str(source), tokenizer)
    if (place := _place_in_a_run(source)) is not None:
        try:
            _notice_better_weights(*place)
        except UserError as error:  # damage to the rest of the run must not keep these weights in it
            logger.warning("These weights could not be compared with the run's others. %s", error)
        if processor:  # an earlier release left the run's options out of its model/
            processor = processor_of_run(processor, tokenizer, load_saved_config(place[0] / "config.yaml"))
    adapter = adapter_of(str(source), base)
    if form == "adapter" and adapter is None:
        raise UserError(f"{source} holds whole weights, and no adapter. Leave out --adapter.")
    as_adapter = adapter is not None and (is_kept_as_adapter(source) if form is None else form == "adapter")
    stored_as = getattr(torch, dtype)
    if adapter is None:
        weights = changed_weights(str(source), base, stored_as)
    else:
        weights = () if as_adapter else adapter.merged_weights(stored_as)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            unfinished = Path(scratch) / "export"
            if adapter is not None and as_adapter:
                adapter.save(unfinished, stored_as)
                Fingerprint.of(base).save(unfinished)
            else:
                save_model(base, weights, unfinished, stored_as)
            tokenizer.save_pretrained(unfinished)
            write_processor_files(processor, unfinished)
            unfinished.rename(folder)
    except Exception as error:  # safetensors and tokenizers report a failed write with errors of their own
        raise RunError(f"Could not write {folder} ({first_line(error)}).") from error
    return f"Exported {described} to {folder}, as {'an adapter' if as_adapter else 'a whole model'} in {dtype}."


def _best_of(run: Path) -> tuple[Path, str]:
    """Return the weights with the best validation among those that the run has kept, or else its latest."""
    kept = _kept_weights(run)
    if not kept:
        raise UserError(f"The run in {run} has no checkpoint and no finished model yet.")
    validations = _validations(run)
    best = next((step for step in Progress(history=validations.values()).ranked_steps() if step in kept), None)
    if best is None:
        return kept[max(kept)], f"step {max(kept)}, the latest,"
    return kept[best], f"step {best}, whose validation success was {validations[best]['val/success']:.1%},"


def _kept_weights(run: Path) -> dict[int, Path]:
    kept = {step_of(path): path for path in list_checkpoints(run)}
    if (run / "model").is_dir():
        kept.setdefault(read_ending(run)["step"], run / "model")
    return kept


def _validations(run: Path) -> dict[int, Metrics]:
    return {row["step"]: row for row in read_metrics(run) if "val/success" in row}


def _place_in_a_run(weights: Path) -> tuple[Path, int] | None:
    """Return the run that a checkpoint or a final model lies in, and its step."""
    weights = weights.resolve()
    run = weights.parent if weights.name == "model" else weights.parent.parent
    if not (run / "metrics.jsonl").is_file():
        return None
    if weights.name == "model":
        return run, read_ending(run)["step"]
    return (run, step_of(weights)) if weights in list_checkpoints(run) else None


def _notice_better_weights(run: Path, step: int) -> None:
    """Say if the starting model validated better than this step, or a step whose weights are gone."""
    validations = _validations(run)
    # A step that was not validated is judged by the last validation before it.
    own = validations.get(max((validated for validated in validations if 0 < validated <= step), default=-1))
    if own is None:
        return
    if 0 in validations and merit(validations[0]) > merit(own):
        logger.warning("The starting model was better: it had %s.", _compare(validations[0], own))
    kept = _kept_weights(run)
    best = validations[Progress(history=validations.values()).ranked_steps()[0]]
    if all(merit(best) > merit(row) for row in validations.values() if row is own or row["step"] in kept):
        logger.warning("The best validation was at step %d, whose weights were not kept.", best["step"])


def _compare(better: Metrics, worse: Metrics) -> str:
    if better["val/success"] > worse["val/success"]:
        figures = f"success of {better['val/success']:.1%}, against {worse['val/success']:.1%}"
    else:
        figures = f"reward of {better['val/reward']:.3g}, against {worse['val/reward']:.3g}"
    return f"a validation {figures} at step {worse['step']}"
