"""Write the report's page: its tables, its charts, and small copies of the episodes' images."""

import base64
import io
import json
import os
import re
from collections.abc import Callable
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from fastragen.cli.report import charts
from fastragen.cli.report.runs import Run, read_run
from fastragen.cli.show import call_text, result_text
from fastragen.collapse import alarm
from fastragen.collapse.diagnosis import finding_of
from fastragen.config.objects import name_of
from fastragen.config.schema import Config
from fastragen.config.storing import by_key
from fastragen.data.images.saved import saved_picture
from fastragen.distributed.signals import raising_on_signals
from fastragen.errors import ImageError, UserError
from fastragen.redaction import without_commands
from fastragen.run.console import largest_k
from fastragen.run.files import write_atomically
from fastragen.run.resuming import changed_settings

_THUMBNAIL_SIDE = 280  # pixels, as wide as a column
_MOST_THUMBNAIL_BYTES = 16 << 20  # of all the images in one page
_FOR_EACH_RUN = {"variances": charts.variances, "gradients": charts.gradients, "time": charts.step_time}


@raising_on_signals()
def write_report(folders: list[Path], output: Path) -> None:
    folders = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    root = Path(os.path.commonpath([folder.parent for folder in folders]))
    runs = [read_run(folder, str(folder.relative_to(root))) for folder in folders]
    templates = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = templates.from_string((files(__package__) / "page.html").read_text(encoding="utf-8")).render(
        runs=runs,
        summaries=list(map(_summary, runs)),
        differences=_differences(runs),
        changes=[change for run in runs for change in _changes(run)],
        findings={run.name: found for run in runs if (found := finding_of(run.rows, run.config))},
        overview=_drawn(_overview(runs)),
        update=_drawn(_update(runs)),
        rewards=_drawn(_rewards(runs)),
        tools=_drawn(_tools(runs)),
        call_text=call_text,
        result_text=result_text,
        own_metrics=_drawn(_own_metrics(runs)),
        by_run={name: _drawn({run.name: draw(run) for run in runs}) for name, draw in _FOR_EACH_RUN.items()},
        charts=charts,
        thumbnails=Thumbnails(),
        plotly=get_plotlyjs(),
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, page.encode(errors="replace").decode())
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another file with -o.") from None


class Thumbnails:
    """The images that the page shows, each embedded once."""

    def __init__(self) -> None:
        self.urls: list[str] = []
        self._numbers: dict[str | None, int] = {}
        self._size = 0

    def add(self, folder: Path, name: str | None) -> int | str:
        """Return the index of a saved image among the `urls`, or else why it is not shown."""
        if name in self._numbers:
            return self._numbers[name]
        if self._size > _MOST_THUMBNAIL_BYTES:
            return f"{name} is left out, to keep the page small."
        try:
            image = saved_picture(name, folder).pixels()
        except ImageError as error:
            return str(error)
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=85)
        self._numbers[name] = len(self.urls)
        self.urls.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
        self._size += len(self.urls[-1])
        return self._numbers[name]


def _overview(runs: list[Run]) -> dict[str, Any]:
    def scopes(name: str) -> dict[str, str]:
        return {"first turns": f"{alarm.FIRST_TURN}/{name}", "all turns": f"{alarm.TRAJECTORY}/{name}"}

    ks = sorted({largest_k(key for row in run.rows for key in row) for run in runs} - {0})
    return {
        "Success": charts.over_time(runs, "share of episodes", _both("success"), tickformat=".0%"),
        **{
            f"pass@{k}": charts.over_time(runs, "share of tasks", {"validation": f"val/pass@{k}"}, tickformat=".0%")
            for k in ks
        },
        "Mean reward": charts.over_time(runs, "return of an episode", _both("reward")),
        "Mutual information": charts.over_time(runs, "nats", scopes("mi_seq_estimate")),
        "Entropy given the prompt": charts.over_time(runs, "nats a token", scopes("conditional_entropy_est")),
        "Path through the regimes": charts.regimes(runs),
        "Retrieval above chance": charts.over_time(runs, "accuracy less chance", scopes("retrieval_above_chance")),
        "Length of the reasoning": charts.over_time(runs, "tokens a turn", _both("reasoning_tokens")),
    }


def _update(runs: list[Run]) -> dict[str, Any]:
    def models(name: str) -> dict[str, str]:
        return {"policy": f"train/{name}", "critic": f"critic/{name}"}

    figures = _names(runs, r"train/figures/(.+)")
    return {
        "Loss": charts.over_time(runs, "mean over the step", models("loss")),
        "Gradient norm": charts.over_time(runs, "before clipping", models("grad_norm")),
        "Entropy": charts.over_time(runs, "nats a token", {"whole batch": "rollout/entropy", "kept": "train/entropy"}),
        "Dominance of the regularizers": charts.over_time(runs, "at the logits", {"policy": "train/dominance"}),
        "KL from the starting model": charts.over_time(runs, "nats a token", {"policy": "train/kl"}),
        "Divergence from the teacher": charts.over_time(runs, "nats a token", _both("teacher_divergence")),
        "Learning rate": charts.over_time(runs, "", models("lr"), exponentformat="e"),
        **{
            f"From the loss: {name}": charts.over_time(runs, "", {"policy": f"train/figures/{name}"})
            for name in figures
        },
    }


