import json

import pytest

from fastragen.envs.webshop.task import WebShop, score
from fastragen.errors import UserError
from tests.support.experts import shop_for
from tests.support.helpers import start


def product(asin, name, pricing="$15.00 - $99.00", query="shoes", category="Fashion › Shoes", **options):  # noqa: RUF001
    return {
        "asin": asin,
        "name": name,
        "full_description": f"About {asin}.",
        "small_description": "Has a rubber sole.",
        "pricing": pricing,
        "customization_options": {key: values and [{"value": v} for v in values] for key, values in options.items()}
        or "",
        "query": query,
        "product_category": category,
    }


TITLE = "one two three four five six seven eight nine ten boots"
PRODUCTS = [
    product("A1", TITLE, Color=["Red/Blue", "7"], Size=["7"], Style=None),
    product("A2", TITLE, Color=["Red/Blue", "7"], Size=["7"]),
    product("DEAR", TITLE, pricing="$1,015.00"),
    product("OTHER", "two boots", pricing="", query="toys", category="Toys"),
    product("FAINT", "boots", pricing="$1.00"),
    product("NONE", "kettle"),
    *(product(f"P{n}", f"sock {n}") for n in range(60)),
]
NOTE = {
    "attributes": ["water proof"],
    "instruction": "Find boots",
    "instruction_attributes": ["water proof", "rubber sole"],
}


def shop(folder, products=PRODUCTS, **options):
    (folder / "items_shuffle_1000.json").write_text(json.dumps(products, indent=0))
    (folder / "items_ins_v2_1000.json").write_text(json.dumps({"A1": NOTE, "A2": NOTE}))
    return start(WebShop(str(folder), **options))


@pytest.mark.parametrize(
    ("asin", "chosen", "expected"),
    [
        ("A1", {"color": "blue | red", "size": "7"}, 1),
        ("A1", {"size": "7"}, 4 / 5),
        ("DEAR", {}, 1 / 5),  # the sole
        ("OTHER", {}, 0.5 * 1 / 5),
        ("FAINT", {}, 0.1 * 2 / 5),  # the sole and the price
        ("NONE", {}, 0),
    ],
)
def test_the_score(asin, chosen, expected, tmp_path):
    catalogue = shop(tmp_path).catalogue
    goal = catalogue.goals[0]
    assert goal.question.startswith("Find boots, with color: red | blue, and size: 7, and price lower than ")
    bought = next(item for item in catalogue.products if item.asin == asin)
    assert score(goal, bought, chosen) == pytest.approx(expected)


def test_the_pages(tmp_path):
    env = shop(tmp_path)
    assert env.step("click[a1]")[4]["invalid"]
    first = env.step("Search[SOCK]")[0]
    assert " [SEP] Page 1 (50 results) [SEP] P0 [SEP] sock 0 [SEP] $15.00 [SEP] P1 " in first
    assert [env.step(action)[4].get("invalid") for action in ("click[< prev]", "search[x]", "x" * 10**6)] == [True] * 3
    last = [env.step("click[Next >]")[0] for _ in range(4)][-1]
    assert (last.count("click[p"), "next >" in last) == (10, False)
    item = env.step("click[P49]")[0]
    assert "About P49." in env.step("click[Description]")[0]
    assert [env.step("click[< prev]")[0] for _ in range(2)] == [item, last]
    assert env.step("click[back to search]")[0] == start(env).page


@pytest.mark.parametrize(("reward", "partial"), [("score", 3 / 5), ("success", 0)])
def test_buying(reward, partial, tmp_path):
    env = shop(tmp_path, reward=reward)
    for seed in range(2):
        goal = start(env, seed).goal
        assert shop_for(env, goal.product.asin, goal.options, "boots")[1:] == (1, True, False, {"success": True})
        assert shop_for(start(env, seed), goal.product.asin, {}, "boots")[1] == pytest.approx(partial)


def test_fields_in_any_letter_case_and_lists_as_text(tmp_path):
    def saved(cells):
        return {name.upper(): json.dumps(cell) if isinstance(cell, dict) else cell for name, cell in cells.items()}

    (other := tmp_path / "other").mkdir()
    (other / "items_shuffle_1000.json").write_text(json.dumps(list(map(saved, PRODUCTS))))
    (other / "items_ins_v2_1000.json").write_text(json.dumps({"A1": saved(NOTE), "A2 ": saved(NOTE)}))
    assert WebShop(str(other)).catalogue.goals == shop(tmp_path).catalogue.goals


def test_bad_files(tmp_path):
    with pytest.raises(UserError, match=r"items_shuffle_1000\.json.*princeton-nlp/WebShop"):
        WebShop(str(tmp_path))
    with pytest.raises(UserError, match=r"row 1: .*pricing"):
        shop(tmp_path, [product("A1", TITLE, pricing="19,99 €")])


def test_an_expert_buys_the_target_for_500_real_goals(data):
    env = WebShop(str(data / "webshop"))
    train, val = ({goal.product.asin for goal in goals} for goals in (env.train, env.val))
    assert (len(env.train) + len(env.val), len(train) + len(val), train & val) == (6901, 415, set())
    # WebShop counts 6,910, of which 9 repeat another but for an option's letter case.
    right, wrong = [], []
    for seed in range(500):
        goal, other = start(env, seed).goal, env.val[seed % len(env.val)].product
        right.append(shop_for(env, goal.product.asin, goal.options, goal.product.title)[1])
        wrong.append(shop_for(start(env, seed), other.asin, {}, other.title)[1])
    assert right.count(1) >= 450
    assert 1 not in wrong
    assert WebShop(str(data / "webshop")).catalogue is env.catalogue
