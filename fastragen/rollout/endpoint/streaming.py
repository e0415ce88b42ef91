"""Cut a reply into the pieces of a stream, while it is being sampled."""

import re
from collections.abc import Iterator, Sequence

from fastragen.rollout.endpoint.protocol import Answer, Query, Update
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.protocol import Tokens

_UNMARKED_CALLS = ("{", "to=")  # how a call may start in the syntaxes that have no marker for that


def settled(chat: ChatFormat, query: Query, prompt_end: Tokens, tokens: Tokens) -> tuple[str, str]:
    """Return as much of an unfinished reply's reasoning and content as no later token can change."""
    markers = chat.markers
    text = chat.template.decode([token for token in tokens if token not in chat.end_tokens]).rstrip("\ufffd")
    span = markers.find(chat.template.decode(prompt_end), text)
    if span is None and markers.opening.startswith(text.lstrip()):
        return "", ""
    if span is not None and not span.is_closed:
        return _without_start_of([markers.closing], text[span.inner]).strip(), ""
    rest = text if span is None else text[span.end :].lstrip()
    unsure = [*query.stop, *(["<|"] if markers.has_parts else [])]
    if query.tools:
        syntax = chat.tools.syntax
        unsure += [*syntax.markers, *(() if syntax.spelling.follows_text else _UNMARKED_CALLS)]
        rest = rest[: call.start() if (call := re.search(syntax.region, rest, re.S)) else None]
    rest = re.sub(markers.framing, "", rest)
    rest = rest[: min((rest.index(own) for own in unsure if own in rest), default=None)]
    return "" if span is None else text[span.inner].strip(), _without_start_of(unsure, rest).strip()


def _without_start_of(texts: Sequence[str], text: str) -> str:
    """Drop the longest ending that one of the `texts` starts with."""
    sizes = (size for own in texts for size in range(1, len(own)) if text.endswith(own[:size]))
    return text[: len(text) - max(sizes, default=0)]


def parts_of(answer: Answer) -> list[Update]:
    """Return each part of a whole answer, as the update that closes it."""
    parts = [Update(0, "close", answer, "reasoning", answer.reasoning)] if answer.reasoning else []
    parts += [Update(0, "close", answer, "content", answer.content)] if answer.content or not answer.calls else []
    return parts + [Update(0, "close", answer, "call", call["arguments"], n) for n, call in enumerate(answer.calls)]


class Stream:
    """Remembers how much of one reply has been sent."""

    def __init__(self, reply: int) -> None:
        self._reply = reply
        self._sent: list[int] = []  # of each part. Only the last is open.
        self.has_ended = False

    def news(self, answer: Answer, is_whole: bool) -> Iterator[Update]:
        """Yield what is new in the answer so far."""
        parts = [part._replace(reply=self._reply) for part in parts_of(answer) if part.text or is_whole]
        if parts and not self._sent:
            yield Update(self._reply, "start", answer)
        for number, part in list(enumerate(parts))[max(len(self._sent) - 1, 0) :]:
            if number == len(self._sent):
                self._sent.append(0)
                yield part._replace(event="open", text="")
            if added := part.text[self._sent[number] :]:
                self._sent[number] += len(added)
                yield part._replace(event="grow", text=added)
            if is_whole or number < len(parts) - 1:
                yield part
        if is_whole:
            self.has_ended = True
            yield Update(self._reply, "end", answer)
