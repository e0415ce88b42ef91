"""The tasks' speed and memory, and how much their search finds."""

import json
import time
import timeit
import tracemalloc

from fastragen.envs.math.judge import is_right
from fastragen.envs.search import Search
from fastragen.envs.sokoban import Sokoban
from fastragen.envs.webshop.catalogue import Catalogue
from fastragen.envs.webshop.task import WebShop
from tests.support.experts import shop_for
from tests.support.math_answers import LOOPS

TRAIN = {"split": "train"}


def cost(build):
    """Seconds, and the MiB that the result holds. Tracing is slow, so it has a run of its own."""
    start = time.perf_counter()
    build()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    kept = build()  # noqa: F841
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return seconds, size / 2**20


def test_sokoban_generation(note):
    start = time.perf_counter()
    boards = {Sokoban().reset(seed=seed, options=TRAIN)[0] for seed in range(2000)}
    note(f"sokoban: {2000 / (time.perf_counter() - start):.0f} puzzles a second, {len(boards)} of 2000 distinct")
    assert len(boards) > 1000


def test_webshop_episodes_share_one_catalogue(data, note):
    folder = data / "webshop"

    def episodes():
        shops = [WebShop(str(folder)) for _ in range(128)]
        for seed, shop in enumerate(shops):
            shop.reset(seed=seed, options=TRAIN)
            shop.step(f"search[{shop.goal.request}]")
        return shops

    assert len({id(shop.catalogue) for shop in episodes()}) == 1
    one = cost(lambda: Catalogue(folder / "items_shuffle_1000.json", folder / "items_ins_v2_1000.json"))
    many = cost(episodes)
    note(
        f"webshop: a catalogue takes {one[0]:.2f} s and {one[1]:.1f} MiB; "
        f"128 episodes with a search each add {many[0] / one[0]:.2f}× that time and {many[1] / one[1]:.2f}× that memory"
    )


def test_webshop_recall(data, note):
    shop, ranks, bought = WebShop(str(data / "webshop")), {"title": [], "request": []}, 0
    for seed in range(500):
        shop.reset(seed=seed, options=TRAIN)
        target = shop.goal.product
        for name, query in (("title", target.title), ("request", shop.goal.question)):
            results = shop.catalogue.search(query, 50)
            ranks[name].append(results.index(target) if target in results else 50)
        bought += shop_for(shop, target.asin, shop.goal.options, target.title)[4]["success"]
    note(f"webshop: the expert buys the target for {bought} of 500 goals")
    for name, found in ranks.items():
        note(
            f"  recall by its {name}: "
            + ", ".join(f"{sum(r < k for r in found) / 500:.1%} at {k}" for k in (1, 10, 50))
        )
    assert bought >= 450


def test_search_recall(data, note):
    file = data / "hotpotqa/train_100.json"
    env, shares = Search(str(file)), []
    for row in json.loads(file.read_text()):
        shown, titles = env.step(f"search[{row['question']}]")[0], {title for title, _ in row["supporting_facts"]}
        shares.append(sum(f"] {title}: " in shown for title in titles) / len(titles))
    note(
        f"search: one search for the question shows {sum(shares) / len(shares):.1%} of the supporting paragraphs, "
        f"and both for {shares.count(1)} of {len(shares)} questions"
    )
    assert any(shares)


def test_math_judges_a_reply_in_proportion_to_its_length(note):
    """128,000 characters are about 32,000 tokens. No reply ends in a box, so all of each is searched."""

    def seconds(loop, length):
        reply = "So " + loop * (length // len(loop)) + "z"
        return min(timeit.repeat(lambda: is_right("18", reply), timer=time.process_time, number=1, repeat=5))

    times = {loop: (seconds(loop, 12_800), seconds(loop, 128_000)) for loop in LOOPS}
    ratios = {loop: long / short for loop, (short, long) in times.items()}
    working = LOOPS[0]
    note(
        f"math: 128,000 characters of working take {times[working][1] * 1e3:.0f} ms, {ratios[working]:.1f}× as long as "
        f"12,800. Of {len(LOOPS)} repeated texts, the largest ratio is {max(ratios.values()):.1f}×, for "
        f"{max(ratios, key=ratios.get)!r}, and the longest time {max(long for _, long in times.values()) * 1e3:.0f} ms"
    )
