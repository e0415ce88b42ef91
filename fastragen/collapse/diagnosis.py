"""Say what is wrong with a run, what has probably caused it, and which keys to change."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fastragen.collapse.alarm import EXPLODING, LOW_ENTROPY, LOW_ENTROPY_COLLAPSE, Alarm, State, explodes
from fastragen.collapse.health import ENTROPY, RECENT, Health, Row
from fastragen.config.conflicts import conflicts
from fastragen.config.schema import Config

AT_RISK, RISING, FALLING, STUCK = "at risk of collapse", "rising entropy", "falling success", "stuck"
STUCK_STEPS = 5

# Of `train/dominance`. The study's filtered runs stay healthy at 0.02, and lose everything at 0.07.
_STRONG_PULL, _SAFE_PULL, _SOME_PULL = 0.05, 0.015, 0.01
_MANY_FLAT_GROUPS = 0.2
_MUCH_CLIPPING = 0.2
_SOLVED = 0.9
_TIGHT_TOP_P = 0.7

Changes = dict[str, Any]  # new values, by their dotted keys


class Finding(NamedTuple):
    kind: str
    evidence: str
    cause: str
    changes: Changes  # that should cure it. Without any, going back would not help.

    @property
    def advice(self) -> str:
        return self.cause + (f" Try {as_overrides(self.changes)}." if self.changes else "")

    def __str__(self) -> str:
        return f"{self.kind}. {self.evidence} {self.advice}"


class Watch:
    """The alarm, which reads MI, and the run's health at every step."""

    def __init__(self, window: int, history: Iterable[Row] = ()) -> None:
        history = list(history)
        self.alarm = Alarm(window, history)
        self.health = Health(history, lambda step: step in self.alarm.steps_with_a_loss)

    def finding(self, config: Config) -> Finding | None:
        """Return the gravest thing that is wrong as of the last row."""
        return self.harm(config) or self.standstill(config) or self._collapse_from_the_start()

    def harm(self, config: Config) -> Finding | None:
        """Return what the run has lost, or is about to."""
        health = self.health
        rise, fall = health.entropy_rise(), health.success_fall()
        evidence = []
        if lost := self.alarm.lost():
            task, state = lost
            kind = state.regime
            evidence.append(state.evidence(task))
        elif rise or fall:
            entropy = health.latest(ENTROPY)
            is_one_reply = entropy is not None and entropy < min(LOW_ENTROPY, health.entropy_when_sound / 4)
            kind = RISING if rise else LOW_ENTROPY_COLLAPSE if is_one_reply else FALLING
            kind = EXPLODING if rise and explodes(*rise) else kind
            if rise:
                evidence.append(f"Entropy has risen from {rise.before:.2f} to {rise.now:.2f} nats a token.")
        else:
            return None
        if fall:
            evidence.append(f"Success has fallen from {fall.before:.0%} to {fall.now:.0%}.")
        return Finding(kind, " ".join(evidence), *_cause_and_remedy(kind, health, config))

    def risk(self, config: Config) -> Finding | None:
        """Return the paper's mechanism if it is at work, which shows before anything is lost."""
        is_strong = self.health.median_when_sound("train/dominance") >= _STRONG_PULL
        if not is_strong or config.teacher.name is not None:  # the ratio leaves a teacher's gradient out
            return None
        return Finding(AT_RISK, "Nothing is lost yet.", *_cause_and_remedy(AT_RISK, self.health, config))

    def standstill(self, config: Config) -> Finding | None:
        """Return why the filter has kept nothing for many steps, if it has."""
        health = self.health
        if health.idle_steps < STUCK_STEPS or config.teacher.name is not None:  # a teacher trains every episode
            return None
        # Under screening, the variance is that of other episodes than the filter is given.
        if not config.filter.screen and health.median("rollout/reward_variance", STUCK_STEPS):
            evidence = f"The filter has kept nothing for {health.idle_steps} steps, though rewards vary within groups."
            cause = "Its settings leave those groups out. Check filter.metric, filter.skip and convention."
            return Finding(STUCK, evidence, cause, {})
        success, invalid = (health.median(f"train/{name}", STUCK_STEPS) or 0.0 for name in ("success", "invalid_turns"))
        if success >= _SOLVED:
            cause = "Nearly every episode succeeds, so there is nothing left to learn. Use harder tasks, or stop here."
        elif invalid > 0.5:
            cause = (
                f"{invalid:.0%} of the replies hold no valid answer. Read some with `fastragen show`, and then raise "
                "rollout.max_tokens, set rollout.think_budget, or begin with `fastragen sft`."
            )
        elif success < 0.01:
            cause = (
                "No episode succeeds. Check the reward with `fastragen play`, and then try easier tasks, a larger "
                "rollout.group_size, or a warm start with `fastragen sft`."
            )
        else:
            cause = (
                f"Success is at {success:.0%}, but each task always ends the same way. Raise rollout.temperature or "
                "rollout.group_size."
            )
        ranked = f"the reward {config.filter.reward}" if config.filter.reward else "the rewards"
        evidence = f"The filter has kept nothing for {health.idle_steps} steps, as {ranked} did not vary in any group."
        return Finding("solved" if success >= _SOLVED else STUCK, evidence, cause, {})

    def _collapse_from_the_start(self) -> Finding | None:
        latest: list[tuple[str, State]] = [(task, found[-1]) for task, found in self.alarm.states().items() if found]
        for task, state in latest:
            if state.collapsed:
                cause = (
                    "It was so from the first measurements, so it probably comes from the starting model. A warm start "
                    "with `fastragen sft`, on reasoning that refers to its prompt, can give the model some."
                )
                return Finding(state.regime, state.evidence(task), cause, {})
        return None


