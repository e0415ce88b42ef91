"""A small transformer that has been taught to name a lake's holes, and then to cross it."""

import random
import re
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, get_cosine_schedule_with_warmup

from bench.study.lake import WORDINGS, name, script
from fastragen.config.schema import Config
from fastragen.envs.frozen_lake import FrozenLake
from fastragen.envs.grids import MOVES
from fastragen.rollout.formats.tags import ANSWER, END_ANSWER, END_THINK, SEPARATOR, THINK, system_prompt, tag_template

SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
BATCH, RATE = 32, 2e-3
_TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"


def warm_start(config: Config, folder: Path, steps: int = 700) -> None:
    """Its lakes are from the training split, and from seeds that no run draws."""
    lake, rng = FrozenLake(**config.env.model_dump(exclude={"name"})), random.Random(0)
    instruction = system_prompt(lake.reset(seed=0)[1]["instruction"], config.rollout.max_actions or 1)
    chat = tag_template(tokenizer := _tokenizer(instruction, lake.size))
    torch.manual_seed(0)
    special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", vocab_size=len(tokenizer), **SHAPE, **special)
    )
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.98), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    for step in range(steps):
        boards = [lake.reset(seed=step * BATCH + row)[0] for row in range(BATCH)]
        pairs = [(chat.opening(instruction, board), chat.continuation(script(board, rng))) for board in boards]
        tokens = _padded([prompt + reply for prompt, reply in pairs], 0)
        labels = _padded([[-100] * len(prompt) + reply for prompt, reply in pairs], -100)
        model(tokens, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    unfinished = folder.with_suffix(".partial")
    model.save_pretrained(unfinished)
    tokenizer.save_pretrained(unfinished)
    unfinished.rename(folder)


def _tokenizer(instruction: str, size: int) -> Any:
    """A phrase, a cell, a move or a row of the lake is one token, which keeps episodes short."""
    inner = ["".join(tiles) for tiles in product("_O", repeat=size - 1)]
    rows = [row for rest in inner for tile in "_OPG" for row in (tile + rest, rest + tile)]
    words = [
        *("?", "<end>", "\n", instruction, THINK, END_THINK + ANSWER, END_ANSWER),
        *(phrase for phrases in WORDINGS for phrase in phrases),
        *map(name, product(range(size), range(size))),
        *(move + SEPARATOR for move in MOVES),
        *dict.fromkeys(rows),
    ]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, words))), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=_TEMPLATE)


def _padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])
