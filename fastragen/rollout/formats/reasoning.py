"""The markers that models put around their reasoning."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    """Where the reasoning lies in a reply, which it opens."""

    inner: slice  # without its markers
    end: int  # where the rest of the reply starts
    is_closed: bool


@dataclass(frozen=True)
class Markers:
    opening: str
    closing: str
    framing: str = "(?!)"  # a pattern for the headers of a reply's other parts, if it has several
    part_opening: str = ""  # what then starts a part after the reasoning
    answer_header: str = ""  # and what follows that if it is the answer

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def closed_by(self, prompt: str) -> bool:
        """Whether the prompt ends in an empty reasoning, which is how templates turn thinking off."""
        return prompt.rstrip().endswith(self.closing)

    def find(self, prompt: str, reply: str) -> Span | None:
        """Find the reasoning, if the prompt or the reply's first words open it. Elsewhere a marker is mere text."""
        if self.opened_by(prompt):
            start = 0
        elif reply.lstrip().startswith(self.opening):
            start = reply.index(self.opening) + len(self.opening)
        else:
            return None
        if (end := self.find_closing(reply, start)) is None:
            return Span(slice(start, len(reply)), len(reply), is_closed=False)
        return Span(slice(start, end.start()), end.end(), is_closed=True)

    def find_closing(self, text: str, start: int = 0) -> re.Match[str] | None:
        """Find the first closing marker. One between backticks is only mentioned."""
        closing = re.escape(self.closing)
        return re.compile(rf"(?<!`){closing}|{closing}(?!`)").search(text, start)

    def without_ending(self, prompt: str) -> str:
        """Return the prompt without the reasoning that it opens, or opens and closes."""
        return re.sub(rf"(?:{re.escape(self.opening)}\s*)?(?:{re.escape(self.closing)}\s*)?$", "", prompt, count=1)

    def without_empty_start(self, reply: str) -> str:
        return re.sub(rf"^\s*(?:{re.escape(self.opening)}\s*)?{re.escape(self.closing)}\s*", "", reply)

    @property
    def has_parts(self) -> bool:
        return self.framing != Markers.framing


THINK_TAGS = Markers("<think>", "</think>")
_OTHERS = (
    Markers(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        framing=r"<\|start\|>assistant|<\|channel\|>[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>|<\|end\|>",
        part_opening="<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
    ),
    Markers("<|channel>thought", "<channel|>"),  # Gemma 4
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<seed:think>", "</seed:think>"),
)


def markers_of(template_source: str) -> Markers:
    """Return the markers that a chat template writes. Without any, a prompt may still ask for think tags."""
    for markers in _OTHERS:
        # A template that only strips reasoning from the history need not hold the whole opening.
        if markers.opening in template_source or (markers.closing in template_source and not markers.has_parts):
            return markers
    return THINK_TAGS


def split_message(text: str, markers: Markers, prompt_opens_it: bool) -> tuple[str, str]:
    """Return the reasoning of an assistant's message, and the rest. Data sets use think tags, whatever the model's are.

    Where the prompt opens the reasoning, saved replies have only the closing marker, which then ends a line.
    """
    opened = next((own for own in (markers, THINK_TAGS) if text.lstrip().startswith(own.opening)), None)
    if opened:
        text = text.lstrip().removeprefix(opened.opening)
        end = opened.find_closing(text)
        return (text[: end.start()], text[end.end() :]) if end else (text, "")
    closing = re.escape(markers.closing)
    end = re.search(rf"(?<![ `]){closing}(?=\n+\S)|{closing}(?=\s*<answer>)", text) if prompt_opens_it else None
    if end is None or markers.opening in text[: end.start()] or text.count("```", 0, end.start()) % 2:
        return "", text
    return text[: end.start()], text[end.end() :]
