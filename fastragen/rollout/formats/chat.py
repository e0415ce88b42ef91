"""The model's own format: its chat template with nothing added, its markers for reasoning and its tool calls."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from fastragen.config.schema import RolloutConfig
from fastragen.data.messages import Message, Observation, as_messages, opening_messages
from fastragen.data.positions import tokens_to_reach
from fastragen.episode import ToolCall, Turn
from fastragen.errors import UserError
from fastragen.rollout.formats.protocol import Brief, Draft, Reply, Stage, Tokens
from fastragen.rollout.formats.reasoning import THINK_TAGS, markers_of, split_message
from fastragen.rollout.formats.template import QUESTION, REPLY, ChatTemplate, said, template_source
from fastragen.rollout.formats.tool_template import ToolTemplate
from fastragen.vision.processor import ImageProcessor

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these
_MENTIONS = ("\ufdd3", "\ufdd4")  # stand for the markers of reasoning in an answer, at which a template would split it


class ChatFormat:
    name = "chat"
    supplied_start = ""

    def __init__(self, tokenizer: Any, config: RolloutConfig, images: ImageProcessor | None = None) -> None:
        self.config = config
        self.markers = markers = markers_of(template_source(tokenizer))
        options = config.template if config.think else {"enable_thinking": False} | config.template
        self.template = template = ChatTemplate(tokenizer, options, [markers.opening, markers.closing], images)
        # As in TRL, think tags stay in the text, unless the tokenizer says how to parse a reply.
        self.keeps_reasoning_apart = markers != THINK_TAGS or bool(getattr(tokenizer, "response_template", None))

        plain = template.after_reply([said("user", "?")])
        last = template.after(REPLY, [said("user", "?"), said("assistant", REPLY)], opens_reply=False)
        # gpt-oss ends its last turn in a token of its own, and GLM ends a turn by opening the user's.
        self._end_of_turn = template.control_at_start(last) or template.control_at_start(plain) or tokenizer.eos_token
        self.end_tokens: frozenset[int] = frozenset()
        self._add_endings(self._end_of_turn, tokenizer.eos_token)

        whole = template.render([said("system", "?"), said("user", "?")]) + plain + last + (tokenizer.eos_token or "")
        whole += template.image_markup
        of_reasoning = "" if markers.has_parts else markers.opening + markers.closing
        self._turn_tokens = frozenset(token for _, token in template.controls_in(whole) if token not in of_reasoning)

        self.stages = [Stage(config.max_tokens)]
        if (budget := config.think_budget) is not None:
            self.stages = [Stage(budget, self._close_reasoning), Stage(config.max_tokens - budget)]
        self._check_reading()

    @cached_property
    def tools(self) -> ToolTemplate:
        """Made on first use, since a template that is never given tools need not know them."""
        tools = ToolTemplate(self.template, self.config.tool_syntax)
        self._add_endings(tools.end_of_calls)
        return tools

    def add_end_tokens(self, tokens: set[int]) -> None:
        self.end_tokens |= tokens

    def first_prompt(self, brief: Brief, observation: Observation) -> list[int]:
        messages = list(map(self._kept_whole, opening_messages(brief.instruction, observation)))
        schemas = _each_text(list(brief.tools), self.template.escape)
        tokens = self.template.encode(self.template.render(list(map(self._escaped, messages)), schemas))
        return self.template.with_images(tokens, observation)

    def next_prompt(self, last_token: int, observation: Observation) -> list[int]:
        return self.template.with_images(self._between(last_token, observation), observation)

    def _between(self, last_token: int, observation: Observation) -> list[int]:
        """Return the tokens from a reply's end to the next reply's start, without repeating its end token."""
        template = self.template
        messages = list(map(self._escaped, as_messages(observation)))
        are_results = messages[0]["role"] == "tool"
        text = self.tools.after_calls(messages) if are_results else template.after_reply(messages)
        ending = template.control_at_start(text)
        if last_token in self.end_tokens and ending is not None:
            rest = text.lstrip().removeprefix(ending)
            # Any end token can take the place of one that only ends a turn, but not of one that opens the next.
            only_ends = template.control_at_start(rest) not in (
                None,
                *(self.tools.syntax.markers if are_results else ()),
            )
            if template.control_ids[ending] == last_token or only_ends:
                return template.behind(ending, rest)
        return template.continuation(text)

    def is_complete(self, earlier: Tokens, sampled: Tokens) -> bool:
        return False

    def parse(self, prompt_end: Tokens, tokens: Tokens, brief: Brief) -> Reply:
        body = tokens[:-1] if tokens[-1] in self.end_tokens else tokens
        text = self.template.decode(body)
        span = self.markers.find(self.template.decode(prompt_end), text)
        rest = text if span is None else text[span.end :]  # a call inside the reasoning is only thought of
        regions = self.tools.syntax.regions(rest) if brief.tools else []
        calls = [self.tools.syntax.read(region[0], brief.tools) for region in regions]
        starts = [*(region.start() for region in regions), len(rest)]
        ends = [0, *(region.end() for region in regions)]
        outside_calls = "".join(rest[end:start] for end, start in zip(ends, starts, strict=True))
        content = re.sub(self.markers.framing, "", outside_calls).strip()
        start, end = self._in_tokens(body, text, self._unmarked(text, starts[0]) if span is None else span.inner)
        thought = None if span is None else text[span.inner].strip()
        return Reply(text, end, [] if calls else [content], start, thought, content, calls)

    def without_reasoning(self, prompt_end: Tokens, tokens: Tokens) -> str:
        text = self.template.decode(tokens)
        span = self.markers.find(self.template.decode(prompt_end), text)
        return text if span is None else text[span.end :].lstrip()

    def write(self, prompt_end: Tokens, draft: Draft) -> list[int]:
        markers = self.markers
        prompt = self.template.decode(prompt_end)
        can_reason = self.config.think and not markers.closed_by(prompt)
        reasoning = self._as_a_reply(draft.reasoning, markers.opening, markers.closing) if can_reason else ""
        text = self._as_last_message(draft, with_reasoning=bool(reasoning))
        if REPLY in text:
            text = text.replace(REPLY, reasoning.strip(), 1)
        elif reasoning:
            text = markers.opening + reasoning + markers.closing + markers.without_empty_start(text)
        if markers.closed_by(prompt):
            text = markers.without_empty_start(text)
        elif markers.opened_by(prompt):
            opened = prompt[prompt.rindex(markers.opening) :]
            if text.lstrip().startswith(markers.opening):
                text = text.lstrip().removeprefix(markers.opening).removeprefix(opened.removeprefix(markers.opening))
            else:
                text = markers.closing + markers.without_empty_start(text)
        text = text.replace(_MENTIONS[0], markers.opening).replace(_MENTIONS[1], markers.closing)
        return self.ended(self.template.continuation(text), has_calls=bool(draft.calls))

    def ended(self, tokens: list[int], has_calls: bool = False) -> list[int]:
        """Return a written reply up to its first end token, which is added if it has none."""
        for position, token in enumerate(tokens):
            if token in self.end_tokens:
                return tokens[: position + 1]
        ending = (self.tools.end_of_calls if has_calls else None) or self._end_of_turn
        if ending not in self.template.control_ids:
            raise UserError("Neither the chat template nor the tokenizer has a token that ends a reply.")
        return [*tokens, self.template.control_ids[ending]]

    def read_message(self, text: str) -> tuple[str, str]:
        return split_message(text, self.markers, self.markers.opened_by(self.template.generation_prompt))

    def explain_no_answers(self, turns: list[Turn], replies: list[list[int]]) -> str | None:
        if any(reply[-1] in self.end_tokens for reply in replies):
            return None
        return f"Every reply in this step was cut off. Raise rollout.max_tokens, which is {self.config.max_tokens}."

    def _check_reading(self) -> None:
        """Refuse a template that frames an answer in unknown markers, as the task would get those as part of it."""
        last = self.template.after(QUESTION, [said("user", QUESTION), said("assistant", REPLY)], opens_reply=False)
        header = self.markers.without_ending(self.template.generation_prompt).rstrip()
        before = self.markers.without_empty_start(last.partition(REPLY)[0].removeprefix(header))
        if last.startswith(header) and self.template.controls_in(re.sub(self.markers.framing, "", before)):
            raise UserError(
                f"The model's chat template puts {before!r:.100} before an answer, and rollout.format=chat does not "
                "know those markers. Set rollout.format=tags."
            )

    def _add_endings(self, *controls: str | None) -> None:
        self.end_tokens |= {self.template.control_ids[text] for text in controls if text in self.template.control_ids}

    def _kept_whole(self, message: Message) -> Message:
        """Mark a reply that only mentions the closing tag as having no reasoning.

        Templates such as Qwen3's would otherwise take what precedes the tag for the reasoning, and drop it.
        """
        text = message["content"]
        is_mention = (
            message["role"] == "assistant" and self.markers.closing in text and self.read_message(text)[1] == text
        )
        return {"reasoning_content": ""} | message if is_mention else message

    def _escaped(self, message: Message) -> Message:
        """Return a message whose control tokens are plain text where they must be.

        In a user's or a tool's message, all are. In a system or assistant message they stay real tokens, so that an
        example can show reasoning or a call, except for those that open or end a turn.
        """
        controls = self._turn_tokens if message["role"] in ("system", "developer", "assistant") else None
        return _each_text(message, lambda text: self.template.escape(text, controls))

    def _as_a_reply(self, text: str, *also_as_text: str) -> str:
        """Escape the tokens that would open or end a turn in a written reply. Other markers stay real tokens."""
        endings = {self.template.decode([token]) for token in self.end_tokens}
        controls = (self._turn_tokens | endings | set(also_as_text)) & self.template.control_ids.keys()
        return self.template.escape(text, frozenset(controls))

    def _as_last_message(self, draft: Draft, with_reasoning: bool) -> str:
        """Return what the template writes for a reply, behind the header. A stand-in takes the reasoning's place."""
        escape = self.template.escape
        calls = [ToolCall(escape(call.name), _each_text(call.arguments, escape)) for call in draft.calls]
        if len(calls) > 1 and not self.tools.takes_several_calls:
            raise UserError(f"The model's chat template writes one tool call in a turn, and this has {len(calls)}.")
        answer = self._as_a_reply("\n".join(draft.actions))
        answer = answer.replace(self.markers.opening, _MENTIONS[0]).replace(self.markers.closing, _MENTIONS[1])
        message = (self.tools.message(calls) if calls else {}) | said("assistant", answer)
        if with_reasoning:
            message |= dict.fromkeys(_REASONING_KEYS, REPLY)
        text = self.template.after(QUESTION, [said("user", QUESTION), message], opens_reply=False)
        header = self.markers.without_ending(self.template.generation_prompt)
        for start in (header, header.rstrip()):
            if text.startswith(start):
                return text.removeprefix(start)
        raise UserError(f"The model's chat template opens a reply with {header!r}, but writes one as {text!r:.200}.")

    def _close_reasoning(self, prompt_end: Tokens, reply: Tokens) -> list[int]:
        text = self.template.decode(reply)
        span = self.markers.find(self.template.decode(prompt_end), text)
        return [] if span is None or span.is_closed else self.template.continuation(self.markers.closing)

    def _unmarked(self, text: str, first_call: int) -> slice:
        """Return the reasoning of a reply without markers: all before the first call, less any channel's header."""
        header = re.match(self.markers.framing, text[:first_call])
        return slice(header.end() if header else 0, first_call)

    def _in_tokens(self, tokens: Tokens, text: str, characters: slice) -> tuple[int, int]:
        """Return the range of tokens that lie wholly within these characters. It is empty if they are blank."""
        if not text[characters].strip():
            return 0, 0
        start = tokens_to_reach(text[: characters.start], tokens, self.template.decode)
        end = len(tokens)
        if characters.stop < len(text):
            end = tokens_to_reach(text[: characters.stop + 1], tokens, self.template.decode) - 1
        return (start, end) if start < end else (0, 0)


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of nested lists and dicts, with every text in them changed."""
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
