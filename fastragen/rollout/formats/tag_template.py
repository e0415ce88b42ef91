"""A model's chat template, with each prompt ending in the first tag of the reply."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fastragen.model.vision.processor import ImageProcessor
from fastragen.rollout.formats.template import QUESTION, REPLY, ChatTemplate, said

THINK = "<think>"
END_THINK = "</think>"
ANSWER = "<answer>"
END_ANSWER = "</answer>"
TAGS = (THINK, END_THINK, ANSWER, END_ANSWER)

_EMPTY_REASONING = re.compile(rf"({THINK}\s*)?{END_THINK}\s*$")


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