def finding_of(history: Iterable[Row], config: Config) -> Finding | None:
    """Judge a whole run at once."""
    return None if config.is_supervised else Watch(config.collapse.window, history).finding(config)


def _cause_and_remedy(kind: str, health: Health, config: Config) -> tuple[str, Changes]:
    """Judge by the steps before the harm, since a ruined model's figures would suggest every cause."""
    algorithm = config.algorithm
    pull = health.median_when_sound("train/dominance")
    flat = health.median_when_sound("rollout/zero_variance_groups") / config.rollout.prompts
    clipped = max((row.get("train/clip_fraction") or 0 for row in health.rows), default=0)
    is_sudden = health.success_fall() is not None and health.steps_since_sound <= RECENT + 1
    is_measured = health.has_logged("train/dominance")  # by neither older runs, nor steps without an update
    has_terms = pull if is_measured else algorithm.entropy_coef or algorithm.kl_coef
    filtering = _filtering(config) if flat >= _MANY_FLAT_GROUPS and has_terms else {}
    movers = "the critic's errors and the" if algorithm.traits.has_critic else "the"
    unfiltered = (
        f"{flat:.0%} of the groups have equal rewards, and are trained on all the same, so only {movers} entropy and "
        "KL terms move them."
    )

    def weakened(factor: float) -> Changes:
        keys = ["entropy_coef", "kl_coef"]
        if kind in (RISING, EXPLODING):  # which a penalty on entropy cannot have caused
            keys = ["entropy_coef"] if algorithm.entropy_coef > 0 else ["kl_coef"]
        elif kind == LOW_ENTROPY_COLLAPSE and algorithm.entropy_coef > 0:  # nor a bonus this
            keys = ["kl_coef"]
        return {f"algorithm.{key}": _scaled(value, factor) for key in keys if (value := getattr(algorithm, key))}

    if pull >= _STRONG_PULL and weakened(1):
        cause = f"The entropy and KL terms are strong beside the task's gradient: train/dominance was {pull:.2f}."
        factor = max(_SAFE_PULL / pull * (1 - pull), 0.05)
        return f"{unfiltered} {cause}" if filtering else cause, filtering | weakened(factor)
    if clipped > _MUCH_CLIPPING or (is_sudden and not filtering) or (is_sudden and health.is_ruined):
        sign = f"{clipped:.0%} of a step's tokens were clipped" if clipped > _MUCH_CLIPPING else "it took few steps"
        rate = _scaled(config.train.lr, 0.1 if health.is_ruined else 0.25)
        return f"The updates are too large: {sign}.", {"train.lr": rate}
    if filtering:
        return unfiltered, filtering
    if pull >= _SOME_PULL and weakened(1) and kind not in (FALLING, LOW_ENTROPY_COLLAPSE):
        is_loose = config.filter.strategy == "top_p" and config.filter.value > _TIGHT_TOP_P
        cause = f"The entropy and KL terms have outlasted the task's gradient: train/dominance was {pull:.2f}."
        return cause, ({"filter.value": _TIGHT_TOP_P} if is_loose else {}) | weakened(0.5)
    if not is_measured:
        sign = "No train/dominance was logged by which to judge the entropy and KL terms, but"
    elif pull >= _SOME_PULL and not weakened(1):
        sign = "The entropy term works against this, so"
    else:
        sign = f"The loss's entropy and KL terms are weak (train/dominance was {pull:.3f}), so"
    return f"{sign} the updates are probably too large.", {"train.lr": _scaled(config.train.lr, 0.25)}


def _filtering(config: Config) -> Changes:
    """Return the changes that would leave out groups of equal rewards, if those are trained on and need not be."""
    options = config.filter
    is_by_variance = options.strategy != "none" and options.metric == "reward_variance" and options.keep == "largest"
    if is_by_variance and not options.include_zero:
        return {}
    wanted = {"strategy": "top_p", "value": 0.9, "metric": "reward_variance", "keep": "largest", "skip": 0.0}
    wanted |= {"mass": "linear", "include_zero": False, "soft_weights": False}
    changes = {f"filter.{key}": value for key, value in wanted.items() if getattr(options, key) != value}
    is_dropped_anyway = config.algorithm.traits.resamples
    return {} if is_dropped_anyway or any(conflicts(config.overridden(changes))) else changes


def _scaled(value: float, factor: float) -> float:
    return float(f"{value * factor:.2g}")


def as_overrides(changes: Changes) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
