"""A small untrained model for `fastragen sft`. Its tokens are a task's phrases, so episodes are short."""

import re
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"


def save_untrained(phrases: list[str], folder: Path, width: int = 96, layers: int = 3) -> None:
    """Any other stretch of text becomes one unknown token."""
    words = ["?", "<end>", *phrases]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, words))), "isolated")
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=_TEMPLATE)
    torch.manual_seed(0)
    special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    sizes = {"hidden_size": width, "intermediate_size": 256, "num_hidden_layers": layers, "num_attention_heads": 4}
    shape = AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes, **special)
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
