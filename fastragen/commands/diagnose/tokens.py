"""Turn logged text back into the token ids that the model saw."""

import json
import logging
import re
from copy import deepcopy
from functools import partial
from typing import Any

from jinja2 import TemplateError

from fastragen.collapse.reasoning import is_opened, split_reasoning, with_openings
from fastragen.commands.diagnose.formats import Exchange
from fastragen.data.messages import Messages
from fastragen.errors import UserError, first_line
from fastragen.rollout.formats.encoder import encode_continuation

logger = logging.getLogger(__name__)

_SLOT = "XXSLOTXX"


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
