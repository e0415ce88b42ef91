"""The MI half of a diagnosis: the collapse metrics, their intervals and a verdict."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastragen.collapse import alarm
from fastragen.collapse.meter import Meter, grouped_sample
from fastragen.collapse.metrics import collapse_metrics
from fastragen.commands.diagnose.formats import Rollout
from fastragen.commands.diagnose.options import Options
from fastragen.commands.diagnose.tokens import tokenize
from fastragen.config import VisionConfig
from fastragen.config.loading import load_saved_config
from fastragen.data.patches import images_in
from fastragen.errors import ModelError, UserError
from fastragen.model.probe import decoder_for
from fastragen.model.scoring import Scorer, context_of, cross_score
from fastragen.model.vision.encoder import ImageEncoder
from fastragen.model.vision.processor import ImageProcessor
from fastragen.run.out_of_memory import explaining_out_of_memory
from fastragen.startup.machine import GIB
from fastragen.startup.preflight import choose_dtype
from fastragen.startup.trained import base_of, inherited_image_options, load_trained

logger = logging.getLogger(__name__)

_RESAMPLES = 500
_FEWEST_REASONINGS = 8
_CLEAR_SIGNAL = 0.5


def measure(rollouts: list[Rollout], options: Options) -> dict[str, Any]:
    model, tokenizer = _load(str(options.model))
    rng = random.Random(0)
    context = context_of(model)
    if options.turns == "all":  # each is a column of its own
        rollouts = rng.sample(rollouts, min(len(rollouts), options.samples))
    exchanges = [rng.choice(r.exchanges) if options.turns == "all" else r.exchanges[0] for r in rollouts]
    prompts, reasonings = tokenize(exchanges, tokenizer, options.fields.tags)
    fitting = [row for row, prompt in enumerate(prompts) if context is None or len(prompt) < context]
    if len(fitting) < len(prompts):
        logger.warning(
            "%d prompts fill the model's context of %d, and are left out.", len(prompts) - len(fitting), context
        )
    empty = sum(not reasonings[row] for row in fitting)
    if empty == len(fitting):
        logger.warning("No reply has any reasoning that can be scored, so MI cannot be measured.")
        return {"empty_reasoning": empty}
    if 2 * empty > len(fitting):
        logger.warning("%d of %d replies have no reasoning. The verdict is on the others alone.", empty, len(fitting))
    groups = [(rollouts[row].step, rollouts[row].group) for row in fitting]
    prompts = [prompts[row] for row in fitting]
    reasonings = [reasonings[row] for row in fitting]
    sample = grouped_sample(groups, prompts, reasonings, options.samples, rng)
    if len({sample.prompts[column].tobytes() for column in sample.source}) < 2:
        later = options.turns == "first" and any(len(rollout.exchanges) > 1 for rollout in rollouts)
        logger.warning(
            "The reasonings all come from a single prompt, and MI needs at least two.%s",
            " Try --turns all." if later else "",
        )
        return {"empty_reasoning": empty}
    score = _scoring(model, tokenizer, prompts, options)
    with explaining_out_of_memory("diagnose"):
        values, matrix = Meter(score, options.samples, options.convention, context).score(alarm.FIRST_TURN, sample)
    if values["clipped_reasoning"]:
        logger.warning("%d reasonings are cut short, to fit in the model's context.", values["clipped_reasoning"])
    values |= {"empty_reasoning": empty, "prompts": len(set(matrix["prompt_ids"])), "signal": alarm.signal(values)}
    intervals = _bootstrap(matrix, rng)
    return values | {"intervals": intervals} | _verdict(values, *intervals["signal"])


def _scoring(model: Any, tokenizer: Any, prompts: list[list[int]], options: Options) -> Callable[..., torch.Tensor]:
    """Return the function that scores a matrix. Images are processed as their run's config says."""
    if not (shown := [image for prompt in prompts for _, image in images_in(prompt)]):
        return partial(cross_score, model, temperature=options.temperature)
    folders = Path(str(shown[0].picture.source)).parents[1:3]  # an evaluation's, or a run's
    found = [load_saved_config(folder / "config.yaml") for folder in folders if (folder / "config.yaml").is_file()]
    vision = found[0].vision if found else VisionConfig()
    name = str(options.model)
    processor = ImageProcessor(base_of(name), model.config, tokenizer, vision, inherited_image_options(name, tokenizer))
    processor.require("The rollouts have images")
    decoder = decoder_for(model)
    encoder = ImageEncoder(lambda: model, processor, decoder.device, int(vision.cache_gib * GIB))
    return Scorer(decoder, 4096, options.temperature, encoder=encoder).cross_score


def _load(name: str) -> tuple[Any, Any]:
    try:
        model, tokenizer = load_trained(name)
    except ModelError as error:
        raise UserError(f"--model: {error.problem}") from error
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for parameter in model.parameters():  # not the buffers: rotary frequencies must stay in fp32
        parameter.data = parameter.data.to(choose_dtype("auto", device))
    return model.to(device), tokenizer


def _bootstrap(matrix: dict[str, Any], rng: random.Random) -> dict[str, list[float]]:
    """95% intervals. Prompts are resampled, and then their reasonings, since those of one prompt are alike."""
    scores, source, lengths = (np.array(matrix[name]) for name in ("scores", "source", "lengths"))
    by_prompt = defaultdict(list)
    for row, column in enumerate(source):
        by_prompt[matrix["prompt_ids"][column]].append(row)
    draws = []
    for _ in range(_RESAMPLES):
        prompts = rng.choices(list(by_prompt.values()), k=len(by_prompt))
        rows = [row for own in prompts for row in rng.choices(own, k=len(own))]
        draw = collapse_metrics(scores[rows], source[rows], lengths[rows], matrix["prompt_ids"], matrix["convention"])
        draws.append(draw | {"signal": alarm.signal(draw)})
    return {key: np.percentile([draw[key] for draw in draws], [2.5, 97.5]).tolist() for key in draws[0]}


def _verdict(values: dict[str, float], low: float, high: float) -> dict[str, str]:
    healthy = values["signal"] >= alarm.NEAR_CHANCE and low > 0
    collapsed = values["signal"] < alarm.NEAR_CHANCE and high < _CLEAR_SIGNAL
    if values["samples"] < _FEWEST_REASONINGS or not (healthy or collapsed):
        return {"verdict": "inconclusive"}
    regime = alarm.regime(collapsed, values["conditional_entropy_est"] < alarm.LOW_ENTROPY)
    return {"verdict": "collapse" if collapsed else "healthy", "regime": regime}
