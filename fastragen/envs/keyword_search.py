"""The keyword index that `search` and `webshop` share. Importing it needs the `search` extra."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from fastragen.errors import missing_extra

try:
    import bm25s
    from bm25s.stopwords import STOPWORDS_EN
except ImportError:
    raise missing_extra("Keyword search", "search") from None

_STOPWORDS = frozenset(STOPWORDS_EN)


class Index:
    """BM25. Searching changes nothing, so all episodes share one."""

    def __init__(self, texts: Sequence[str]) -> None:
        vocabulary: dict[str, int] = {}
        ids = [[vocabulary.setdefault(word, len(vocabulary)) for word in content_words(text)] for text in texts]
        self._bm25 = bm25s.BM25()
        self._bm25.index((ids, vocabulary), show_progress=False)

    def search(self, query: str, count: int) -> list[int]:
        """The positions of the best texts that share a word with the query. Ties go to the earlier text."""
        if not (words := content_words(query)):
            return []
        scores = self._bm25.get_scores(words)
        cut = np.partition(scores, -count)[-count] if len(scores) > count else 0
        best = np.flatnonzero((scores >= cut) & (scores > 0))
        return best[np.argsort(-scores[best], kind="stable")][:count].tolist()


def content_words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text)  # an accent that is a character of its own would split its word
    return [word for word in re.findall(r"\w+", text.casefold()) if word not in _STOPWORDS]
