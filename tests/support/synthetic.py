"""Models, a tokenizer and a task made on the spot, for checks that cannot download anything."""

import zlib

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
CORPUS = (
    "Walk to the goal. The moves are up, down, left and right. You are at A1. Goal: up. Say something. "
    "Reply as <think>your reasoning.</think><answer>your answer</answer>. system user assistant"
)

TINY = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 384, "max_position_embeddings": 2048,
    "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": 2, "pad_token_id": None,
}  # fmt: skip
QWEN25_05B = {
    "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14,
    "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 151936, "max_position_embeddings": 32768,
    "initializer_range": 0.02, "tie_word_embeddings": True,
}  # fmt: skip
QWEN25_3B = QWEN25_05B | {
    "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16,
    "head_dim": 128,
}  # fmt: skip
QWEN35_08B = {
    "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8,
    "num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "vocab_size": 248320, "max_position_embeddings": 262144,
    "initializer_range": 0.02, "tie_word_embeddings": True,
}  # fmt: skip
SMOLLM2_135M = {
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
    "num_key_value_heads": 3, "head_dim": 64, "vocab_size": 49152, "initializer_range": 0.02,
    "tie_word_embeddings": True,
}  # fmt: skip
BYTE_WORDS = "the goal to are up"  # each is one token of byte_tokenizer


def random_model(model_type="qwen2", seed=0, attention="eager", **shape):
    """Eager attention by default, because it is the one that honours every option, such as Gemma 2's soft cap."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **(TINY | shape))
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32).eval()


def byte_tokenizer(template=CHATML):
    """Byte-level BPE. As in real ones, a tag spans several tokens and can share one with its neighbours."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=360,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def save_model(folder, model):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


class Lottery:
    """Rewards are a hash of the task and the action, so they vary even under a random model."""

    max_actions = 1

    def __init__(self, prompt_words=4):
        self.prompt_words = prompt_words

    def reset(self, *, seed, options):
        self.seed = seed
        return f"Task {seed}." + " goal" * self.prompt_words, {"instruction": "Say something."}

    def step(self, action):
        reward = zlib.crc32(f"{self.seed}{action}".encode()) % 100 / 100
        return f"That earned {reward}.", reward, False, False, {"success": reward > 0.5}
