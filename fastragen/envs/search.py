"""The task `search`: answer a question by searching passages, laid out as in HotpotQA, MuSiQue, SQuAD or a corpus."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fastragen.config.schema import Integer, Name, Positive
from fastragen.data.cells import Cells, is_blank, unpacked
from fastragen.data.images.cells import refuse_images
from fastragen.data.rows import Row
from fastragen.data.tables import Table, read_table
from fastragen.envs.task.data import DataTask, digest_of, shared
from fastragen.envs.task.http_client import Retries, Service, Url
from fastragen.errors import UserError

INSTRUCTION = (
    "Answer the question, with the help of a search engine. In each turn, answer search[your query] to be shown "
    "passages, or finish[your final answer], in as few words as you can."
)
LONGEST_COMMAND = 2000
LONGEST_RESULT = 4000
LEAST_OVERLAP = 0.3

_CONTEXT_NAMES = ("context", "paragraphs", "passages", "contexts", "ctxs")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LIST_AS_TEXT = re.compile(r"""\[\s*".*|\[('.*')?\]""", re.S)
# pandas saves 1874 as 1874.0, and a spreadsheet may put a no-break space after the 1. Neither would match 1874.
_SAVED_WHOLE_NUMBER = re.compile(r"(-?\d+(?:[\xa0\u202f]\d{3})*)(?:\.0)?")
_SPREADSHEET_ERROR = re.compile(r"#N/A|#(DIV/0|NULL|NUM|REF|VALUE)!|#NAME\?")

_TEXT_NAMES = ("text", "contents", "content", "paragraph_text", "passage", "sentences")


class Problem(NamedTuple):
    question: str
    answers: tuple[str, ...]
    passages: tuple[str, ...]

    @property
    def family(self) -> str:
        return self.question


@dataclass
class Search(DataTask[Problem]):
    """Search, then answer. The reward is 1 for an exact match, or else the F1 of the words if it is at least 0.3."""

    max_actions = 1
    needs_history = True

    corpus: Name | None = None
    url: Url | None = None
    timeout: Positive = 10.0
    retries: Retries = 3
    top_k: Annotated[Integer, Field(ge=1, le=20)] = 5
    question_column: Name | None = None
    answer_column: Name | None = None
    context_column: Name | None = None
    image_column: Literal[False] | None = None

    def __post_init__(self) -> None:
        if self.corpus is not None and self.url is not None:
            raise UserError("env.corpus and env.url each name what to search. Set only one.")
        if self.url is None:
            # Before the data is read, which may ask for the `data` extra: the `search` extra includes that.
            import_module("fastragen.envs.keyword_search")
        super().__post_init__()
        self.blocking = self.url is not None
        if self.blocking:
            self.retrieve = shared(f"retriever of {self}", self._remote)
        else:
            self.retrieve, self.data_digest = shared(f"retriever of {self}", self._local)

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self.problem = self.draw(seed, options)
        return self.problem.question, {"instruction": INSTRUCTION}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        verb, argument = parse_command(action)
        if verb == "search":
            return _show(self.retrieve(argument)), 0.0, False, False, {"success": False}
        if verb != "finish":
            return (
                "Answer search[a query] or finish[the answer].",
                0.0,
                False,
                False,
                {"success": False, "invalid": True},
            )
        given = _words(argument)
        expected = [_words(answer) for answer in self.problem.answers]
        overlap = max(_f1(given, words) for words in expected)
        return "Done.", overlap if overlap >= LEAST_OVERLAP else 0.0, True, False, {"success": given in expected}

    def read(self, table: Table) -> list[Problem]:
        question = table.column("question_column", self.question_column, "question", "query")
        answer = table.column("answer_column", self.answer_column, "answer", "answers", "golden_answers")
        context = None
        if self.corpus is None and self.url is None:
            try:
                context = table.column("context_column", self.context_column, *_CONTEXT_NAMES)
            except UserError as error:
                raise UserError(f"{error} Or give the passages with env.corpus, or a server with env.url.") from None

        def problem(row: Row) -> Problem:
            return Problem(
                row.text(question), _answers(row, answer), _context_passages(row, context) if context else ()
            )

        problems = table.each(problem)
        refuse_images(table, self.image_column, (problem.question for problem in problems))
        return problems

    def _local(self) -> tuple[Callable[[str], list[str]], str]:
        """Return a search of the passages, and a digest of all the task's data, which takes in any corpus."""
        from fastragen.envs.keyword_search import Index, content_words

        digest = self.data_digest
        if self.corpus is None:
            passages = sorted({passage for problem in (*self.train, *self.val) for passage in problem.passages})
        else:
            passages = _corpus_passages(read_table(self.corpus, skip_bad_rows=self.skip_bad_rows))
            digest = digest_of([digest, *passages])
        if not any(map(content_words, passages)):
            raise UserError(f"{self.corpus or self.data} has no passage with a word to search for.")
        index = Index(passages)
        return (lambda query: [passages[position] for position in index.search(query, self.top_k)]), digest

    def _remote(self) -> Callable[[str], list[str]]:
        """Search through a server that speaks the protocol of Search-R1's retriever."""
        service = Service(str(self.url), self.timeout, self.retries)

        def retrieve(query: str) -> list[str]:
            reply = service.post("", {"queries": [query], "topk": self.top_k, "return_scores": True})
            try:
                return [hit["document"]["contents"].replace("\n", ": ", 1) for hit in reply["result"][0][: self.top_k]]
            except (LookupError, TypeError, AttributeError):
                form = '{"result": [[{"document": {"contents": …}}, …]]}'
                raise ValueError(f"{self.url} must answer {form}, not {reply!r:.200}") from None

        try:
            retrieve("test")
        except (OSError, ValueError) as error:
            raise UserError(f"env.url: {error}") from None
        return retrieve


