"""Run a model's chat template and encode its text, such that a control token's name in someone's text stays text."""

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

from tokenizers import Tokenizer

from fastragen.data.images.patches import plain_ids
from fastragen.data.images.pictures import Illustrated
from fastragen.data.messages import Message, Messages, Observation, joined, pictures_of
from fastragen.episode import has_images
from fastragen.errors import UserError, first_line
from fastragen.vision.processor import ImageProcessor

logger = logging.getLogger(__name__)


_BREAK = "\ufdd0"  # a Unicode noncharacter, which is reserved for a program's internal use
_CHARACTERS_A_TOKEN = 8  # ordinary text has fewer
_TOKENS_AT_A_CUT = 64  # the most that cutting a text short is taken to add, by splitting a word

_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ (eos_token or '') if message.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant: ' if add_generation_prompt }}"
)
# What stand-in messages say, so that their place can be found in the rendered text. These are Unicode noncharacters.
REPLY = "\ufdd1"
QUESTION = "\ufdd2"
_IMAGE_PART = {"type": "image"}


class TemplateFailure(UserError):
    """The model's chat template cannot render a conversation."""


def said(role: str, text: str) -> Message:
    """Return a chat message."""
    return {"role": role, "content": text}


def template_source(tokenizer: Any) -> str:
    """Return the text of the tokenizer's chat template, or of all of them if it has one for tools."""
    source = tokenizer.chat_template or _PLAIN_TEMPLATE
    return "\n".join(source.values()) if isinstance(source, dict) else source


def encode_continuation(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Encode from the middle of a sequence, without the space that SentencePiece puts before a new text."""
    anchor = encode("0")
    whole = encode("0" + text)
    # A tokenizer of whole words may make one unknown token of the anchor and the first word.
    is_apart = whole[: len(anchor)] == anchor and anchor != encode("1")
    return whole[len(anchor) :] if is_apart else encode(text)


class Encoder:
    """Encodes and decodes text, and can escape control tokens in it, so that they are encoded as plain text."""

    def __init__(self, tokenizer: Any, markup: str) -> None:
        """The control tokens are the special ones, and any other added token that occurs in `markup`."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"{type(tokenizer).__name__} is not supported. The model needs a tokenizer.json.")
        self.tokenizer = tokenizer
        self.control_ids: dict[str, int] = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1 and (token.special or token.content in markup)
        }
        self._controls = frozenset(self.control_ids)

    def escape(self, text: str, controls: frozenset[str] | None = None) -> str:
        """Put a break inside the text of each control token, or of each of these, so that it is not recognized."""
        pattern = _start_of_any(self._controls if controls is None else controls)

        def escape_part(part: str) -> str:
            part = part.encode(errors="replace").decode()  # half a surrogate pair would crash the tokenizer
            return pattern.sub(lambda match: match[0] + _BREAK, part)

        return text.with_text_changed(escape_part) if isinstance(text, Illustrated) else escape_part(text)

    def controls_in(self, text: str, ignoring: Collection[str] = ()) -> list[tuple[int, str]]:
        """Return the control tokens in a text, each with its position."""
        found = _start_of_any(self._controls).finditer(text)
        return [(match.start(), match[1]) for match in found if match[1] not in ignoring]

    def control_at_start(self, text: str) -> str | None:
        """Return the control token that a text begins with, after any white space."""
        match = _start_of_any(self._controls).match(text.lstrip())
        return match[1] if match else None

    def encode(self, text: str) -> list[int]:
        if _BREAK in text:
            return self._break_remover.encode(text, add_special_tokens=False).ids
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def continuation(self, text: str) -> list[int]:
        """Encode text that follows other tokens."""
        return encode_continuation(self.encode, text)

    def behind(self, control: str, text: str) -> list[int]:
        """Encode text that follows this control token. A tokenizer may treat that as it does the start of a text."""
        return self.encode(control + text)[1:]

    def is_longer_than(self, text: str, tokens: int) -> bool:
        """Whether a part of the text already has more than so many tokens, so that the rest need not be encoded.

        A text that is only a little too long may give False.
        """
        size = _CHARACTERS_A_TOKEN * (tokens + _TOKENS_AT_A_CUT)
        while size < len(text):
            if len(self.encode(self.escape(text[:size]))) > tokens + _TOKENS_AT_A_CUT:
                return True
            size *= 2
        return False

    def decode(self, tokens: Sequence[int], with_special: bool = True) -> str:
        """Return the text. Ids in a vocabulary's padding have none."""
        ids = plain_ids(tokens) if has_images(tokens) else list(tokens)
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=not with_special)

    @cached_property
    def _break_remover(self) -> Tokenizer:
        """A copy of the tokenizer that deletes the breaks after it has looked for control tokens."""
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self._controls
        remove = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [remove, *filter(None, [spec["normalizer"]])]}
        return Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))


