"""Drafts save steps, and change nothing else."""

import logging
import random
from dataclasses import replace

import numpy as np
import pytest

from fastragen.engines.native.drafts import MOST_AUTOMATIC_ROWS, SCARCE_ARITHMETIC, SPARE_ARITHMETIC, Drafter
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.native.lanes import Lane
from fastragen.engines.native.ngrams import Ngrams, text_from
from fastragen.engines.native.sampling import Running
from fastragen.model.hf.probe import decoder_for
from tests.support.families import make_model
from tests.support.generation import PROMPT, assert_logprobs_are_the_models, completions_of, generate, request


def steps_and_completions(engine, requests):
    steps, step = [], engine.step
    engine.step = lambda: steps.append(1) or step()
    completions = completions_of(engine, requests)
    return len(steps), completions


def engine_that_knows(model, replies, drafts=4):
    engine = NativeEngine(decoder_for(model), 1000, drafts=drafts)
    engine.recall([PROMPT + reply for reply in replies])
    return engine


@pytest.fixture(scope="module")
def model():
    return make_model("qwen2")


@pytest.fixture(scope="module")
def reply(model):
    return completions_of(NativeEngine(decoder_for(model), 1000), [request(PROMPT, max_tokens=16)])[0].tokens


def test_right_drafts_save_steps(model, reply):
    requests = [request(PROMPT, max_tokens=16)]
    steps, completions = steps_and_completions(engine := engine_that_knows(model, [reply]), requests)
    assert (completions[0].tokens, steps, engine.tokens_computed) == (reply, 1 + 3, 20 + 15)
    assert_logprobs_are_the_models(model, requests, completions)


def test_a_rejected_draft_leaves_no_key_and_uses_no_random_number(model, reply):
    wrong = [*reply[:3], 7, 8, 9]
    engine = engine_that_knows(model, [wrong])
    with engine.awake():
        assert generate(engine, [request(PROMPT, max_tokens=16)])[0].tokens == reply
        before = engine.tokens_computed
        requests = [request(PROMPT + wrong, max_tokens=1)]
        completions = generate(engine, requests)
    assert_logprobs_are_the_models(model, requests, completions)
    assert engine.tokens_computed - before == 3


def test_a_reply_ends_in_the_middle_of_accepted_drafts(model, reply):
    requests = [
        request(PROMPT, max_tokens=16, is_complete=lambda tokens: tokens[-2:] == reply[1:3]),
        request(PROMPT, max_tokens=16, ends=[reply[3]]),
        request(PROMPT, max_tokens=2),
    ]
    for item, expected in zip(requests, [(3, "complete"), (4, "end_token"), (2, "length")], strict=True):
        steps, (completion,) = steps_and_completions(engine_that_knows(model, [reply]), [item])
        assert (steps, completion.tokens, completion.reason) == (2, reply[: expected[0]], expected[1])
        assert len(completion.logprobs) == expected[0]


@pytest.mark.parametrize(("model_type", "reason"), [("lfm2", "recurrent layers"), ("bloom", "cannot share")])
def test_a_model_that_cannot_take_drafts_back_goes_without_and_says_so_if_asked(model_type, reason, caplog):
    decoder = decoder_for(make_model(model_type))
    with caplog.at_level(logging.WARNING):
        for drafts in ("auto", 4):
            caplog.clear()
            engine = NativeEngine(decoder, 1000, drafts=drafts)
            assert steps_and_completions(engine, [request(PROMPT * 2, temperature=0)])[0] == 8
            assert (reason in caplog.text) == (drafts == 4)


def guess(ngrams, context, group=0, count=1):
    tokens, chances = ngrams.guess(np.array([text_from(0, context, len(context)).tokens]), np.array([group]), count)
    return tokens[0, chances[0] > 0].tolist()


def test_the_longest_context_decides_then_the_own_group_then_the_majority():
    ngrams = Ngrams()
    texts = [(0, [1, 2, 3, 4, 5]), (1, [9, 3, 6]), (2, [8, 3, 7]), (2, [8, 3, 7]), (3, [40, -5, 41])]
    ngrams.learn([text_from(*text) for text in texts])
    assert guess(ngrams, [50, 2, 3], group=1, count=4) == [4, 5]
    assert [guess(ngrams, [50, 3], group) for group in (0, 1, 5)] == [[4], [6], [7]]
    assert guess(ngrams, [40]) == [], "an image's patch is never guessed"


def test_a_guesss_chance_is_how_often_such_guesses_are_right():
    ngrams, rng = Ngrams(), random.Random(0)
    for _ in range(100):
        texts = [[*rng.choices(range(1000, 10**6), k=8), 1, rng.choice([2, 2, 2, 2, 3])] for _ in range(10)]
        ngrams.learn([text_from(0, text, 9) for text in texts], were_sampled=True)
    tokens, chances = ngrams.guess(np.array([[5] * 7 + [1]]), np.array([0]), 1)
    assert (tokens.item(), chances.item()) == (2, pytest.approx(0.8, abs=0.05))


@pytest.mark.parametrize(
    ("price", "count", "drafts"),
    [
        (SCARCE_ARITHMETIC, 2, True),
        (SCARCE_ARITHMETIC, 128, False),
        (SPARE_ARITHMETIC, 32, True),
        (SPARE_ARITHMETIC, 250, False),
    ],
)
def test_auto_drafts_only_where_a_step_has_rows_to_spare(price, count, drafts):
    drafter = Drafter("auto", price)
    item = replace(request(PROMPT * 2), max_tokens=100)
    lanes = [Lane([Running(key, item, [10], learned=1)], None, 40, 139, 0, key) for key in range(count)]
    drafter.note_prompt(lanes[0].members[0], 0)
    drafted = drafter.draft(lanes)
    assert drafter.is_drafting == (drafted is not None) == drafts
    if drafts:
        assert drafted[0] == PROMPT[1 : 1 + len(drafted[0])] and count + sum(map(len, drafted)) <= MOST_AUTOMATIC_ROWS
