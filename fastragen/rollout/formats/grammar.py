"""Hold a reply to a form, a token at a time, with llguidance. That library comes with the `agent` extra."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastragen.episode import TokenSet
from fastragen.model.token_sets import set_of
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.formats.grammar_rules import Form, Reasoning, Rules, Unenforceable
from fastragen.rollout.formats.grammar_trial import SECONDS, Trials

LARGEST_FORM = 2**18  # bytes of JSON, in all of a request's schemas
_KEPT_GRAMMARS = 32
_KEPT_MASKS = 1024
_EXPONENT = re.compile(rb"\d[eE](\+?\d*)\Z")
_trials = Trials()


class Grammar(NamedTuple):
    """The library's tokenizer, and matchers that have read nothing yet."""

    tokenizer: Any
    whole: Any
    after_reasoning: Any  # for when a budget has closed the reasoning


def grammar_for(form: Form, reasoning: Reasoning, chat: ChatFormat) -> Grammar:
    """Compile a form, or raise `Unenforceable`."""
    as_json = json.dumps(vars(form))
    if len(as_json) > LARGEST_FORM:
        raise Unenforceable(f"a request's schemas may have {LARGEST_FORM >> 10} KiB")
    if isinstance(compiled := _compiled(as_json, reasoning, chat, chat.end_tokens), str):
        raise Unenforceable(compiled)
    return compiled


@lru_cache(_KEPT_GRAMMARS)
def _compiled(as_json: str, reasoning: Reasoning, chat: ChatFormat, end_tokens: frozenset[int]) -> Grammar | str:
    """Return the grammar or what is wrong with it, so that a whole batch does not compile a bad one again and again."""
    from llguidance import LLMatcher, LLParserLimits

    form = Form(**json.loads(as_json))

    def matcher(reasoning: Reasoning) -> Any:
        rules = Rules(controls, chat.markers, chat.tools.syntax if form.tools or form.schema is None else None).grammar(
            form, reasoning
        )
        if not _trials.is_within_limits(rules):
            raise Unenforceable(f"it is too deep to compile, or takes more than {SECONDS:g} s or 1 GiB")
        compiled = LLMatcher(tokenizer, rules, log_level=0, limits=LLParserLimits(verbose_errors=False))
        compiled.compute_bitmask()
        if compiled.is_error():
            raise Unenforceable(_without_place(compiled.get_error()))
        return compiled

    try:
        tokenizer, controls = _tokenizer(chat, end_tokens)
        return Grammar(tokenizer, matcher(reasoning), matcher("over") if chat.config.think_budget else None)
    except ValueError as error:
        return f"{error!s:.300}".partition("\n")[0]
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        return f"it is not a valid schema ({error!r:.100})"


@lru_cache(2)
def _tokenizer(chat: ChatFormat, end_tokens: frozenset[int]) -> tuple[Any, dict[str, int]]:
    """Return the library's tokenizer, and the tokens that its patterns never match."""
    from llguidance import LLTokenizer

    spec = json.loads(chat.template.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    for token in spec["added_tokens"]:
        token["special"] |= token["content"] in chat.template.control_ids or token["id"] in end_tokens
    tokenizer = LLTokenizer(json.dumps(spec), eos_token=sorted(end_tokens))
    return tokenizer, {
        own["content"]: own["id"] for own in spec["added_tokens"] if tokenizer.is_special_token(own["id"])
    }


def _without_place(error: str) -> str:
    """Leave out where in our own rules the library found a fault."""
    return error.partition("): ")[2] if error.startswith("at ") else error


class Guide:
    """Follows one reply through a grammar."""

    def __init__(self, grammar: Grammar, is_after_reasoning: bool = False) -> None:
        self._matcher = (grammar.after_reasoning if is_after_reasoning else grammar.whole).deep_copy()
        self._bytes_of = grammar.tokenizer.decode_bytes
        self._tokens: list[int] = []  # that the matcher has read

    @property
    def error(self) -> str | None:
        """Set once the library has run into a limit. It then allows only an end token."""
        return self._matcher.get_error().partition("\n")[0] or None

    def allowed(self, earlier: Sequence[int], sampled: Sequence[int]) -> TokenSet | None:
        """Return the tokens that may follow those of earlier stages and these, or None if these are wrong drafts."""
        tokens, matcher = [*earlier, *sampled], self._matcher
        kept = min(len(self._tokens), len(tokens))
        while self._tokens[:kept] != tokens[:kept]:
            kept -= 1
        if kept < len(self._tokens):
            matcher.rollback(len(self._tokens) - kept)
        kept += matcher.try_consume_tokens(tokens[kept:])
        self._tokens = tokens[:kept]
        if kept < len(tokens) and not matcher.is_error():
            return None
        mask = matcher.compute_bitmask()
        exponent = _EXPONENT.search(self._bytes_of(tokens[-5:]))
        return _interned(mask if exponent is None else self._without_overflow(mask, exponent[1]))

    def _without_overflow(self, mask: bytes, digits: bytes) -> bytes:
        """Keep a number's exponent to two digits. JSON has 1e999 too, but no client could read it."""
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        for token in bits.nonzero()[0]:
            text = self._bytes_of([token])
            if text[:1].isalpha() or text[:1] == b'"':  # so this is text, and no number
                return mask
            bits[token] = not re.match(rb"\+?\d{3}", digits + text)
        return np.packbits(bits, bitorder="little").tobytes() if bits.any() else mask


@lru_cache(_KEPT_MASKS)
def _interned(mask: bytes) -> TokenSet:
    """Most tokens have one of a few sets, such as that inside a string, which episodes then hold only once."""
    return set_of(np.frombuffer(mask, np.int32))
