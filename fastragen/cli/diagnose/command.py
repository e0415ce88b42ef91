"""The flags of `fastragen diagnose`, and the order of its work.

logs.py reads a rollout and tally.py goes through them all. rewards.py and information.py make the two halves of the
diagnosis, and summary.py puts it into words.
"""

import argparse
import json
import logging
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fastragen.cli.diagnose.logs import Fields, Options
from fastragen.collapse.alarm import EXPLODING, TEMPLATE
from fastragen.collapse.reasoning import TAGS
from fastragen.errors import UserError
from fastragen.startup.entry import without_transformers_bars

logger = logging.getLogger(__name__)

VERSION = 1  # of the JSON that is printed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rollouts", metavar="ROLLOUTS", help="a file or a folder: fastragen's, another trainer's, or chat messages")
    add("--model", metavar="NAME", help="the model that sampled them; without it, only rewards are examined")
    add("--json", action="store_true", help="print one JSON object")
    add("--step", metavar="N", help="only this step; or `all`, to measure MI over every step instead of the latest")
    add("--task", metavar="LABEL", help="only this task of a mixture")
    add("--turns", choices=("first", "all"), default="first", help="measure first turns, or a random turn of each")
    add("--prompts", type=int, default=16, metavar="N", help="the most groups to measure MI on (16)")
    add("--samples", type=int, default=128, metavar="N", help="the most reasonings to score (128)")
    add("--temperature", type=float, default=1.0, metavar="T", help="that they were sampled at (1)")
    add("--top-p", type=float, default=0.9, metavar="P", help="the filter's share of the variance (0.9)")
    add("--convention", choices=("paper", "ragen"), default="paper")
    add = parser.add_argument_group("fields, if they are not found; a.b reaches into an object").add_argument
    add("--prompt", metavar="FIELD")
    add("--reply", metavar="FIELD")
    add("--reward", action="append", default=[], metavar="FIELD[=WEIGHT]", help="repeat it for a sum")
    add("--group", metavar="FIELD", help="by default uid, group_id, or the prompt with any task id")
    add("--step-field", metavar="FIELD")
    add("--tags", nargs=2, default=TAGS, metavar=("OPEN", "CLOSE"), help="around the reasoning (<think> </think>)")


def run(arguments: argparse.Namespace) -> None:
    options = _options(arguments)

    from fastragen.cli.diagnose.summary import describe

    with nullcontext() if options.model is None else without_transformers_bars():
        result = diagnose(options)
    print(json.dumps(result | {"notes": arguments.notes}) if arguments.json else describe(result))


def diagnose(options: Options) -> dict[str, Any]:
    from fastragen.cli.diagnose.rewards import reward_picture
    from fastragen.cli.diagnose.tally import read_tally

    tally = read_tally(options)
    result: dict[str, Any] = {"version": VERSION, "format": ", ".join(tally.formats), "rollouts": tally.count}
    result |= {"steps": len(tally.steps), "missing_rewards": tally.unrewarded, "verdict": "not measured"}
    if tally.groups:
        result["reward_fields"] = list(tally.reward_fields)
        result |= reward_picture(tally.groups, options.top_p, options.convention)
    if options.model is not None:
        from fastragen.cli.diagnose.information import measure

        logger.warning(
            "MI is valid only if %s is the model that sampled these rollouts, before it was trained on them.",
            options.model,
        )
        chosen = tally.sampler.chosen()
        result |= {"measured_steps": sorted({rollout.step for rollout in chosen})} | measure(chosen, options)
    result |= _finding(options, max(tally.steps) if set(tally.formats) == {"fastragen"} else None)
    if result.get("regime") == TEMPLATE and result.get("finding", {}).get("kind") == EXPLODING:
        result["regime"] = EXPLODING  # one batch cannot show how far entropy has risen
    return result


def _finding(options: Options, step: int | None) -> dict[str, Any]:
    """If these are the rollouts of a fastragen run, return what its metrics say as of their last step."""
    from fastragen.collapse.diagnosis import finding_of
    from fastragen.run.reading import read_metrics
    from fastragen.run.resuming import read_stretches

    path = options.path.absolute()
    run = next((own for own in (path, *path.parents[:2]) if (own / "metrics.jsonl").is_file()), None)
    if step is None or run is None or not (run / "config.yaml").is_file():
        return {}
    config = [stretch.config for stretch in read_stretches(run) if stretch.first_step <= step][-1]
    if (finding := finding_of([row for row in read_metrics(run) if row["step"] <= step], config)) is None:
        return {}
    return {"finding": {"step": step, "advice": finding.advice} | finding._asdict()}


def _options(given: argparse.Namespace) -> Options:
    for holds, message in (
        (given.prompts >= 2 and given.samples >= 2, "--prompts and --samples must be 2 or more."),
        (0 < given.temperature < math.inf, "--temperature must be above 0."),
        (0 < given.top_p <= 1, "--top-p must be above 0 and at most 1."),
        (given.step in (None, "all") or given.step.isdecimal(), "--step takes a step's number, or `all`."),
        (all(given.tags), "--tags must not be empty."),
    ):
        if not holds:
            raise UserError(message)
    try:
        rewards = {name: float(weight or 1) for name, _, weight in (text.partition("=") for text in given.reward)}
    except ValueError:
        raise UserError("--reward takes a field's name, or a name and a weight, as in format=0.5.") from None
    if not all(map(math.isfinite, rewards.values())):
        raise UserError("A weight in --reward must be finite.")
    fields = Fields(given.prompt, given.reply, given.group, given.step_field, rewards, (given.tags[0], given.tags[1]))
    step = int(given.step) if given.step not in (None, "all") else given.step
    rest = {name: getattr(given, name) for name in ("task", "turns", "prompts", "samples", "temperature", "top_p")}
    return Options(Path(given.rollouts).expanduser(), given.model, fields, step, **rest, convention=given.convention)
