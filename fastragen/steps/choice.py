"""The kinds of step. A new one is added here."""

from fastragen.config.schema import Config
from fastragen.startup.preflight import Plan
from fastragen.steps.imitate.step import Imitate
from fastragen.steps.reinforce import Reinforce
from fastragen.steps.step import Step


def step_for(config: Config, plan: Plan) -> Step:
    return (Imitate if config.is_supervised else Reinforce)(config, plan)
