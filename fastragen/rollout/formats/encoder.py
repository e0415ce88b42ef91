"""Turn text into token ids, such that a control token's name in someone's text stays text."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property
from typing import Any

from tokenizers import Tokenizer

from fastragen.data.images import with_text_changed
from fastragen.data.patches import plain_ids
from fastragen.errors import UserError

_BREAK = "\ufdd0"  # a Unicode noncharacter, which is reserved for a program's internal use
_CHARACTERS_A_TOKEN = 8  # ordinary text has fewer
_TOKENS_AT_A_CUT = 64  # the most that cutting a text short is taken to add, by splitting a word


def encode_continuation(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Encode from the middle of a sequence, without the space that SentencePiece puts before a new text."""
    anchor = encode("0")
    whole = encode("0" + text)
    return whole[len(anchor) :] if whole[: len(anchor)] == anchor else encode(text)


class Encoder:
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

        return with_text_changed(text, escape_part)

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
        return self.tokenizer.backend_tokenizer.decode(plain_ids(tokens), skip_special_tokens=not with_special)

    @cached_property
    def _break_remover(self) -> Tokenizer:
        """A copy of the tokenizer that deletes the breaks after it has looked for control tokens."""
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self._controls
        remove = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [remove, *filter(None, [spec["normalizer"]])]}
        return Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))


@cache
def _start_of_any(controls: frozenset[str]) -> re.Pattern[str]:
    """Match the first character of any of these texts. The group holds the longest one that starts there."""
    longest_first = sorted(controls, key=lambda control: (-len(control), control))
    any_control = "|".join(map(re.escape, longest_first)) or "(?!)"  # the latter never matches
    return re.compile(f"(?=({any_control})).", re.S)
