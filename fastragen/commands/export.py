"""`fastragen export`: a checkpoint, or a run's best weights, as a folder that transformers or peft loads."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from fastragen.distributed.world import World
from fastragen.errors import RunError, UserError, first_line
from fastragen.model.pretrained import Pretrained
from fastragen.model.saving import save_model
from fastragen.run.checkpoints import Checkpoints
from fastragen.run.folder import read_ending
from fastragen.run.progress import Progress
from fastragen.run.reading import read_metrics
from fastragen.startup.trained import adapter_of, base_of, changed_weights, inspect_trained, is_kept_as_adapter

logger = logging.getLogger(__name__)


def export(source: Path, folder: Path, dtype: str, form: str | None) -> str:
    """Write the weights, and return a line that says what they are. `form` is "adapter", "merged" or the run's own."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and an export overwrites nothing. Give a new folder.")
    if not source.is_dir():
        raise UserError(f"There is no folder {source}. Give a run's output_dir, or one of its checkpoints.")
    described = str(source)
    if (source / "metrics.jsonl").exists():
        source, described = _best_of(source)
    if not any((source / name).exists() for name in ("config.json", "adapter_config.json", ".metadata")):
        raise UserError(f"{source} is neither a run, nor a checkpoint, nor a model. Give a run's output_dir.")
    tokenizer = inspect_trained(str(source))[1]
    base = Pretrained(base_of(str(source)))
    adapter = adapter_of(str(source), base)
    if form == "adapter" and adapter is None:
        raise UserError(f"{source} holds whole weights, and no adapter. Leave out --adapter.")
    write: Callable[[Path, torch.dtype], None]
    as_adapter = adapter is not None and (is_kept_as_adapter(source) if form is None else form == "adapter")
    if adapter is None:
        write = partial(save_model, base, changed_weights(str(source), base))
    else:  # merged in fp32, so that the sum is rounded only once
        write = adapter.save if as_adapter else partial(save_model, base, adapter.merged_weights())
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            unfinished = Path(scratch) / "export"
            write(unfinished, getattr(torch, dtype))
            tokenizer.save_pretrained(unfinished)
            unfinished.rename(folder)
    except Exception as error:  # safetensors and tokenizers report a failed write with errors of their own
        raise RunError(f"Could not write {folder} ({first_line(error)}).") from error
    return f"Exported {described} to {folder}, as {'an adapter' if as_adapter else 'a whole model'} in {dtype}."


def _best_of(run: Path) -> tuple[Path, str]:
    """Return the weights with the best validation among those that the run has kept, or else its latest."""
    kept = {int(path.name.removeprefix("step_")): path for path in Checkpoints(run, World()).existing()}
    if (run / "model").is_dir():
        kept.setdefault(read_ending(run)["step"], run / "model")
    if not kept:
        raise UserError(f"The run in {run} has no checkpoint and no finished model yet.")
    rows = read_metrics(run)
    best = Progress(history=[row for row in rows if row["step"] in kept]).best_step
    if (best_of_all := Progress(history=rows).best_step) not in (None, *kept):
        logger.warning("The best validation was at step %d, whose weights were not kept.", best_of_all)
    if best is None:
        return kept[max(kept)], f"step {max(kept)}, the latest,"
    success = next(row["val/success"] for row in rows if row["step"] == best)
    return kept[best], f"step {best}, whose validation success was {success:.1%},"
