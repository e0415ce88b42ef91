"""The MI half of a diagnosis: logged text as token ids, the collapse metrics, their intervals and a verdict."""

import json
import logging
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError

from fastragen.cli.diagnose.logs import Exchange, Options, Rollout
from fastragen.collapse import alarm
from fastragen.collapse.meter import Meter, grouped_sample
from fastragen.collapse.metrics import collapse_metrics
from fastragen.collapse.reasoning import is_opened, split_reasoning, with_openings
from fastragen.config.loading import load_saved_config
from fastragen.config.schema import VisionConfig
from fastragen.data.images.patches import images_in
from fastragen.data.messages import Messages
from fastragen.errors import ModelError, UserError, first_line
from fastragen.model.hf.probe import decoder_for
from fastragen.model.scoring import Scorer, context_of, cross_score
from fastragen.rollout.formats.template import encode_continuation
from fastragen.run.out_of_memory import explaining_out_of_memory
from fastragen.startup.machine import GIB
from fastragen.startup.preflight import choose_dtype
from fastragen.startup.trained import base_of, inherited_image_options, load_trained
from fastragen.vision.encoder import ImageEncoder
from fastragen.vision.processor import ImageProcessor

logger = logging.getLogger(__name__)


_SLOT = "XXSLOTXX"

_RESAMPLES = 500
_FEWEST_REASONINGS = 8
_CLEAR_SIGNAL = 0.5


def measure(rollouts: list[Rollout], options: Options) -> dict[str, Any]:
    """Return the collapse metrics of these rollouts under `--model`, with their intervals and a verdict."""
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
    return values | {"intervals": intervals} | _verdict(values, len(tokenizer), *intervals["signal"])


def tokenize(exchanges: list[Exchange], tokenizer: Any, tags: tuple[str, str]) -> tuple[list, list]:
    """Return the token ids of each exchange's prompt and reasoning."""
    if all(isinstance(exchange.reply, list) for exchange in exchanges):
        for exchange in exchanges:
            reasoning = tokenizer.backend_tokenizer.decode([*exchange.opening, *exchange.reply], False)
            if not exchange.text.startswith(reasoning.rstrip("\ufffd")):
                raise UserError("--model has another tokenizer than the model that sampled these rollouts.")
        sampled: list[Any] = [exchange.prompt for exchange in exchanges]
        openings = [exchange.opening if exchange.reply else None for exchange in exchanges]
        return with_openings(sampled, openings, [""] * len(sampled)), [exchange.reply for exchange in exchanges]
    if any(isinstance(exchange.reply, list) for exchange in exchanges):
        raise UserError("These files mix fastragen's rollouts with another trainer's. Diagnose them separately.")
    stripped = _stripped_templates(tokenizer)
    prompts = [_prompt(exchange, tokenizer, stripped) for exchange in exchanges]
    texts = [str(exchange.reply) for exchange in exchanges]
    opened = [is_opened(prompt, tokenizer.decode, tags) for prompt in prompts]
    have_reasoning = [
        text.lstrip().startswith(tags[0]) or (is_open and tags[1] in text)
        for text, is_open in zip(texts, opened, strict=True)
    ]
    if 2 * sum(have_reasoning) < len(texts):  # then whole replies count
        texts = [
            _written_calls(exchange, tokenizer, tags) if exchange.calls and not text.strip() else text
            for exchange, text in zip(exchanges, texts, strict=True)
        ]
    # A message may hold the opening tag although its template ends the prompt with it. The model saw it once.
    texts = [text.removeprefix(tags[0]) if is_open else text for text, is_open in zip(texts, opened, strict=True)]
    replies = [encode_continuation(lambda text: _encode(text, tokenizer), text) for text in texts]
    opening, reasonings, tagged = split_reasoning(prompts, replies, tokenizer.decode, tags)
    if not tagged:
        logger.warning(
            "Most replies do not open with %s…%s, so the whole reply counts as reasoning. An answer alone can give its "
            "prompt away, which flatters MI. --tags names other tags.",
            *tags,
        )
    return [prompt + opening for prompt in prompts], reasonings


