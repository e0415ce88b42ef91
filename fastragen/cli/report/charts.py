"""The report's figures. Plotly reads some HTML in labels, so every name from a run is escaped."""

import re
from collections import defaultdict
from dataclasses import replace
from html import escape
from statistics import fmean
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from fastragen.cli.report.runs import Run
from fastragen.collapse import alarm

_KEPT = "#0072b2"
_DROPPED = "#b6bec7"
_PHASES = ("collapse", "gradients", "update", "validation")


def colour(index: int) -> str:
    return qualitative.D3[index % len(qualitative.D3)]


def over_time(runs: list[Run], unit: str, keys: dict[str, str], **axis: Any) -> go.Figure:
    """Plot up to two metrics by the step, with a colour for each run and a kind of line for each of the `keys`."""
    figure = _figure("step", unit).update_yaxes(rangemode="tozero", **axis)
    for (label, key), (dash, symbol) in zip(keys.items(), (("solid", "circle"), ("dot", "diamond-open")), strict=False):
        series = {index: run.series(key) for index, run in enumerate(runs)}
        longest = max(len(steps) for steps, _ in series.values())
        style = {"line_dash": dash, "marker_symbol": symbol, "cliponaxis": False}
        for index, (steps, values) in series.items():
            if steps:
                own = {"line_color": colour(index), "mode": _mode(len(steps)), "showlegend": False}
                figure.add_scatter(x=steps, y=values, name=escape(runs[index].name), **own, **style)
            for rows in runs[index].abandoned:
                x, y = replace(runs[index], rows=rows).series(key)
                faint = {"line_color": colour(index), "mode": "lines", "showlegend": False, "opacity": 0.3}
                if x:
                    figure.add_scatter(x=x, y=y, name="abandoned", line_dash=dash, **faint)
        if longest:
            figure.add_scatter(x=[None], y=[None], name=label, line_color="#57606a", mode=_mode(longest), **style)
    for index, run in enumerate(runs):
        _mark_changes(figure, run, colour(index))
    return _whole_ticks(figure)


def regimes(runs: list[Run]) -> go.Figure:
    """The path of the alarm's two inputs. The lines are its fixed thresholds; a fall from early values also counts."""
    figure = _figure("entropy given the prompt, nats a token", "signal: 0 is chance")
    highest = 4 * alarm.LOW_ENTROPY
    for index, run in enumerate(runs):
        for task, states in run.alarm_states().items():
            judged = bool(states)  # until the alarm has its window, single measurements stand in
            if states := states or alarm.states(run.rows, 1)[task]:
                highest = max(highest, *(state.entropy for state in states))
                symbols = ["x" if judged and state.collapsed else "circle" for state in states]
                figure.add_scatter(
                    x=[max(state.entropy, alarm.LOW_ENTROPY / 9) for state in states],
                    y=[state.signal for state in states],
                    text=[f"step {state.step}: {state.regime}" if judged else f"step {state.step}" for state in states],
                    name=escape(f"{run.name} {task}"),
                    mode="lines+markers",
                    line={"color": colour(index), "width": 1},
                    marker={"symbol": symbols, "size": np.linspace(12, 4, len(states))[::-1].tolist()},
                    showlegend=False,
                )
    if figure.data:
        figure.update_xaxes(type="log", range=np.log10([alarm.LOW_ENTROPY / 10, 2 * highest]).tolist(), dtick=1)
        figure.add_hline(alarm.NEAR_CHANCE, line_width=1, line_dash="dash")
        figure.add_vline(alarm.LOW_ENTROPY, line_width=1, line_dash="dash")
        # The names stand in margins of their own, above and below all the points.
        signals = [signal for trace in figure.data for signal in trace.y]
        lowest = min(0, *signals)
        top = max(1, *signals)
        margin = 0.2 * (top - lowest)
        figure.update_yaxes(range=[lowest - margin, top + margin])
        for x, y in ((0, 0), (0, 1), (1, 0), (1, 1)):
            place = {"x": x, "y": y, "xref": "paper", "yref": "paper", "showarrow": False, "font_color": "#57606a"}
            figure.add_annotation(text=alarm.regime(not y, not x), **place)
    return figure


def heat_map(matrix: dict[str, Any]) -> go.Figure:
    """Plot a cross-score matrix.

    Each row is normalized, so that a bright diagonal means that reasonings give their prompts away.
    """
    order = np.argsort(matrix["source"], kind="stable")
    scores = np.array(matrix["scores"], float)[order]
    belief = np.exp(scores - scores.max(1, keepdims=True))
    belief /= belief.sum(1, keepdims=True)
    figure = _figure("prompt", "reasoning, by its own prompt").update_yaxes(autorange="reversed")
    figure.update_xaxes(dtick=1 if scores.shape[1] < 10 else None)
    return figure.add_heatmap(
        z=belief.round(3).tolist(),
        zmin=0,
        zmax=1,
        colorscale="Blues",
        colorbar={"thickness": 10},
        hovertemplate="p(prompt %{x} | reasoning %{y}) = %{z}<extra></extra>",
    )


