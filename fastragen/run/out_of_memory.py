"""Say which setting to lower when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastragen.errors import RunError, first_line

_SHARD_MORE = "use more GPUs or LoRA, or set parallel.cpu_offload=true, which is several times slower"
_SHRINK_VLLM = "set rollout.gpu_memory below the share that it had, or raise rollout.tensor_parallel"
_SAVE_MEMORY = "train.activation_checkpointing=true, parallel.keep_gathered=false and rollout.vllm_sleep=true"
_ADVICE = {
    "loading": f"If vLLM was starting, {_SHRINK_VLLM}; otherwise {_SHARD_MORE}.",
    "trial": f"Lower train.token_budget, or set {_SAVE_MEMORY}. Failing those, {_SHARD_MORE}.",
    "native": "Lower rollout.max_active or train.token_budget.",
    "vllm": f"vLLM wakes beside the optimizer's state, so {_SHRINK_VLLM}. Failing that, {_SHARD_MORE}.",
    "export": "The export gathers one weight at a time. `fastragen export` makes it from a checkpoint, on the CPU.",
    "collapse": "Lower train.token_budget.",
    "diagnose": "The model must fit on one device. To use the CPU, set CUDA_VISIBLE_DEVICES to nothing.",
    "gradients": "Lower train.token_budget.",
    "update": (
        f"Lower train.token_budget, or set {_SAVE_MEMORY}. The keys and values of the longest episode are held "
        f"whatever the budget; rollout.max_context bounds them. If the run said that the engine keeps its memory, "
        f"rollout.cuda_graphs=false frees that. Failing those, {_SHARD_MORE}."
    ),
}


@contextmanager
def explaining_out_of_memory(activity: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # PyTorch's CUDA allocator, vLLM's own and PyTorch's CPU allocator have no error class in common.
        text = str(error).lower()
        if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
            raise RunError(f"Out of memory. {_ADVICE[activity]}\n{first_line(error)}") from error
        raise
