"""Copies of the metrics for TensorBoard and Weights & Biases. metrics.jsonl is the record, so these may fail."""

import logging
import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastragen.config.schema import Config
from fastragen.errors import first_line, missing_extra
from fastragen.run.progress import Metrics

logger = logging.getLogger(__name__)


class _TensorBoard:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)  # hides superseded steps

    def log(self, row: Metrics) -> None:
        for key in row.keys() - {"step"}:
            self.writer.add_scalar(key, row[key], row["step"])
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class _Wandb:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        import wandb

        if not (identity := folder / "wandb_id").exists():
            identity.write_text(uuid.uuid4().hex)
        self.run = wandb.init(
            project=config.log.wandb,
            name=folder.resolve().name,
            id=identity.read_text().strip(),
            resume="allow",
            dir=folder,
            config=config.shareable(),
            # Its metadata would hold the command line, and the code that it saves may hold a key.
            settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True, save_code=False),
        )
        self.run.define_metric("*", step_metric="step")  # its own step cannot go back to a checkpoint's

    def log(self, row: Metrics) -> None:
        self.run.log(row)

    def close(self) -> None:
        self.run.finish()


_SINKS = {"tensorboard": _TensorBoard, "wandb": _Wandb}


class Sinks:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.wanted = [name for name in _SINKS if getattr(config.log, name)]
        self._open: dict[str, Any] = {}
        for name in self.wanted:
            if find_spec(name) is None:
                raise missing_extra(f"log.{name}", name)

    def open(self, folder: Path, first_step: int) -> None:
        for name in self.wanted:
            with self._surviving(name):
                self._open[name] = _SINKS[name](self.config, folder, first_step)

    def log(self, row: Metrics) -> None:
        for name, sink in list(self._open.items()):
            with self._surviving(name):
                sink.log({key: value for key, value in row.items() if math.isfinite(value)})

    def close(self) -> None:
        for name in list(self._open):
            with self._surviving(name):
                self._open.pop(name).close()

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.warning("log.%s failed (%s), and is now off. metrics.jsonl is complete.", name, first_line(error))
            if name in self._open:
                with suppress(Exception):  # its failure has just been reported
                    self._open.pop(name).close()
