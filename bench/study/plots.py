"""The plots of docs/study.md, from the results alone."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.study.answers import TERMS, Arms, column
from bench.study.records import Record
from bench.study.stats import half_width

# Okabe and Ito's, which colour-blind readers can tell apart, with grey for their yellow.
_COLOURS = ("#d55e00", "#999999", "#0072b2", "#56b4e9", "#e69f00", "#000000", "#009e73", "#cc79a7")
_TITLES = {"mi": "MI, nats", "entropy": "Entropy given the prompt, nats a token", "success": "Training success"}


def plot(results: Record, folder: Path) -> None:
    for name, figure in (("curves", _curves(results["arms"])), ("gradients", _gradients(results["gradients"]))):
        figure.savefig(folder / f"study_{name}.png", dpi=120, facecolor="white")


def plot_learning(arms: Arms, folder: Path) -> None:
    figure, axes = _panels(1, 3)
    labels = {"step": "optimizer steps", "tokens": "sampled tokens", "seconds": "seconds, without validation"}
    for colour, (arm, records) in zip((_COLOURS[0], _COLOURS[2], _COLOURS[6]), arms.items(), strict=True):
        for axis, (key, label) in zip(axes, labels.items(), strict=True):
            _band(axis, column(records, key).mean(0), column(records, "success"), colour)
            axis.set_xlabel(label)
        axes[0].lines[-1].set_label(arm)
    axes[0].set_ylabel("validation success")
    axes[1].ticklabel_format(axis="x", scilimits=(0, 0))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(folder / "study_learning.png", dpi=120, facecolor="white")


def _curves(arms: Arms) -> Figure:
    figure, (*over_time, endings) = _panels(2, 2)
    for colour, (arm, records) in zip(_COLOURS[: len(arms)], arms.items(), strict=True):
        curves = [record["curves"] for record in records]
        for axis, (key, title) in zip(over_time, _TITLES.items(), strict=True):
            _band(axis, curves[0]["step"], column(curves, key), colour)
            axis.set(title=title, xlabel="step")
        endings.scatter(column(records, "final_mi"), column(records, "final_success"), 18, colour, label=arm)
    endings.set(title="Each run's end", xlabel="MI, nats", ylabel="validation success")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _gradients(records: list[Record]) -> Figure:
    figure, axes = _panels(1, len(TERMS))
    variances = column(records, "reward_variance").mean((0, 1))
    for axis, (term, title) in zip(axes, TERMS.items(), strict=True):
        _band(axis, variances, column(records, term).mean(1), _COLOURS[2], marker="o")
        axis.set(title=title, xlabel="the bucket's reward variance", ylim=(0, 1.15 * axis.get_ylim()[1]))
    axes[0].set_ylabel("gradient norm")
    return figure


def _panels(rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    figure = Figure((9, 3 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _band(axis: Axes, x: np.ndarray, by_seed: np.ndarray, colour: str, marker: str = "") -> None:
    centre, half = by_seed.mean(0), half_width(by_seed)
    axis.plot(x, centre, color=colour, marker=marker)
    axis.fill_between(x, centre - half, centre + half, color=colour, alpha=0.12, linewidth=0)
