"""The alarm against what the reasonings say, and under other settings than its own."""

from itertools import product
from statistics import median

import numpy as np

from bench.study.records import Record
from bench.study.stats import first_fall, relative, share, table
from fastragen.diagnostics import alarm

LOST, KEPT = 0.5, 0.75  # shares of the early grounding
WINDOWS, DROPS = (1, 2, 3, 5), (0.5, 0.6, 0.7, 0.8)
KINDS = ("collapsed", "between", "healthy")


def kind(record: Record) -> str:
    least = relative(record["curves"]["grounding"]).min()
    return "collapsed" if least < LOST else "healthy" if least >= KEPT else "between"


def rates(records: list[Record]) -> str:
    rows = []
    for wanted in KINDS:
        own = [record for record in records if kind(record) == wanted]
        steps = [record["alarm_step"] for record in own]
        delay = _delay(own, steps) if wanted == "collapsed" else ""
        rows.append((wanted.capitalize(), share([step is not None for step in steps]), delay))
    return table(("Runs", "The alarm fired", "Median delay, steps"), rows)


def sweep(records: list[Record], histories: list[alarm.History]) -> list[Record]:
    steady, settings = _steady_runs(), []
    for window, drop in product(WINDOWS, DROPS):
        steps: dict[str, list[int | None]] = {wanted: [] for wanted in KINDS}
        for record, history in zip(records, histories, strict=True):
            steps[kind(record)].append(_first_alarm(history, window, drop))
        settings.append(
            {"window": window, "drop": drop}
            | {wanted: [sum(step is not None for step in own), len(own)] for wanted, own in steps.items()}
            | {"delay": _delay([record for record in records if kind(record) == "collapsed"], steps["collapsed"])}
            | {"steady": np.mean([_first_alarm(history, window, drop) is not None for history in steady])}
        )
    return settings


def sweep_table(settings: list[Record]) -> str:
    def cell(setting: Record) -> str:
        (hits, collapsed), (false, _) = setting["collapsed"], setting["healthy"]
        return f"{collapsed - hits}, {false}, {setting['delay']}, {setting['steady']:.0%}"

    return table(
        ("Window", *(f"Under {drop:.0%}" for drop in DROPS)),
        [(window, *(cell(setting) for setting in settings if setting["window"] == window)) for window in WINDOWS],
    )


def _first_alarm(history: alarm.History, window: int, drop: float) -> int | None:
    (states,) = alarm.states(history, window, drop).values()
    return next((state.step for state in states if state.collapsed), None)


def _delay(collapsed: list[Record], alarms: list[int | None]) -> str:
    """From the loss of grounding to the alarm, where there was one."""
    delays = [
        step - first_fall(record["curves"]["step"], record["curves"]["grounding"], 1 - LOST)
        for record, step in zip(collapsed, alarms, strict=True)
        if step is not None
    ]
    return f"{median(delays):+g}".replace("-", "−") if delays else "none"


def _steady_runs(signal: float = 0.5, prompts: int = 8, samples: int = 64) -> list[alarm.History]:
    """Sampling noise alone, over 200 steps of the default settings. The study's own signal is near 1, and so quiet."""
    chance = 1 / prompts
    accuracies = np.random.default_rng(0).binomial(samples, chance + signal * (1 - chance), (1000, 41)) / samples
    fixed = {"samples": samples, "retrieval_chance_level": chance, "conditional_entropy_est": 1}

    def row(step: int, accuracy: float) -> Record:
        values = fixed | {"retrieval_accuracy": accuracy, "retrieval_above_chance": accuracy - chance}
        return {"step": step} | {f"{alarm.FIRST_TURN}/{key}": value for key, value in values.items()}

    return [[row(step, accuracy) for step, accuracy in enumerate(run)] for run in accuracies.tolist()]