class ChatTemplate(Encoder):
    """Renders the opening of a conversation, and the text between two replies.

    Replies themselves never pass through the template, so it cannot drop their reasoning, nor the tokenizer split them
    differently.
    """

    def __init__(
        self, tokenizer: Any, options: Mapping[str, Any], markers: Sequence[str], images: ImageProcessor | None = None
    ) -> None:
        """Find out how the template writes a turn, or refuse it. `options` are passed to the template.

        `markers` are the reply format's own. Like special tokens, they stay plain text inside an observation.
        """
        self.images = images
        self.image_markup = "" if images is None or images.obstacle else images.markup
        super().__init__(tokenizer, "\n".join([template_source(tokenizer), *markers, self.image_markup]))
        self._options = options
        self._template = None if tokenizer.chat_template else _PLAIN_TEMPLATE
        if self._template:
            logger.warning("The tokenizer has no chat template, so turns are written as 'User: …' and 'Assistant: …'.")
        self._content_is_a_list = False
        if not self._shows("user"):
            self._content_is_a_list = True  # the templates of some vision models read nothing else
        self.generation_prompt = self.after(QUESTION, [said("user", QUESTION)])
        self._has_system_role = self._shows("system")

    def render(self, messages: Messages, tools: Sequence[Any] = (), opens_reply: bool = True) -> str:
        """Return the text of a conversation. Without a system role, the instruction leads the next message."""
        messages = self._with_known_roles(messages)
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._has_system_role:
            both = joined([messages[0]["content"], messages[1]["content"]], "\n\n")
            messages = [messages[1] | {"content": both}, *messages[2:]]
        return self._render(messages, tools, opens_reply)

    def after(self, content: str, messages: Messages, opens_reply: bool = True) -> str:
        """Render the messages, and return what follows the one with this content."""
        _, found, after = self._render(self._with_known_roles(messages), (), opens_reply).partition(content)
        role = next(message["role"] for message in messages if message["content"] == content)
        if not found:
            raise UserError(f"The model's chat template leaves out what the {role} said, so it cannot be used.")
        return after

    def after_reply(self, messages: Messages) -> str:
        """Return the end of an assistant's turn, then these messages, and the opening of its next turn."""
        return self.after(REPLY, [said("user", "?"), said("assistant", REPLY), *messages])

    def with_images(self, tokens: list[int], observation: Observation) -> list[int]:
        """Replace each placeholder that the template has written for an observation by that image's tokens."""
        if not (pictures := pictures_of(observation)):
            return tokens
        images = self._seeing()
        images.check_count(len(pictures))
        if (written := tokens.count(images.placeholder)) != len(pictures):
            raise UserError(f"The model's chat template shows {written} images of {len(pictures)}.")
        expansions = map(images.tokens_for, pictures)
        return [own for token in tokens for own in (next(expansions) if token == images.placeholder else [token])]

    def _seeing(self) -> ImageProcessor:
        if self.images is None:
            raise UserError("The task gives images, which cannot be shown here.")
        self.images.require()
        return self.images

    def _content(self, message: Message) -> Any:
        """Return a message's content as the template takes it. Few can write an image anywhere but in the user's."""
        content = message["content"]
        if isinstance(content, Illustrated):
            self._seeing()
            if message["role"] == "user" and self._writes_images:
                return [_text_part(part) if isinstance(part, str) else _IMAGE_PART for part in content.parts]
            content = "".join(part if isinstance(part, str) else self.image_markup for part in content.parts)
        return [_text_part(content)] if self._content_is_a_list else content

    @cached_property
    def _writes_images(self) -> bool:
        try:
            return self.image_markup in self._apply([{"role": "user", "content": [_IMAGE_PART]}], (), True)
        except TemplateFailure:
            return False

    def _with_known_roles(self, messages: Messages) -> Messages:
        """Keep a template from skipping an instruction. `developer` is OpenAI's newer name for the system's role."""
        if "developer" not in template_source(self.tokenizer):
            messages = [own | {"role": "system"} if own["role"] == "developer" else own for own in messages]
        if not any(map(_is_instruction, messages[1:])) or self._shows_later_instructions:
            return messages
        leading = list(takewhile(_is_instruction, messages))
        if any(map(_is_instruction, messages[len(leading) :])):
            raise TemplateFailure("The model's chat template takes a system message only at a conversation's start.")
        return [said("system", joined((own["content"] for own in leading), "\n\n")), *messages[len(leading) :]]

    @cached_property
    def _shows_later_instructions(self) -> bool:
        messages = [said("user", "?"), said("assistant", "?"), said("system", QUESTION), said("user", "?")]
        try:
            return QUESTION in self._render(messages, (), opens_reply=True)
        except TemplateFailure:
            return False

    def _render(self, messages: Messages, tools: Sequence[Any], opens_reply: bool) -> str:
        return self._apply([message | {"content": self._content(message)} for message in messages], tools, opens_reply)

    def _apply(self, messages: Messages, tools: Sequence[Any], opens_reply: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=opens_reply,
                **self._options,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateFailure(f"The model's chat template fails on a conversation: {first_line(error)}") from error

    def _shows(self, role: str) -> bool:
        """Whether the text of a first message in this role gets into the prompt."""
        messages = [said(role, QUESTION)] if role == "user" else [said(role, QUESTION), said("user", "?")]
        try:
            return QUESTION in self._render(messages, (), opens_reply=True)
        except TemplateFailure:  # how Gemma's template says that it has no system role
            return False


@cache
def _start_of_any(controls: frozenset[str]) -> re.Pattern[str]:
    """Match the first character of any of these texts. The group holds the longest one that starts there."""
    longest_first = sorted(controls, key=lambda control: (-len(control), control))
    any_control = "|".join(map(re.escape, longest_first)) or "(?!)"  # the latter never matches
    return re.compile(f"(?=({any_control})).", re.S)


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _is_instruction(message: Message) -> bool:
    return message["role"] in ("system", "developer")
