"""Find a model, and load it with fp32 master weights."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from fastragen.errors import ModelError, first_line
from fastragen.model.architecture import read_model_config
from fastragen.model.pretrained import Pretrained
from fastragen.model.weight_files import find_file


def inspect_model(name: str, tokenizer_name: str | None = None) -> tuple[Any, Any]:
    """The model's config and tokenizer. No weights are fetched."""
    config = read_model_config(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name or name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"cannot load the tokenizer of {name} ({first_line(error)})") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of missing files
        raise ModelError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    if tokenizer.chat_template is None and (path := find_file(tokenizer_name or name, "chat_template.json")):
        tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"]  # its processor's
    tokens = max(tokenizer.get_vocab().values()) + 1
    rows = config.get_text_config().vocab_size
    if tokens - len(tokenizer.added_tokens_decoder) > rows:
        raise ModelError(f"the tokenizer of {name} has {tokens} tokens, but the model only {rows}.")
    return config, tokenizer


def load_model(name: str) -> Any:
    """Load on the CPU, in fp32 whatever the checkpoint holds: in bf16, a small AdamW step rounds to nothing."""
    return Pretrained(name).load()


def end_tokens(model: Any) -> set[int]:
    listed = (getattr(source, "eos_token_id", None) for source in (model.generation_config, model.config))
    return {token for ids in listed if ids is not None for token in ([ids] if isinstance(ids, int) else ids)}
