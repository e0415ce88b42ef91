"""What is said of a run, from made-up metrics. docs/study.md has real runs."""

import random

import pytest

from fastragen.collapse.alarm import FIRST_TURN
from fastragen.collapse.diagnosis import Watch, finding_of
from fastragen.collapse.health import Health
from fastragen.config.conflicts import conflicts
from fastragen.config.schema import Config

UNFILTERED = {"filter": {"strategy": "none"}}


def config(**changes):
    values = {"model": {"name": "-"}, "env": {"name": "-"}, "train": {"lr": 1e-3}, "rollout": {"prompts": 16}}
    return Config(**values | {"algorithm": {"entropy_coef": 0.1}} | changes)


def history(steps=40, after=20, **courses):
    """Each course is a value, or one for the steps up to `after` and one for the rest."""
    defaults = {"entropy": 0.5, "success": 0.6, "signal": 0.9, "dominance": 0.02, "flat": 6, "kept": 5, "clip": 0.0}
    rows = []
    for step in range(1, steps + 1):
        now = {key: own[step > after] if isinstance(own, tuple) else own for key, own in (defaults | courses).items()}
        rows.append(
            {
                "step": step,
                **{f"train/{key}": now[key] for key in ("success", "dominance")},
                "rollout/entropy": now["entropy"],
                "train/reward": now["success"] + step % 2 / 100,
                "train/clip_fraction": now["clip"],
                "train/invalid_turns": now.get("invalid", 0),
                "rollout/groups_played": 16,
                "rollout/groups_kept": now["kept"],
                "rollout/zero_variance_groups": now["flat"],
                f"{FIRST_TURN}/samples": 64,
                f"{FIRST_TURN}/retrieval_chance_level": 0.1,
                f"{FIRST_TURN}/retrieval_above_chance": 0.9 * now["signal"],
                f"{FIRST_TURN}/retrieval_accuracy": 0.1 + 0.9 * now["signal"],
                f"{FIRST_TURN}/conditional_entropy_est": now["entropy"],
            }
        )
    return rows


LOST = {"signal": (0.9, 0.0)}
SMALLER_RATE = {"train.lr": 0.00025}


@pytest.mark.parametrize(
    ("courses", "settings", "kind", "cause", "changes"),
    [
        (LOST, UNFILTERED, "template collapse", "38% of the groups have equal rewards", {"filter.strategy": "top_p"}),
        (LOST, {"filter": {"include_zero": True}}, "template collapse", "equal", {"filter.include_zero": False}),
        (LOST, {}, "template collapse", "outlasted", {"filter.value": 0.7, "algorithm.entropy_coef": 0.05}),
        (LOST | {"flat": 0, "dominance": 0.001}, UNFILTERED, "template collapse", "terms are weak", SMALLER_RATE),
        (
            LOST | {"dominance": 0.2},
            {"algorithm": {"entropy_coef": 0, "kl_coef": 1}},
            "template collapse",
            "train/dominance was 0.20",
            {"algorithm.kl_coef": 0.06},
        ),
        (
            LOST | {"entropy": (0.5, 3.5), "success": (0.6, 0), "dominance": (0.1, 0.9)},
            {"algorithm": {"entropy_coef": 0.1, "kl_coef": 0.01}},
            "exploding entropy",
            "train/dominance was 0.10",
            {"algorithm.entropy_coef": 0.014},
        ),
        (LOST | {"entropy": (0.5, 0.01)}, {}, "low-entropy collapse", "too large", SMALLER_RATE),
        (LOST | {"entropy": (0.5, 0.01), "dominance": 0.1}, {}, "low-entropy collapse", "works against", SMALLER_RATE),
        ({"entropy": (0.5, 0.8)}, UNFILTERED, "rising entropy", "equal rewards", {"filter.strategy": "top_p"}),
        ({"entropy": (0.5, 0.8), "clip": 0.3}, UNFILTERED, "rising entropy", "30% of a step's tokens", SMALLER_RATE),
        ({"success": (0.6, 0), "steps": 23}, UNFILTERED, "falling success", "few steps", {"train.lr": 0.0001}),
        ({"success": 0, "kept": 0}, {}, "stuck", "No episode succeeds", {}),
        ({"success": 0, "kept": 0, "invalid": 1}, {}, "stuck", "rollout.max_tokens", {}),
        ({"kept": (5, 0)}, {}, "stuck", "always ends the same way", {}),
        ({"success": (0.6, 1), "kept": (5, 0)}, {}, "solved", "nothing left to learn", {}),
        ({"signal": 0}, {}, "template collapse", "starting model", {}),
        ({"signal": 0, "entropy": 9}, {}, "exploding entropy", "starting model", {}),
    ],
)
def test_each_trouble_is_named_with_its_cause_and_its_remedy(courses, settings, kind, cause, changes):
    finding = finding_of(history(**courses), config(**settings))
    assert finding.kind == kind and cause in finding.cause
    assert finding.changes == changes
    assert not list(conflicts(config(**settings).overridden(finding.changes)))


