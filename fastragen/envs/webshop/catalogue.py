"""WebShop's products and goals, read from its own files."""

import json
import random
import re
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from fastragen.data.cells import Cells, unpacked
from fastragen.data.tables import read_table
from fastragen.data.text import read_text
from fastragen.envs.keyword_search import Index
from fastragen.errors import UserError

MOST_GOALS_A_PRODUCT = 10_000


class Product(NamedTuple):
    asin: str
    title: str
    description: str
    bullets: list[str]
    price: float
    options: dict[str, list[str]]
    query: str
    categories: set[str]
    attributes: list[str]


class Goal(NamedTuple):
    product: Product
    request: str
    attributes: list[str]
    options: dict[str, str]
    cap: float

    @property
    def question(self) -> str:
        wishes = [f"{name}: {value}" for name, value in self.options.items()]
        return (
            f"{self.request.rstrip('.')}, with {', and '.join([*wishes, f'price lower than {self.cap:.2f} dollars'])}"
        )

    @property
    def family(self) -> str:
        return self.product.asin


class Catalogue:
    def __init__(self, products_file: Path, goals_file: Path) -> None:
        notes = _read_notes(goals_file)
        by_asin: dict[str, Product] = {}
        for row in read_table(str(products_file)).rows:
            try:
                item = _product(row.cells, notes)
            except KeyError as error:
                raise row.error(f"the product has no {error}.") from None
            except (TypeError, AttributeError, ValueError) as error:
                raise row.error(f"the product is not in WebShop's format: {error}.") from None
            by_asin.setdefault(item.asin, item)  # WebShop's larger files repeat some
        self.products = list(by_asin.values())
        self.goals = [goal for item in self.products for goal in _goals(item, notes.get(item.asin, {}))]
        if not self.goals:
            raise UserError(f"{goals_file} has no instruction for any product in {products_file}.")
        self._index = Index([_searchable(item) for item in self.products])

    def search(self, query: str, count: int) -> list[Product]:
        return [self.products[position] for position in self._index.search(query, count)]


def _read_notes(path: Path) -> dict[str, dict[str, Any]]:
    try:
        notes = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    if not isinstance(notes, dict):
        raise UserError(f"{path} must map each product's asin to its attributes and instruction.")
    notes = {asin.strip(): Cells(note) if isinstance(note, dict) else note for asin, note in notes.items()}
    for asin, note in notes.items():
        lists = (
            [note.get(key) or [] for key in ("attributes", "instruction_attributes")] if isinstance(note, dict) else [0]
        )
        texts = all(isinstance(values, list) and all(isinstance(value, str) for value in values) for values in lists)
        if not texts or not isinstance(note.get("instruction") or "", str):
            raise UserError(f"{path}: {asin!r} must have lists of attributes and a text instruction, not {note!r:.60}.")
    return notes


def _product(cells: dict[str, Any], notes: dict[str, dict[str, Any]]) -> Product:
    asin = cells["asin"].strip()
    bullets = unpacked(cells.get("small_description")) or []
    options = {
        name.strip().lower(): list(
            dict.fromkeys(filter(None, (_option(Cells(choice)["value"]) for choice in choices or ())))
        )
        for name, choices in (unpacked(cells.get("customization_options")) or {}).items()
    }
    return Product(
        asin,
        cells["name"].strip(),
        (cells.get("full_description") or "").strip(),
        [bullet.strip() for bullet in ([bullets] if isinstance(bullets, str) else bullets)],
        _price(cells.get("pricing")),
        {name: values for name, values in sorted(options.items()) if values},
        cells["query"].strip().lower(),
        {level.strip() for level in cells["product_category"].split("›")},  # noqa: RUF001
        notes.get(asin, {}).get("attributes") or [],
    )


def _option(value: str) -> str:
    return " ".join(value.replace("/", " | ").lower().split())


def _price(pricing: Any) -> float:
    """Read a price. Of a range, take the low end."""
    if pricing is None or not str(pricing).strip():
        return 100.0
    if not (found := re.match(r"\s*\$?\s*(\d+(,\d{3})*(\.\d+)?)(?![\d,.])", str(pricing))):
        raise ValueError(f"its pricing must be empty or like $1,234.50, not {pricing!r:.40}")
    return float(found[1].replace(",", ""))


def _searchable(item: Product) -> str:
    options = (value for values in item.options.values() for value in values)
    return " ".join([item.title, item.description, *item.bullets[:1], *options])


def _goals(item: Product, note: dict[str, Any]) -> list[Goal]:
    """Return a goal for each choice of a product's options. Its price cap is 10 to 40 dollars above the price."""
    if not note.get("instruction"):
        return []
    cap = 10.0 * (item.price // 10 + random.Random(item.asin).randint(2, 4))
    attributes = note.get("instruction_attributes") or []
    return [
        Goal(item, note["instruction"].strip(), attributes, dict(zip(item.options, chosen, strict=True)), cap)
        for chosen in islice(product(*item.options.values()), MOST_GOALS_A_PRODUCT)
    ]