def _rewards(runs: list[Run]) -> dict[str, Any]:
    names = _names(runs, r"(?:train|val)/rewards/(.+)")
    return {name: charts.over_time(runs, "mean, before its weight", _both(f"rewards/{name}")) for name in names}


def _tools(runs: list[Run]) -> dict[str, Any]:
    def kinds(**keys: str) -> dict[str, str]:
        return {label: f"train/tools/{key}" for label, key in keys.items()}

    figures = {}
    for name in _names(runs, r"train/tools/(.+)/calls"):
        counts = kinds(calls=f"{name}/calls", failures=f"{name}/failures")
        figures[f"Calls of {name}"] = charts.over_time(runs, "in an episode", counts)
        figures[f"Time of {name}"] = charts.over_time(runs, "seconds a call", kinds(time=f"{name}/seconds"))
    mistakes = kinds(malformed="malformed_calls", unknown="unknown_calls")
    return figures | {"Calls that reached no tool": charts.over_time(runs, "in an episode", mistakes)}


def _own_metrics(runs: list[Run]) -> dict[str, Any]:
    names = _names(runs, r"(?:train|val)/metrics/(.+)")
    return {name: charts.over_time(runs, "mean over episodes", _both(f"metrics/{name}")) for name in names}


def _both(name: str) -> dict[str, str]:
    return {"validation": f"val/{name}", "training": f"train/{name}"}


def _names(runs: list[Run], pattern: str) -> list[str]:
    """Return what the pattern's group matches in the runs' keys, in the order in which they were first logged."""
    keys = dict.fromkeys(key for run in runs for row in run.rows for key in row)
    return list(dict.fromkeys(found[1] for key in keys if (found := re.fullmatch(pattern, key, re.S))))


def _drawn(figures: dict[str, Any]) -> dict[str, Any]:
    return {title: figure for title, figure in figures.items() if figure.data}


def _differences(runs: list[Run]) -> dict[str, list[str]]:
    """Return each run's value of the settings in which they differ."""
    settings = [{own.first_step: by_key(own.config.shareable()) for own in run.stretches} for run in runs]
    keys = dict.fromkeys(key for run in settings for own in run.values() for key in own if key != "output_dir")

    def cell(run: dict[int, dict[str, Any]], key: str) -> str:
        return _by_stretch({step: _as_written(own[key]) if key in own else "" for step, own in run.items()})

    rows = {key: [cell(run, key) for run in settings] for key in keys}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _changes(run: Run) -> list[list[str]]:
    """Return a row for each setting that a resume changed: the run, the step, the key, and the old and new values."""

    def shown(key: str, value: Any) -> str:
        name = key.rpartition(".")[2]
        return _as_written(without_commands({name: value})[name])

    return [
        [run.name, str(new.first_step), key, *(shown(key, value) for value in values)]
        for old, new in pairwise(run.stretches)
        for key, values in changed_settings(old.config, new.config).items()
    ]


def _by_stretch(texts: dict[int, str]) -> str:
    """Join what a setting was from each of these steps on, as in "0.1; from step 5: 0.2"."""
    later = [f"from step {step}: {text}" for (_, before), (step, text) in pairwise(texts.items()) if text != before]
    return "; ".join([next(iter(texts.values())) or ("unset" if later else ""), *later])


def _as_written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _filter_of(config: Config) -> str:
    strategy = "none" if config.is_supervised else config.filter.strategy
    return strategy if strategy == "none" else f"{strategy} {config.filter.value:g}"


def _summary(run: Run) -> dict[str, str]:
    config = run.config
    success = run.series("val/success")[1]
    states = {task: found[-1] for task, found in run.alarm_states().items() if found}
    regimes = "; ".join(f"{task}: {state.regime}" if task else state.regime for task, state in states.items())

    def setting(describe: Callable[[Config], str]) -> str:
        return _by_stretch({stretch.first_step: describe(stretch.config) for stretch in run.stretches})

    return {
        "Model": config.model.name,
        "Task": name_of(config.env.name),
        "Algorithm": setting(lambda own: own.method),
        "Filter": setting(_filter_of),
        "Step": f"{run.rows[-1]['step'] if run.rows else 0} of {config.train.steps}",
        "Validation success": f"{success[0]:.0%} → {success[-1]:.0%}" if success else "not measured",
        "Regime": regimes or ("too few measurements" if config.collapse.every else "not measured"),
        "State": run.ending or "Not finished",
    }
