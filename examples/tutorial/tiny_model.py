"""Make a tiny untrained Llama whose tokens are the words of one task. It trains in seconds on a CPU.

python examples/tutorial/tiny_model.py FILE.py:CLASS FOLDER

The task needs an `expert` method. A word that neither the task nor its expert uses in a first turn becomes `<unk>`.
"""

import re
import runpy
import sys

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SHAPE = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
TAGS = ["<unk>", "<end>", "<think>", "</think>", "<answer>", "</answer>"]
TOKEN = r"</?\w+>| ?\d+| ?[^\W\d]+|\W"  # a tag, a number or word with the space before it, or any other character
TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"


def words_of(task):
    words = set()
    for seed in range(2000):
        observation, _ = task.reset(seed=seed, options={"split": "train"})
        reasoning, actions = task.expert()
        for text in (observation, reasoning, *actions):
            words.update(re.findall(TOKEN, text))
    return sorted(words)


def make_tokenizer(words):
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(TAGS + words))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(TOKEN), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)


def main(task_name, folder):
    file, _, name = task_name.rpartition(":")
    tokenizer = make_tokenizer(words_of(runpy.run_path(file)[name]()))
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id, **SHAPE)
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"{folder} has {model.num_parameters():,} parameters and a vocabulary of {len(tokenizer)} tokens.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
