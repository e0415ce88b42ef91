"""The task on which the agent really learns, and the untrained model that `fastragen sft` starts from."""

import re
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from fastragen.config import Config
from fastragen.envs.common.grid import MOVES, NOT_A_MOVE
from fastragen.envs.common.splits import is_validation
from fastragen.envs.sokoban import Sokoban
from fastragen.rollout.formats.tag_template import ANSWER, END_ANSWER, END_THINK, THINK
from fastragen.rollout.formats.tags import SEPARATOR, system_prompt

SHAPE = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
_TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"


class Puzzles(Sokoban):
    """Sokoban with a fixed set of training puzzles, which recur as a data set's rows do."""

    def __init__(self, count: int | None, size: int, max_moves: int) -> None:
        super().__init__(size=size, max_moves=max_moves, view="grid")
        self.task_counts = {"train": count} if count else {}

    def reset(self, *, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self.task_counts and not is_validation(options):
            seed %= self.task_counts["train"]
        return super().reset(seed=seed, options=options)


def save_untrained(config: Config, folder: Path) -> None:
    task = Puzzles(**config.env.model_dump(exclude={"name"}))
    instruction = system_prompt(task.reset(seed=0)[1]["instruction"], config.rollout.max_actions or 2)
    tokenizer = _tokenizer(instruction, task.size)
    torch.manual_seed(0)
    special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    shape = AutoConfig.for_model("llama", vocab_size=len(tokenizer), **SHAPE, **special)
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _tokenizer(instruction: str, size: int) -> Any:
    """A phrase, a position, a move, a tile or a stretch of the border is one token, which keeps episodes short."""
    words = [
        *("?", "<end>", instruction, f"{NOT_A_MOVE}\n", THINK, END_THINK + ANSWER, END_ANSWER, f" {SEPARATOR} "),
        *("I am at", ", and must push", ".", *(f" {cell}" for cell in product(range(1, size - 1), repeat=2))),
        *("#" * size + "\n#", "#\n" + "#" * size, "#\n#", *"#_OX*PS"),
        *MOVES,
    ]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, words))), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=_TEMPLATE)
