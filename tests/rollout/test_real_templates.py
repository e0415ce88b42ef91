"""Every chat template that TRL ships, against what the template itself renders."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2 import TemplateError

from fastragen.rollout.formats.tags import tag_template
from tests.support.helpers import require
from tests.support.synthetic import byte_tokenizer

pytestmark = pytest.mark.peers
TURNS = [("system", "@rules"), ("user", "@first"), ("assistant", "@reply"), ("user", "@second")]
NATIVE_REASONING = r"(\s*</?think>)+\s*|<\|channel>thought\n<channel\|>"


def rendered(tokenizer, turns, think):
    """The template's own text. Some templates read only lists of parts."""
    options = {} if think else {"enable_thinking": False}
    as_parts = [(role, [{"type": "text", "text": text}]) for role, text in turns]
    for contents in (turns, as_parts):
        messages = [{"role": role, "content": content} for role, content in contents]
        with suppress(TemplateError):
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
            if "@first" in text:
                return text
    raise AssertionError


def check(tokenizer, think):
    chat = tag_template(tokenizer, think=think)
    opening = chat.decode(chat.opening("@rules", "@first"))
    between = chat.decode(chat.between(9, "@second"))
    assert re.findall("@rules|@first|@second", opening + between) == ["@rules", "@first", "@second"]

    whole = rendered(tokenizer, TURNS[1:], think)
    own_header, _, own_rest = whole.partition("@first")[2].partition("@reply")
    assert between.partition("@second")[0] == own_rest.partition("@second")[0]
    for header in (opening.partition("@first")[2], between.partition("@second")[2]):
        tags = re.findall("</?think>|<answer>", header)
        assert header.rstrip().endswith(tags[-1])
        assert tags in (
            [["<think>"]] if think else [["<answer>"], ["</think>", "<answer>"], ["<think>", "</think>", "<answer>"]]
        )
        bare, own_bare = (re.sub(NATIVE_REASONING, "", text) for text in (header.removesuffix("<answer>"), own_header))
        assert bare.rstrip() == own_bare.rstrip()


@pytest.mark.parametrize("think", [True, False])
def test_two_turns_are_written_as_the_template_writes_them(think):
    require("trl", "test-peers")
    paths = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
    assert len(paths) > 150
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<|endoftext|>"
    faults = {}
    for path in paths:
        tokenizer.chat_template = path.read_text(encoding="utf-8")
        try:
            check(tokenizer, think)
        except Exception as error:
            faults[path.name] = str(error)[:300]
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
