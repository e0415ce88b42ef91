"""vLLM's own speculative decoding, which a user may turn on under `rollout.vllm`.

It is not what `rollout.drafts` promises. vLLM accepts a draft by a random number of its own, and not by comparing it
with the token that it would have sampled. So the distribution stays the same, but the seed gives other tokens.
"""

from collections.abc import Callable
from typing import Any

from fastragen.config.schema import RolloutConfig
from fastragen.errors import UserError

_SWITCHES = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
OTHER_SAMPLERS = (*_SWITCHES, "enable_batch_sharded_sampling")  # whose logits cannot be restricted
_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")
_LOSSLESS = ("standard", "block")


def check_speculation(rollout: RolloutConfig) -> None:
    """Refuse speculative decoding that needs weights which vLLM never gets, or that samples from another policy."""
    if rollout.truncates and (other := next(filter(rollout.vllm.get, OTHER_SAMPLERS), None)):
        raise UserError(
            f"Under rollout.vllm.{other}, the tokens that rollout.top_p and rollout.top_k leave cannot be recorded for "
            "the trainer. Remove one of them."
        )
    switch = next((name for name in _SWITCHES if rollout.vllm.get(name) is not None), None)
    if switch is None:
        return
    key = f"rollout.vllm.{switch}"
    if rollout.drafts == 0:
        raise UserError(f"rollout.drafts=0 turns drafts off, and {key} turns them on. Remove one of them.")
    given = rollout.vllm.get("speculative_config") or {}
    if not isinstance(given, dict):
        raise UserError(f"{key} must hold keys, as in `{{method: ngram, num_speculative_tokens: 4}}`.")
    options = {str(name).replace("-", "_"): value for name, value in given.items()}  # as vLLM reads them
    method = options.get("method") or rollout.vllm.get("spec_method")
    if method not in _WITHOUT_WEIGHTS:
        raise UserError(
            f"{key} needs one of the methods {', '.join(_WITHOUT_WEIGHTS)}, not {method!r}. vLLM gets only the "
            "policy's weights, so a draft model's would be random."
        )
    # The log-probs would still be the policy's, so the gap between engine and trainer would not show this.
    if (rule := options.get("rejection_sample_method", "standard")) not in _LOSSLESS:
        raise UserError(
            f"rollout.vllm.speculative_config.rejection_sample_method must be {' or '.join(_LOSSLESS)}, not {rule!r}. "
            "Only with those are replies sampled from the policy."
        )


def count_scheduled_tokens(llm: Any, count: Callable[[int], None]) -> None:
    """Call `count` with the number of tokens in each of vLLM's passes. Its outputs do not show rejected drafts."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    schedule = scheduler.schedule

    def schedule_and_count(*arguments: Any, **options: Any) -> Any:
        scheduled = schedule(*arguments, **options)
        count(scheduled.total_num_scheduled_tokens)
        return scheduled

    scheduler.schedule = schedule_and_count
