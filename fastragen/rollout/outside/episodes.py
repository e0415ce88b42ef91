"""An outside model's episodes. They have no token ids, so every position in them is 0."""

from dataclasses import dataclass

from fastragen.episode import Episode, Turn


@dataclass
class TextTurn(Turn):
    is_cut_off: bool = False
    usage: dict[str, int] | None = None  # the server's `prompt_tokens` and `completion_tokens`, if it gave them


class TextEpisode(Episode):
    @property
    def usable(self) -> bool:
        return self.error is None and bool(self.turns)


def text_turns(episodes: list[Episode]) -> list[TextTurn]:
    return [turn for episode in episodes for turn in episode.turns if isinstance(turn, TextTurn)]
