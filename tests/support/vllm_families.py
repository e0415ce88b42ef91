"""How far each family of tests/support/families.py is tested in the real vLLM, on a CPU. One not listed is not run.

"runs": it trains, and after an update vLLM's log-probs agree with the trainer's.
Nemotron-H is run without experts, as vLLM's CPU build has none without a gate.
"""

FAMILIES = {
    "gemma4": "runs",
    "gemma4_text": "runs",
    "gpt_oss": "runs",
    "lfm2": "runs",
    "mixtral": "runs",
    "nemotron_h": "runs",
    "qwen3_5": "runs",
    "qwen3_5_moe": "runs",
    "qwen3_5_moe_text": "runs",
    "qwen3_5_text": "runs",
    "qwen3_moe": "runs",
    "qwen3_next": "runs",
}
