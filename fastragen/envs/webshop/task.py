"""WebShop (Yao et al. 2022): find and buy a product that meets a request."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from fastragen.errors import UserError, missing_extra

if not (find_spec("bm25s") and find_spec("rapidfuzz")):
    raise missing_extra("The webshop task", "webshop")

from rapidfuzz import fuzz, utils

from fastragen.config.schema import Name
from fastragen.envs.keyword_search import content_words
from fastragen.envs.search import parse_command
from fastragen.envs.task.data import Share, digest_of, shared
from fastragen.envs.task.splits import Split, divide, is_validation
from fastragen.envs.webshop.catalogue import Catalogue, Goal, Product

INSTRUCTION = (
    "You are in an online shop. Buy the product that best meets the request. Your answer is one of the page's actions: "
    "search[some words], or click[a label]. Click the options that you want before you click buy now."
)
RESULTS = 50
PER_PAGE = 10

Links = dict[str, Callable[[], None]]


class WebShop:
    max_actions = 1

    def __init__(
        self,
        data: Name,
        products_file: Name = "items_shuffle_1000.json",
        goals_file: Name = "items_ins_v2_1000.json",
        val_share: Share = 0.1,
        reward: Literal["score", "success"] = "score",
    ) -> None:
        files = [Path(data).expanduser().absolute() / name for name in (products_file, goals_file)]
        self.catalogue, self.data_split = shared(f"{files} {val_share}", partial(_load, files, val_share))
        self.train, self.val = self.data_split.train, self.data_split.val
        self.task_counts = {"train": len(self.train), "val": len(self.val)}
        self.data_digest = shared(
            f"digest of {files}", lambda: digest_of(goal.question for goal in self.catalogue.goals)
        )
        self.reward = reward

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        goals = self.val if is_validation(options) else self.train
        self.goal: Goal = goals[seed % len(goals)]
        self.score: float | None = None
        self._show_search()
        return self.page, {"instruction": INSTRUCTION}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        verb, argument = parse_command(action)
        label = " ".join(argument.lower().split())
        if verb == "search" and not self.links:
            self.results = self.catalogue.search(argument, RESULTS)
            self._show_results(0)
        elif verb == "click" and label in self.links:
            self.links[label]()
        else:
            return f"That is not an action here.\n{self.page}", 0.0, False, False, {"success": False, "invalid": True}
        if self.score is None:
            return self.page, 0.0, False, False, {"success": False}
        success = self.score == 1
        return "Bought.", self.score if self.reward == "score" else float(success), True, False, {"success": success}

    def _show(self, texts: list[str], links: Links) -> None:
        actions = ", ".join(f"click[{label}]" for label in links) or "search[some words]"
        self.page = " [SEP] ".join(["Request:", self.goal.question, *texts]) + f"\nActions: {actions}"
        self.links = links

    def _show_search(self) -> None:
        self._show(["Search"], {})

    def _show_results(self, page: int) -> None:
        self.page_number = page
        shown = self.results[page * PER_PAGE :][:PER_PAGE]
        links: Links = {"back to search": self._show_search}
        if page > 0:
            links["< prev"] = partial(self._show_results, page - 1)
        if (page + 1) * PER_PAGE < len(self.results):
            links["next >"] = partial(self._show_results, page + 1)
        texts = [f"Page {page + 1} ({len(self.results)} results)"]
        for item in shown:
            texts += [item.asin, item.title, f"${item.price:.2f}"]
            links[item.asin.lower()] = partial(self._show_item, item, {})
        self._show(texts, links)

    def _show_item(self, item: Product, chosen: dict[str, str]) -> None:
        back: Links = {"back to search": self._show_search, "< prev": partial(self._show_item, item, chosen)}
        links = back | {
            "< prev": partial(self._show_results, self.page_number),
            "description": partial(self._show, [item.description or "There is no description."], back),
            "features": partial(self._show, item.bullets or ["No features are listed."], back),
            "buy now": partial(self._buy, item, chosen),
        }
        texts = [item.title, f"Price: ${item.price:.2f}"]
        for name, values in item.options.items():
            texts += [f"{name}:", *values]
            for value in values:
                label = f"{name}: {value}" if value in links else value  # two options may share a value
                links[label] = partial(self._show_item, item, chosen | {name: value})
        self._show([*texts, *(f"Chosen {name}: {value}" for name, value in chosen.items())], links)

    def _buy(self, item: Product, chosen: dict[str, str]) -> None:
        self.score = score(self.goal, item, chosen)


def score(goal: Goal, bought: Product, chosen: dict[str, str]) -> float:
    """Return the share of the goal's attributes, options and price cap that a purchase meets, times its `_likeness`."""
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    attributes = sum(
        _matches(attribute, bought.attributes) or any(attribute.lower() in text for text in texts)
        for attribute in goal.attributes
    )
    options = sum(_matches(option, chosen.values()) for option in goal.options.values())
    met = attributes + options + (bought.price <= goal.cap)
    return _likeness(goal.product, bought) * met / (len(goal.attributes) + len(goal.options) + 1)


def _matches(wanted: str, offered: Iterable[str]) -> bool:
    return any(
        text == wanted or fuzz.token_set_ratio(text, wanted, processor=utils.default_process) > 85 for text in offered
    )


def _likeness(wanted: Product, bought: Product) -> float:
    """Rate from 0 to 1 whether a product is of the right type. Content words replace the original's spaCy nouns."""
    words = {word for word in content_words(wanted.title) if word.isalpha() and len(word) > 1}
    overlap = len(words & set(content_words(bought.title))) / len(words) if words else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    related = wanted.query == bought.query or len(wanted.categories & bought.categories) >= 2
    return 1.0 if related or overlap > 0.2 else 0.5


def _load(files: list[Path], val_share: float) -> tuple[Catalogue, Split[Goal]]:
    if missing := [path for path in files if not path.is_file()]:
        raise UserError(
            f"There is no file {missing[0]}. env.data is a folder with WebShop's product and instruction files, "
            "which `./setup.sh -d small` of https://github.com/princeton-nlp/WebShop downloads."
        )
    catalogue = Catalogue(*files)
    return catalogue, divide(str(files[1]), catalogue.goals, val_share)
