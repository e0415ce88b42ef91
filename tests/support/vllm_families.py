"""The families of tests/support/families.py that train in the real vLLM, on a CPU.

After an update, vLLM's log-probs agree with the trainer's. Nemotron-H is run without experts, as vLLM's CPU build has
none without a gate.
"""

PLAIN = {"one rank": "qwen2", "two ranks": "qwen3", "tensor parallel": "llama"}
FAMILIES = [
    "gemma4", "gemma4_text", "gpt_oss", "lfm2", "mixtral", "nemotron_h", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text",
    "qwen3_5_text", "qwen3_moe", "qwen3_next",
]  # fmt: skip
