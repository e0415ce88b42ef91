"""The reply format `<think>…</think><answer>a || b</answer>`, in which the prompt supplies the first tag."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

from fastragen.config.schema import RolloutConfig
from fastragen.data.images.pictures import Illustrated
from fastragen.data.messages import Observation, as_messages, opening_messages
from fastragen.data.positions import tokens_to_reach
from fastragen.episode import Turn
from fastragen.errors import UserError
from fastragen.rollout.formats.protocol import Brief, Draft, Reply, Stage, Tokens
from fastragen.rollout.formats.reasoning import THINK_TAGS, split_message
from fastragen.rollout.formats.template import QUESTION, REPLY, ChatTemplate, said
from fastragen.vision.processor import ImageProcessor

THINK = "<think>"
END_THINK = "</think>"
ANSWER = "<answer>"
END_ANSWER = "</answer>"
TAGS = (THINK, END_THINK, ANSWER, END_ANSWER)

_EMPTY_REASONING = re.compile(rf"({THINK}\s*)?{END_THINK}\s*$")

SEPARATOR = "||"

# The closing tag has 9 characters, and so at most that many tokens with text.
_TAIL_TOKENS = 16

# A tag between backticks is only spoken of, and so is an answer's that stands in a sentence and is never closed.
_ANSWER = re.compile(r"(?<!`)<answer>(.*?)</answer>|(?<![ `])<answer>(.*)", re.S)


class TagFormat:
    name = "tags"
    keeps_reasoning_apart = False

    def __init__(self, template: "TagTemplate", config: RolloutConfig) -> None:
        """Work out a reply's stages from the config. `template` comes from `tag_template`."""
        self.template = template
        self.think = config.think
        self.supplied_start = THINK if config.think else ANSWER
        self.end_tokens = template.end_tokens
        self.closes_answers = not config.think or config.think_budget is not None
        self._opening = "" if config.think else END_THINK + ANSWER  # what the prompt has done for the reply
        self._may_end_a_tag = cache(lambda token: END_ANSWER[-1] in template.decode([token]))
        open_answer = partial(self._missing_tokens, to_open_answer)
        close_answer = partial(self._missing_tokens, to_close_answer)
        if not config.think:
            self.stages = [Stage(config.max_tokens, close_answer)]
        elif config.think_budget is None:
            self.stages = [Stage(config.max_tokens)]
        else:  # a reply that is cut off gets its answer opened for it, and then closed
            answer_budget = config.max_tokens - config.think_budget
            self.stages = [Stage(config.think_budget, open_answer), Stage(answer_budget, close_answer)]

    def add_end_tokens(self, tokens: set[int]) -> None:
        self.end_tokens = self.template.end_tokens = self.end_tokens | tokens

    def first_prompt(self, brief: Brief, observation: Observation) -> list[int]:
        tokens = self.template.opening(*opening_texts(brief, observation, self.think))
        return self.template.with_images(tokens, observation)

    def next_prompt(self, last_token: int, observation: Observation) -> list[int]:
        return self.template.with_images(self.template.between(last_token, only_text(observation)), observation)

    def is_complete(self, earlier: Tokens, sampled: Tokens) -> bool:
        if not self._may_end_a_tag(sampled[-1]):  # this runs for every token, and decoding is slow
            return False
        tail = [*earlier[-_TAIL_TOKENS:], *sampled[-_TAIL_TOKENS:]][-_TAIL_TOKENS:]
        if END_ANSWER not in self.template.decode(tail):
            return False
        # The reasoning may mention the tags, so only the one that closes the answer counts.
        return _answer_in(self._opening + self.template.decode([*earlier, *sampled])) is not None

    def parse(self, prompt_end: Tokens, tokens: Tokens, brief: Brief) -> Reply:
        body = tokens[:-1] if tokens[-1] in self.end_tokens else tokens
        text = self.template.decode(body)
        # An answer that is cut off gets closed, so one that the model ends by itself must count too.
        closing = to_close_answer(text) if self.closes_answers else ""
        actions = parse_actions(self._opening + text + closing, brief.max_actions)
        return Reply(text, reasoning_length(body, self.template.decode) if self.think else 0, actions)

    def write(self, prompt_end: Tokens, draft: Draft) -> list[int]:
        opening = draft.reasoning + END_THINK + ANSWER if self.think else ""
        return self.template.reply(opening + f" {SEPARATOR} ".join(draft.actions) + END_ANSWER)

    def read_message(self, text: str) -> tuple[str, str]:
        """Without answer tags, all that follows the reasoning is the answer. With them, the reasoning needs no tags."""
        reasoning, rest = split_message(text, THINK_TAGS, prompt_opens_it=True)
        is_closed = bool(rest) and rest != text
        if tagged := _ANSWER.search(searched := rest or reasoning):
            return reasoning if is_closed else searched[: tagged.start()], (tagged[1] or tagged[2] or "").strip()
        return reasoning, rest.strip().removeprefix(ANSWER).removesuffix(END_ANSWER).strip()

    def explain_no_answers(self, turns: list[Turn], replies: list[list[int]]) -> str | None:
        if any(turn.actions for turn in turns):
            return None
        summary = "No reply in this step held an answer, so the task was never given one."
        return f"{summary} {self._likely_cause(replies)}"

    def _likely_cause(self, replies: list[list[int]]) -> str:
        cut_off = sum(reply[-1] not in self.end_tokens and not self.is_complete((), reply) for reply in replies)
        if 2 * cut_off > len(replies):
            return (
                f"{cut_off} of the {len(replies)} replies were cut off before their answer ended. Raise "
                "rollout.max_tokens, or set rollout.think_budget, at which the answer is opened for the model."
            )
        form = f"{END_THINK}{ANSWER}…{END_ANSWER}" if self.think else "any text"
        return (
            f"The model ends its replies without {form}, as in {self.template.decode(replies[0][-40:])!r}. Take an "
            "instruction-tuned model, or set a rollout.think_budget that its reasoning reaches."
        )

    def _missing_tokens(self, missing_text: Callable[[str], str], prompt_end: Tokens, reply: Tokens) -> list[int]:
        return self.template.continuation(missing_text(self.template.decode(reply)))