def _written_calls(exchange: Exchange, tokenizer: Any, tags: tuple[str, str]) -> str:
    """Return a reply's tool calls as the chat template writes them, or as JSON if it cannot write them."""
    functions = [call["function"] for call in exchange.calls or ()]
    as_json = "\n".join(json.dumps(function, ensure_ascii=False, default=str) for function in functions)
    prompt: Any = exchange.prompt
    if isinstance(prompt, str):
        return as_json
    before = _render(prompt, tokenizer, exchange.tools)
    reply = {"role": "assistant", "content": "", "tool_calls": exchange.calls}
    try:
        after = _render([*prompt, reply], tokenizer, exchange.tools, opens_reply=False)
    except UserError:  # Llama 3's, for one, refuses several calls in one message
        return as_json
    # A thinking model's template puts an empty reasoning first, which would be scored in place of the calls.
    empty = rf"^\s*(?:{re.escape(tags[0])}\s*)?{re.escape(tags[1])}"
    written = re.sub(empty, "", after.removeprefix(before)).strip().removesuffix(tokenizer.eos_token or "")
    return written if after.startswith(before) and functions[0]["name"] in written else as_json


def _prompt(exchange: Exchange, tokenizer: Any, stripped: dict[tuple[str, ...], re.Pattern]) -> list[int]:
    prompt: Any = exchange.prompt
    if not isinstance(prompt, str):
        return _encode(_render(prompt, tokenizer, exchange.tools), tokenizer)
    for roles, pattern in stripped.items():
        if found := pattern.fullmatch(prompt):
            messages = [{"role": role, "content": text} for role, text in zip(roles, found.groups(), strict=False)]
            return _encode(_render(messages, tokenizer) + found.groups()[-1], tokenizer)
    has_start = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
    if not (tokens := _encode(prompt, tokenizer, add_special_tokens=not has_start)):
        raise UserError("A rollout has an empty prompt, behind which nothing can be scored.")
    return tokens


def _stripped_templates(tokenizer: Any) -> dict[tuple[str, ...], re.Pattern]:
    """What a chat prompt looks like without its special tokens, as verl logs it."""
    patterns: dict[tuple[str, ...], re.Pattern] = {}
    for roles in (("system", "user"), ("user",)) if tokenizer.chat_template else ():
        try:
            text = _render([{"role": role, "content": _SLOT} for role in roles], tokenizer)
        except UserError:  # it has no system role
            continue
        parts = tokenizer.decode(_encode(text, tokenizer), skip_special_tokens=True).split(_SLOT)
        if len(parts) == len(roles) + 1 and parts[0].strip() and parts[-1].strip():
            patterns[roles] = re.compile("(.*?)".join(map(re.escape, parts)) + "(.*)", re.S)
    return patterns


def _render(messages: Messages, tokenizer: Any, tools: list | None = None, opens_reply: bool = True) -> str:
    if not tokenizer.chat_template:
        raise UserError("The rollouts are chat messages, but --model has no chat template.")
    render = partial(tokenizer.apply_chat_template, tools=tools, tokenize=False, add_generation_prompt=opens_reply)
    try:
        try:
            return render(messages)
        except TypeError:  # some templates, such as DeepSeek's, join a call's arguments to a string
            return render(_with_arguments_as_text(messages))
    except (TemplateError, TypeError) as error:
        raise UserError(f"The model's chat template refuses a rollout's messages: {first_line(error)}") from error


def _with_arguments_as_text(messages: Messages) -> Messages:
    messages = deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


def _encode(text: str, tokenizer: Any, add_special_tokens: bool = False) -> list[int]:
    return tokenizer.encode(
        text.encode(errors="replace").decode(), add_special_tokens=add_special_tokens, verbose=False
    )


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


def _verdict(values: dict[str, float], vocabulary: int, low: float, high: float) -> dict[str, str]:
    healthy = values["signal"] >= alarm.NEAR_CHANCE and low > 0
    collapsed = values["signal"] < alarm.NEAR_CHANCE and high < _CLEAR_SIGNAL
    if values["samples"] < _FEWEST_REASONINGS or not (healthy or collapsed):
        return {"verdict": "inconclusive"}
    is_noise = alarm.least_entropy(values) > min(alarm.NOISE, math.log(vocabulary) / 2)
    regime = alarm.regime(collapsed, values["conditional_entropy_est"] < alarm.LOW_ENTROPY, is_noise)
    return {"verdict": "collapse" if collapsed else "healthy", "regime": regime}
