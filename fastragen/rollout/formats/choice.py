"""Choose each episode's reply format, as `rollout.format` says."""

import logging
from functools import cached_property
from typing import Any, TypeVar

from fastragen.config.schema import RolloutConfig
from fastragen.errors import UserError
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.protocol import ReplyFormat
from fastragen.rollout.formats.tags import TagFormat, tag_template
from fastragen.rollout.formats.template import template_source
from fastragen.vision.processor import ImageProcessor

logger = logging.getLogger(__name__)

Format = TypeVar("Format", bound=ReplyFormat)


def format_name(config: RolloutConfig, has_tools: bool, has_messages: bool) -> str:
    """Return "tags" or "chat" for a task that has tools or gives messages, or refuse a config that cannot serve it."""
    if config.format == "tags" and has_tools:
        raise UserError("Tools are called in the model's own format. Set rollout.format=chat, or leave it out.")
    if config.format == "tags" or (config.format == "auto" and not has_tools and not has_messages):
        return "tags"
    if (has_tools or has_messages) and config.forgets_turns:
        raise UserError(
            "With tools or messages the task is stated in the first turn only, which rollout.context_turns would "
            "hide. Set rollout.context_turns=null."
        )
    return "chat"


class Formats:
    """A run's reply formats. Each is made on first use, so the chat template has to suit only those that are used."""

    def __init__(self, tokenizer: Any, config: RolloutConfig, images: ImageProcessor | None = None) -> None:
        self.images = images
        self.tokenizer = tokenizer
        self.config = config
        self._made: list[ReplyFormat] = []
        self._model_end_tokens: set[int] = set()
        for name in config.template:
            if name not in template_source(tokenizer):
                logger.warning(
                    "rollout.template.%s has no effect, as the model's chat template does not read it.", name
                )

    @cached_property
    def tags(self) -> TagFormat:
        template = tag_template(
            self.tokenizer, think=self.config.think, options=self.config.template, images=self.images
        )
        return self._kept(TagFormat(template, self.config))

    @cached_property
    def chat(self) -> ChatFormat:
        return self._kept(ChatFormat(self.tokenizer, self.config, self.images))

    def named(self, name: str) -> ReplyFormat:
        return self.chat if name == "chat" else self.tags

    def choose(self, has_tools: bool, has_messages: bool) -> ReplyFormat:
        """Return the format that `format_name` chooses, or refuse a chat template that cannot serve it."""
        name = format_name(self.config, has_tools, has_messages)
        if has_tools:
            _ = self.chat.tools  # refuses a template without them
        return self.named(name)

    def add_end_tokens(self, tokens: set[int]) -> None:
        """Make replies also end at these tokens, which the model's config lists."""
        self._model_end_tokens |= tokens
        for reply_format in self._made:
            reply_format.add_end_tokens(tokens)

    def _kept(self, reply_format: Format) -> Format:
        reply_format.add_end_tokens(self._model_end_tokens)
        self._made.append(reply_format)
        return reply_format