def tag_template(
    tokenizer: Any,
    end_tokens: Iterable[int] = (),
    think: bool = True,
    options: Mapping[str, Any] | None = None,
    images: ImageProcessor | None = None,
) -> "TagTemplate":
    """Return the template whose prompts end in <think>, or in <answer> if there is to be no reasoning."""
    options = dict(options or {})
    if not think:
        return TagTemplate(tokenizer, end_tokens, {"enable_thinking": False} | options, think, images)
    template = TagTemplate(tokenizer, end_tokens, options, think, images)
    # Only if it is needed: in a template with other markers, it would ask for reasoning in those.
    if END_THINK in template.generation_prompt:
        return TagTemplate(tokenizer, end_tokens, {"enable_thinking": True} | options, think, images)
    return template


class TagTemplate(ChatTemplate):
    def __init__(
        self,
        tokenizer: Any,
        end_tokens: Iterable[int],
        options: Mapping[str, Any],
        think: bool,
        images: ImageProcessor | None,
    ) -> None:
        super().__init__(tokenizer, options, TAGS, images)
        open_reply = _open_reasoning if think else _open_answer
        ending = open_reply(self.generation_prompt, self._rest_of_header())
        self._unwanted_ending, self._wanted_ending = _without_common_start(self.generation_prompt, ending)
        # A model's config does not always list the template's end-of-turn token.
        end_of_turn = self.control_at_start(self.after_reply([said("user", "?")]))
        candidates = *end_tokens, tokenizer.eos_token_id, self.control_ids.get(end_of_turn or "")
        self.end_tokens = frozenset(token for token in candidates if token is not None)

    def opening(self, instruction: str, observation: str) -> list[int]:
        """The first prompt, up to where the model takes over."""
        messages = [said("system", self.escape(instruction)), said("user", self.escape(observation))]
        return self.encode(self._with_reply_opened(self.render(messages)))

    def between(self, last_token: int, observation: str) -> list[int]:
        """What follows a reply that ended in `last_token`: the end of its turn, then the next prompt."""
        text = self._with_reply_opened(self.after_reply([said("user", self.escape(observation))]))
        ending = self.decode([last_token]) if last_token in self.end_tokens else ""
        if ending and text.lstrip().startswith(ending):
            return self.behind(ending, text.lstrip().removeprefix(ending))
        return self.continuation(text)

    def reply(self, text: str) -> list[int]:
        """Encode a reply that someone wrote. The tags in it count, and other control tokens stay text."""
        parts = re.split(f"({'|'.join(TAGS)})", text)
        return self.continuation("".join(part if part in TAGS else self.escape(part) for part in parts))

    def _with_reply_opened(self, prompt: str) -> str:
        return prompt.removesuffix(self._unwanted_ending) + self._wanted_ending

    def _rest_of_header(self) -> str:
        """What the template puts between its generation prompt and an assistant's text, such as a channel's name."""
        messages = [said("user", QUESTION), said("assistant", REPLY), said("user", "?")]
        header = self.after(QUESTION, messages).partition(REPLY)[0]
        return header.removeprefix(self.generation_prompt) if header.startswith(self.generation_prompt) else ""