def test_the_filter_is_no_remedy_where_it_cannot_be_turned_on():
    settings = UNFILTERED | {"algorithm": {"name": "ppo"}, "rollout": {"group_size": 1, "prompts": 16}}
    assert not any(key.startswith("filter") for key in finding_of(history(**LOST), config(**settings)).changes)


@pytest.mark.parametrize(
    "courses",
    [{}, {"entropy": (2.0, 0.3)}, {"entropy": (0.02, 0.1)}, {"entropy": (0.5, 1.0), "success": (0.3, 0.8)}],
    ids=["level", "sharpening", "nearly certain", "exploring with gain"],
)
def test_a_healthy_run_has_no_finding_at_its_end(courses):
    assert finding_of(history(**courses), config()) is None


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.95])
def test_noise_seldom_gives_a_warning(rate):
    """At worst each task is always or never solved, so that a step's success is that of 8 coins."""
    rng, warned = random.Random(0), 0
    for _ in range(30):
        health, falls = Health(), []
        for step in range(1, 201):
            success = sum(rng.random() < rate for _ in range(8)) / 8
            health.add({"step": step, "train/success": success, "rollout/groups_played": 8})
            falls.append(health.success_fall())
        warned += any(falls)
    assert warned <= 3


@pytest.mark.parametrize("courses", [{"success": (0.6, 0)}, {"entropy": (0.5, 2)}, {"success": (0.9, 0), "after": 1}])
def test_no_step_after_the_harm_is_sound_however_long_it_lasts(courses):
    health, after = Watch(3, history(steps=100, **courses)).health, courses.get("after", 20)
    assert after - 2 <= max(filter(health.is_sound, range(101))) <= after


def test_an_entropy_of_exactly_zero_is_one_reply():
    assert finding_of(history(25, entropy=(0.5, 0.0), success=(0.6, 0)), config()).kind == "low-entropy collapse"


@pytest.mark.parametrize(("settings", "changes"), [(UNFILTERED, {"filter.strategy": "top_p"}), ({}, SMALLER_RATE)])
def test_a_dominance_that_was_never_logged_is_not_taken_for_zero(settings, changes):
    rows = [{key: value for key, value in row.items() if key != "train/dominance"} for row in history(**LOST)]
    finding = finding_of(rows, config(**settings))
    assert finding.changes == changes and "0.000" not in finding.cause


@pytest.mark.parametrize("dominance", [0.02, 0.1])
def test_a_penalty_on_entropy_is_not_blamed_for_its_rise(dominance):
    finding = finding_of(history(entropy=(0.5, 1.5), dominance=dominance), config(algorithm={"entropy_coef": -0.1}))
    assert finding.changes == SMALLER_RATE and "weak" not in finding.cause


def test_a_task_at_chance_from_the_start_does_not_hide_the_loss_of_another():
    watch = Watch(3)
    for never, lost in zip(history(signal=0.0), history(**LOST), strict=True):
        row = {key: value for key, value in lost.items() if FIRST_TURN not in key}
        for task, own in (("never", never), ("lost", lost)):
            row |= {key.replace("/", f"/{task}/"): value for key, value in own.items() if FIRST_TURN in key}
        watch.alarm.add(row)
        watch.health.add(row | watch.alarm.metrics())
    assert watch.harm(config()) and 19 <= max(filter(watch.health.is_sound, range(41))) <= 21


def test_a_filter_that_drops_varied_groups_is_not_said_to_have_found_none():
    rows = [row | {"rollout/reward_variance": 1e-5} for row in history(kept=(5, 0))]
    finding = finding_of(rows, config(convention="ragen"))
    assert "though rewards vary" in finding.evidence and "convention" in finding.cause