def parse_command(action: str) -> tuple[str, str]:
    """Split an action into its verb, in lower case, and its argument. Both are empty if it has another form."""
    found = re.fullmatch(r"(\w+)\s*\[(.*)\]", action.strip(), re.S) if len(action) <= LONGEST_COMMAND else None
    return (found[1].lower(), found[2].strip()) if found and found[2].strip() else ("", "")


def _show(passages: list[str]) -> str:
    """Format the passages that a search found.

    If there is too much, the longest passages are cut first, so that one cannot crowd out the rest.
    """
    lines = [f"[{number}] {passage}" for number, passage in enumerate(passages, 1)]
    room = LONGEST_RESULT - len(lines)
    for left, position in zip(
        range(len(lines), 0, -1), sorted(range(len(lines)), key=lambda n: len(lines[n])), strict=True
    ):
        lines[position] = lines[position][: room // left]
        room -= len(lines[position])
    return "\n".join(lines) or "Nothing was found."


def _words(answer: str) -> list[str]:
    """Split an answer into words, normalized as in HotpotQA. One that would vanish, like "The The", is kept."""
    answer = unicodedata.normalize("NFC", answer).lower()  # macOS stores an accent as a character of its own
    return re.sub(r"\b(a|an|the)\b", " ", answer.translate(_NO_PUNCTUATION)).split() or answer.split()


def _f1(given: list[str], expected: list[str]) -> float:
    if given != expected and any(words in (["yes"], ["no"]) for words in (given, expected)):
        return 0.0  # or "yes no" would earn two thirds on every such question
    return 2 * (Counter(given) & Counter(expected)).total() / (len(given) + len(expected))


def _answers(row: Row, column: str) -> tuple[str, ...]:
    """Return the answers that count: the cell's one or its list, and those in MuSiQue's `answer_aliases`."""
    cell = row.cells.get(column)
    if isinstance(cell, str) and _LIST_AS_TEXT.fullmatch(cell.strip()):
        cell = row.nested(column)
    values = cell if isinstance(cell, list) and cell else [cell]
    if isinstance(aliases := unpacked(row.cells.get("answer_aliases")), list):
        values = [*values, *filter(None, aliases)]
    values = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
    answers = [Row(row.source, row.place, {column: value}).text(column) for value in values]
    if _SPREADSHEET_ERROR.fullmatch(answers[0]):
        raise row.error(f"{column!r} holds the spreadsheet error {answers[0]}.")
    numbers = filter(None, map(_SAVED_WHOLE_NUMBER.fullmatch, answers))
    return tuple(dict.fromkeys([*answers, *("".join(number[1].split()) for number in numbers)]))


def _corpus_passages(table: Table) -> list[str]:
    """Return one passage for each row."""
    column = table.find(*_TEXT_NAMES)
    if column is None:
        raise UserError(f"{table.source} needs a column 'text' or 'contents'. It has: {table.listing()}.")

    def passage(row: Row) -> str:
        title = None if is_blank(row.cells.get("title")) else row.text("title")
        sentences = unpacked(row.cells.get(column))
        return _passage(title, sentences if sentences and _is_text_list(sentences) else row.text(column))

    return table.each(passage)


def _context_passages(row: Row, column: str) -> tuple[str, ...]:
    """Return the passages that come with one question."""
    context = row.cells.get(column)
    if isinstance(context, str) and not context.lstrip().startswith(("[", "{")):
        return (row.text(column),)
    context = row.nested(column)
    try:
        return tuple(_passage(title, text) for title, text in _pairs(context))
    except (TypeError, ValueError):
        raise row.error(
            f"{column!r} must list passages, as [title, [sentences]] pairs, objects with a title and a text, or texts, "
            f"not {context!r:.60}."
        ) from None


def _pairs(context: Any) -> list[tuple[Any, Any]]:
    """Return each passage's title and text."""
    if not isinstance(context, dict):
        return [_pair(entry) for entry in context]
    titles, texts = _pair(context)
    if isinstance(titles, list) and isinstance(texts, list):  # the Hub stores a list of objects as parallel lists
        return list(zip(titles, texts, strict=True))
    return [(titles, texts)]


def _pair(entry: Any) -> tuple[Any, Any]:
    if isinstance(entry, str):
        return None, entry
    if isinstance(entry, dict):
        cells = Cells(entry)
        return cells.get("title"), next((cells[name] for name in _TEXT_NAMES if cells.get(name) is not None), None)
    title, text = entry
    return title, text


def _passage(title: Any, text: Any) -> str:
    if _is_text_list(text):
        text = " ".join(sentence.strip() for sentence in text)
    if not isinstance(text, str) or isinstance(title, list | dict):
        raise TypeError
    return text if is_blank(title) else f"{title}: {text}"


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