def opening_texts(brief: Brief, observation: Observation, think: bool) -> tuple[str, str]:
    """Return the system's message and the user's that open a conversation."""
    messages = opening_messages(brief.instruction, observation)
    instruction = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
    if isinstance(instruction, Illustrated):
        raise UserError("With rollout.format=tags, a system message cannot hold an image. Set rollout.format=chat.")
    return system_prompt(instruction, brief.max_actions, think), only_text(messages)


def system_prompt(instruction: str, max_actions: int, think: bool = True) -> str:
    """The task's instruction, followed by a description of this format."""
    reasoning = f"{THINK}your reasoning{END_THINK}" if think else ""
    form = f"Reply as {reasoning}{ANSWER}your answer{END_ANSWER}."
    if max_actions > 1:
        form += f" An answer may hold up to {max_actions} actions, separated by {SEPARATOR}."
    if instruction.rstrip().endswith(form):  # as in chat messages that were written for this format
        return instruction.strip()
    return f"{instruction}\n{form}".strip()


def parse_actions(reply: str, max_actions: int) -> list[str]:
    """Return the actions in a reply's answer. With one action a turn it is not split, so may hold the separator."""
    answer = _answer_in(reply)
    if answer is None:
        return []
    parts = answer.split(SEPARATOR) if max_actions > 1 else [answer]
    return [part.strip() for part in parts if part.strip()][:max_actions]


def up_to_its_end(reply: str) -> str:
    """Return a reply without any text behind its answer, where sampling would have stopped."""
    behind = reply.partition(END_THINK)[2].partition(ANSWER)[2].partition(END_ANSWER)[2]
    return reply.removesuffix(behind)


def to_open_answer(reply: str) -> str:
    """The text that takes a cut-off reply into its answer."""
    if END_THINK not in reply:
        return _rest_of(END_THINK, reply) + ANSWER
    return "" if ANSWER in reply.partition(END_THINK)[2] else _rest_of(ANSWER, reply)


def to_close_answer(reply: str) -> str:
    """The text that ends a cut-off answer."""
    return _rest_of(END_ANSWER, reply)


def reasoning_length(tokens: Tokens, decode: Callable[[Tokens], str]) -> int:
    """How many tokens come wholly before the reasoning's end. A tag may span tokens, and share one with its text."""
    reply = decode(tokens)
    for tag in (END_THINK, ANSWER):
        if tag in reply:
            return tokens_to_reach(reply[: reply.index(tag) + 1], tokens, decode) - 1
    return len(tokens)


def _answer_in(reply: str) -> str | None:
    """The text between the first answer tags after the reasoning, or None if they are not both there."""
    answer, closed, _ = reply.partition(END_THINK)[2].partition(ANSWER)[2].partition(END_ANSWER)
    return answer if closed else None


def _rest_of(tag: str, text: str) -> str:
    """The tag, less any start of it that `text` already ends in."""
    written = max(length for length in range(len(tag)) if text.endswith(tag[:length]))
    return tag[written:]


def only_text(observation: Observation) -> str:
    messages = as_messages(observation)
    if [message["role"] for message in messages] != ["user"]:
        raise UserError(
            "With rollout.format=tags, a task's messages must be one of the user's, after any system message, and not "
            f"{', '.join(message['role'] for message in messages):.100}. Set rollout.format=chat."
        )
    return messages[0]["content"]


def _open_reasoning(generation_prompt: str, rest_of_header: str) -> str:
    if generation_prompt.rstrip().endswith(THINK):
        return generation_prompt
    return _EMPTY_REASONING.sub("", generation_prompt + rest_of_header) + THINK


def _open_answer(generation_prompt: str, rest_of_header: str) -> str:
    header = generation_prompt + rest_of_header
    if header.rstrip().endswith(THINK):
        return header + END_THINK + ANSWER
    return header + ANSWER


def _without_common_start(first: str, second: str) -> tuple[str, str]:
    shared = max(length for length in range(len(first) + 1) if first[:length] == second[:length])
    return first[shared:], second[shared:]