def variances(run: Run) -> go.Figure:
    figure = _figure("step", "reward variance of a group")
    points = [
        (row["step"], value, key.rpartition("/")[2], bool(row.get(key.replace("variance", "kept"))))
        for row in run.rows
        for key, value in row.items()
        if key.startswith("rollout/group_variance/")
    ]
    for name, kept, marker in (
        ("dropped", False, {"color": _DROPPED, "symbol": "x"}),
        ("kept", True, {"color": _KEPT}),
    ):
        if own := [point for point in points if point[3] == kept]:
            steps, values, groups, _ = zip(*own, strict=True)
            labels = [escape(f"group {group}") for group in groups]
            figure.add_scatter(x=steps, y=values, text=labels, name=name, mode="markers", marker=marker | {"size": 5})
    return _whole_ticks(_mark_changes(figure, run))


def gradients(run: Run) -> go.Figure:
    figure = _figure("bucket, from low reward variance to high", "gradient norm, mean over steps").update_xaxes(dtick=1)
    buckets = sorted(
        {int(found[1]) for row in run.rows for key in row if (found := re.match(r"gradients/(\d+)/", key))}
    )
    for index, term in enumerate(("task", "kl", "entropy")):
        if means := {n: fmean(values) for n in buckets if (values := run.series(f"gradients/{n}/{term}")[1])}:
            figure.add_bar(x=list(means), y=list(means.values()), name=term, marker_color=qualitative.Safe[index])
    return figure


def step_time(run: Run) -> go.Figure:
    figure = _figure("step", "seconds").update_layout(barmode="stack", bargap=0.1)
    phases = [(row["step"], _seconds_by_phase(row)) for row in run.rows]
    for index, phase in enumerate(("generating", "waiting", "other rollout", *_PHASES)):
        if bars := {step: seconds[phase] for step, seconds in phases if phase in seconds}:
            marker = {"color": qualitative.Safe[index], "line_width": 0}
            figure.add_bar(x=list(bars), y=list(bars.values()), name=phase, marker=marker)
    return _whole_ticks(_mark_changes(figure, run))


def _seconds_by_phase(row: dict[str, Any]) -> dict[str, float]:
    """A rollout's parts are those of different ranks, so they are cut to what its whole time leaves."""
    seconds = {phase: row[f"time/{phase}"] for phase in _PHASES if row.get(f"time/{phase}") is not None}
    if (rollout := row.get("time/rollout")) is not None:
        generating = min(row.get("time/generation") or 0, rollout)
        waiting = min(row.get("time/environment") or 0, rollout - generating)
        seconds |= {"generating": generating, "waiting": waiting, "other rollout": rollout - generating - waiting}
    return seconds


def _whole_ticks(figure: go.Figure) -> go.Figure:
    """Mark whole steps only. Over a few steps, Plotly would mark half steps too."""
    steps = [step for trace in figure.data for step in trace.x if step is not None]
    return figure.update_xaxes(dtick=1) if steps and max(steps) - min(steps) < 10 else figure


def _figure(x: str, y: str) -> go.Figure:
    grid = {"gridcolor": "#eaeef2", "zeroline": False, "title_standoff": 6, "automargin": True}
    return go.Figure().update_layout(
        template="none",
        font={"family": "system-ui, sans-serif", "size": 11},
        margin={"l": 48, "r": 12, "t": 26, "b": 40},
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        showlegend=True,
        xaxis=grid | {"title_text": x},
        yaxis=grid | {"title_text": y},
    )


def _mark_changes(figure: go.Figure, run: Run, line_colour: str = "#57606a") -> go.Figure:
    """Draw a line between each two steps whose settings differ, and at each step that a recovery went back to."""
    for stretch in run.stretches[1:]:
        place = {"x0": stretch.first_step - 0.5, "x1": stretch.first_step - 0.5, "y0": 0, "y1": 1, "yref": "paper"}
        figure.add_shape(type="line", line={"color": line_colour, "width": 1, "dash": "dash"}, **place)
    numbers = defaultdict(list)
    for number, recovery in enumerate(run.recoveries, 1):
        numbers[recovery.back_to].append(str(number))
    for step, own in numbers.items():
        place = {"x0": step + 0.5, "x1": step + 0.5, "y0": 0, "y1": 1, "yref": "paper"}
        figure.add_shape(type="line", line={"color": line_colour, "width": 1}, **place)
        label = {"xanchor": "left", "yanchor": "top", "showarrow": False, "font_color": line_colour}
        figure.add_annotation(x=step + 0.5, xshift=2, y=1, yref="paper", text=f"↩ {', '.join(own)}", **label)
    return figure


def _mode(points: int) -> str:
    return "lines+markers" if points < 15 else "lines"
