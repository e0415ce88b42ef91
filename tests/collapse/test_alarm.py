import numpy as np
import pytest

from fastragen.collapse import alarm
from fastragen.collapse.meter import Meter
from tests.support.helpers import read_lines
from tests.support.monitoring import reading
from tests.support.training import train


def history(readings):
    return [{"step": step} | row for step, row in enumerate(readings, 1)]


def warned_at(rows):
    return [end for end in range(1, len(rows) + 1) if alarm.Alarm(3, rows[:end]).warnings()]


@pytest.mark.parametrize(
    ("signal", "entropy", "regime"),
    [
        (0.8, 0.9, "diverse reasoning"),
        (0.8, 0.2, "compressed reasoning"),
        (0.65, 0.9, "diverse reasoning"),
        (0.6, 1.5, "template collapse"),  # well above chance, but under 70% of where it began
        (0.0, 0.05, "low-entropy collapse"),
    ],
)
def test_the_regimes(signal, entropy, regime):
    rows = history([reading(0.9)] * 3 + [reading(signal, entropy)] * 6)
    assert alarm.states(rows, 3)[""][-1].regime == regime
    assert warned_at(rows) == [6] * ("collapse" in regime)
    assert (alarm.Alarm(3, rows).reason_to_stop() is not None) == ("collapse" in regime)


@pytest.mark.parametrize(("signal", "samples"), [(0.3, 64), (0.5, 64), (0.5, 16), (0.9, 16)])
def test_sampling_noise_seldom_sets_it_off(signal, samples):
    rng = np.random.default_rng(0)
    runs = [history(reading(signal, rng=rng, samples=samples) for _ in range(40)) for _ in range(100)]
    assert sum(any(state.collapsed for state in alarm.states(rows, 3)[""]) for rows in runs) <= 15


def test_it_finds_a_noisy_fall():
    rng = np.random.default_rng(0)
    runs = [history(reading(signal, rng=rng) for signal in [0.6] * 5 + [0.1] * 5) for _ in range(100)]
    assert all(warned_at(rows) and warned_at(rows)[0] > 5 for rows in runs)


def test_a_run_that_starts_at_chance_is_warned_but_not_stopped():
    rows = history([reading(0)] * 8)
    assert (warned_at(rows), alarm.Alarm(3, rows).reason_to_stop()) == ([3], None)


def test_a_signal_near_chance_is_never_called_diverse():
    state = alarm.states(history([reading(0.1, samples=8)] * 3), 3)[""][-1]
    assert (state.collapsed, state.regime) == (False, "inconclusive")


def test_each_task_is_judged_alone_and_later_turns_serve_if_first_ones_are_alike():
    row = reading(0.9) | reading(0.9, prefix=f"{alarm.FIRST_TURN}/a") | reading(0, prefix=f"{alarm.FIRST_TURN}/b")
    assert ", in b: template collapse" in "".join(alarm.Alarm(3, history([row] * 3)).warnings())
    row = reading(0, chance=1) | reading(0.7, prefix=alarm.TRAJECTORY)
    assert alarm.Alarm(3, history([row] * 3)).metrics() == {"alarm/collapsed": 0, "alarm/signal": pytest.approx(0.7)}


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "steps", "warnings"), [("none", 3, 0), ("warn", 3, 1), ("stop", 2, 1)])
def test_in_training(mode, steps, warnings, make_config, monkeypatch, caplog):
    signals = iter([0.9, 0, 0])
    monkeypatch.setattr(Meter, "measure", lambda *_: (reading(next(signals)), {}))
    config = make_config(collapse={"every": 1, "window": 1, "alarm": mode}, train={"steps": 3}, eval={"every": 9})
    rows = train(config)
    assert [row["alarm/collapsed"] for row in rows[1:]] == [0, 1, 1][:steps]
    assert (caplog.text.count("Collapse alarm at step 2"), "val/success" in rows[-1]) == (warnings, True)
    if mode == "stop":
        assert "collapse alarm" in read_lines(f"{config.output_dir}/model/fastragen.json")[0]["reason"]
        onward = config.model_copy(update={"collapse": config.collapse.model_copy(update={"alarm": "warn"})})
        assert len(train(onward, resume=True)) == 4
