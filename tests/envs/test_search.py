import json
import sys

import pytest

from fastragen.envs.search import Search
from fastragen.errors import UserError
from tests.support.helpers import ROOT, start, write_rows

PAGES = [["Paris", ["Paris is in France.", " It has a tower."]], ["Oslo", ["Oslo is in Norway."]]]


def questions(tmp_path, answer="the Eiffel Tower", context=PAGES, name="rows.jsonl", **options):
    rows = [{"question": question, "answer": answer, "context": context} for question in "ab"]
    return start(Search(write_rows(tmp_path, rows, name), **options))


@pytest.mark.parametrize(
    ("expected", "given", "reward"),
    [
        ("the Eiffel Tower", "Eiffel tower.", 1),
        ("the Eiffel Tower", "a tower", 2 / 3),
        ("the Eiffel Tower", "one two three four tower", 0),  # F1 is 2/7
        (["USA", "United States"], "united states", 1),
        (6960.0, "6,960", 1),
        ("6960.0", "6960", 1),
        ("6\xa0960", "6960", 1),
        ("['USA', 'United States']", "usa", 1),
        ('[ "USA", "United States" ]', "usa", 1),
        ("Zoe\u0308", "Zoë", 1),
        ("yes", "yes no", 0),
        ("The The", "a", 0),
        ("x", "x " * 10**6, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_rewards(expected, given, reward, tmp_path):
    result = questions(tmp_path, expected).step(f"FINISH[{given}]")
    assert (result[1], result[4]["success"]) == (pytest.approx(reward), reward == 1)


@pytest.mark.parametrize(
    "context",
    [
        PAGES,
        json.dumps(PAGES),
        repr(PAGES),
        {"title": [page[0] for page in PAGES], "sentences": [page[1] for page in PAGES]},
        {"title": [page[0] for page in PAGES], "content": [page[1] for page in PAGES]},
        [{"Title": title, "Sentences": sentences} for title, sentences in PAGES],
        [{"idx": 0, "title": title, "paragraph_text": "".join(sentences)} for title, sentences in PAGES],
        [f"{title}: {''.join(sentences)}" for title, sentences in PAGES],
        {"title": "Paris", "text": "Paris is in France. It has a tower."},
        "Paris: Paris is in France. It has a tower.",
    ],
)
def test_each_form_of_context_is_searched(context, tmp_path):
    env = questions(tmp_path, context=context)
    assert env.step("search[Which TOWER?]")[:3] == ("[1] Paris: Paris is in France. It has a tower.", 0, False)
    assert [env.step(f"search[{query}]")[0] for query in ("zebra", "the")] == ["Nothing was found."] * 2
    assert env.step("Paris")[4]["invalid"]


def test_a_corpus_of_its_own_and_the_limit_on_results(tmp_path):
    passages = [{"Title": f"t{n}", "text": "cat " * (5000 if n == 0 else 10) + "dog " * n} for n in range(9)]
    env = questions(tmp_path, context=None, corpus=write_rows(tmp_path, passages, "corpus.jsonl"))
    shown = env.step("search[cat]")[0]
    assert 3990 < len(shown) <= 4000
    assert [line[:6] for line in shown.split("\n")] == [f"[{n + 1}] t{n}" for n in range(5)]
    assert shown.endswith("dog " * 3 + "dog")


@pytest.mark.parametrize("name", ["passages_as_objects.jsonl", "passages_as_paragraphs.jsonl"])
def test_passages_that_are_objects_are_searched(name):
    env = start(Search(str(ROOT / "tests/cases" / name)))
    assert env.step("search[bridge]")[0] == "[1] Orvale bridge: The Orvale bridge opened in 1874."
    assert env.step("finish[1874]")[1] == 1


def test_musiques_aliases_count(tmp_path):
    rows = [{"question": q, "answer": "USA", "answer_aliases": ["America"], "paragraphs": PAGES} for q in "ab"]
    env = Search(write_rows(tmp_path, rows))
    assert [start(env).step(f"finish[{answer}]")[1] for answer in ("USA", "America", "Peru")] == [1, 1, 0]


def test_a_corpus_saved_as_a_sheet(tmp_path):
    (tmp_path / "a.tsv").write_text('Pages\n\nTITLE\tText\nHamlet\t"To be" is here.\n\tZoe\u0308 has no title.\n')
    env = questions(tmp_path, context=None, corpus=str(tmp_path / "a.tsv"))
    assert env.step("search[hamlet]")[0] == '[1] Hamlet: "To be" is here.'
    assert env.step("search[Zoë]")[0] == "[1] Zoe\u0308 has no title."


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"context": [["only a title"]]}, "line 1: 'context' must list"),
        ({"context": [{"title": "a", "url": "b"}]}, "line 1: 'context' must list"),
        ({"context": [["a", {"text": "b"}]]}, "line 1: 'context' must list"),
        ({"context": []}, "no passage with a word"),
        ({"answer": "['USA' 'America']"}, "line 1: 'answer' must hold JSON"),
        ({"answer": "#N/A"}, "line 1: 'answer' holds the spreadsheet error"),
    ],
)
def test_a_bad_row_is_named(cells, message, tmp_path):
    with pytest.raises(UserError, match=message):
        questions(tmp_path, **cells)


def test_without_its_extra_the_task_asks_for_that_one_first(monkeypatch):
    monkeypatch.delitem(sys.modules, "fastragen.envs.keyword_search", raising=False)
    for package in ("bm25s", "datasets"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match="`search` extra: run `pip install bm25s datasets`"):
        Search("hotpotqa/hotpot_qa")


def test_a_retrieval_server(tmp_path, serve):
    server = serve(lambda *_: (200, {"result": [[{"document": {"contents": '"Oslo"\nIn Norway.'}, "score": 1}]]}))
    env = questions(tmp_path, context=None, url=f"{server.url}/retrieve")
    assert (env.blocking, env.step("search[where]")[0]) == (True, '[1] "Oslo": In Norway.')
    assert server.requests[-1][:2] == ("/retrieve", {"queries": ["where"], "topk": 5, "return_scores": True})
    with pytest.raises(UserError, match=r"env\.url: .* must answer"):
        questions(tmp_path, url=serve(lambda *_: (200, {"hits": []})).url)


def test_every_hotpotqa_question(data):
    rows = {row["question"].strip(): row for row in json.loads((data / "hotpotqa/train_100.json").read_text())}
    env = Search(str(data / "hotpotqa/train_100.json"))
    for split, problems in (("train", env.train), ("val", env.val)):
        for seed in range(len(problems)):
            row = rows.pop(env.reset(seed=seed, options={"split": split})[0])
            for title, number in row["supporting_facts"][:1]:
                assert f"] {title}: " in env.step(f"search[{title} {dict(row['context'])[title][number]}]")[0]
            assert [env.step(f"finish[{answer}]")[1] for answer in (row["answer"], "no idea")] == [1, 0]
    assert not rows


def test_the_digest_of_the_data_takes_in_the_corpus(tmp_path):
    data = write_rows(tmp_path, [{"question": question, "answer": "1"} for question in "ab"])
    corpora = [write_rows(tmp_path, [{"text": text}], f"{n}.jsonl") for n, text in enumerate(["cats", "cats", "dogs"])]
    first, same, other = (Search(data, corpus=corpus).data_digest for corpus in corpora)
    assert first == same != other
