"""`shared_logprobs` on two ranks, under other people's wrappers. The gradients must be the mean of the plain ones."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from fastragen import shared_logprobs
from tests.support.families import make_model
from tests.support.helpers import assert_near, assert_same_gradients, take_gradients
from tests.support.padded import padded_batch, some_loss
from tests.support.reference import row_by_row


def batch_of(rank, step):
    """In the second step, one rank has nothing to score."""
    input_ids, attention_mask, loss_mask = padded_batch(2 * step + rank, prompts=(9, 14)[rank:])
    return input_ids, attention_mask, loss_mask * (step != 1 or rank == 0)


def sharded(model, apart=(), wraps=False):
    if wraps:
        apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    for layer in inner.model.layers:
        fully_shard(layer)
    if apart:
        fully_shard([inner.get_submodule(name) for name in apart])
    return fully_shard(model)


def with_lora(model, targets):
    return get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))


def check(model, wrap, checkpoints=False):
    plain, results = copy.deepcopy(model), []
    if checkpoints:
        model.gradient_checkpointing_enable()
    wrapped = wrap(model.train())
    for step in range(3):
        with torch.no_grad():  # as for old log-probs
            shared_logprobs(wrapped, *batch_of(dist.get_rank(), step))
        some_loss(*shared_logprobs(wrapped, *batch_of(dist.get_rank(), step))).backward()
        results += [some_loss(*row_by_row(plain, *batch_of(rank, step))) / 2 for rank in range(2)]
    sum(results).backward()
    found = {
        name.replace("._checkpoint_wrapped_module", ""): getattr(gradient, "full_tensor", gradient.clone)()
        for name, gradient in take_gradients(model).items()
    }
    assert_same_gradients(found, take_gradients(plain), 1e-4)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check(make_model("qwen2"), DistributedDataParallel, checkpoints=True)
    check(make_model("gemma2"), partial(DistributedDataParallel, find_unused_parameters=True))
    check(with_lora(make_model("llama"), "all-linear"), DistributedDataParallel, checkpoints=True)
    check(make_model("qwen2"), sharded, checkpoints=True)
    check(make_model("llama"), partial(sharded, apart=["lm_head"], wraps=True))
    check(make_model("granite"), partial(sharded, apart=["model.norm", "lm_head"]))
    check(with_lora(make_model("llama"), ["q_proj", "lm_head"]), partial(sharded, apart=["base_model.norm", "lm_head"]))
    check(make_model("qwen3_5_text"), sharded, checkpoints=True)
    check(make_model("bloom"), DistributedDataParallel)
    plain, rounding = make_model("granite"), MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    model = fully_shard(copy.deepcopy(plain), mp_policy=rounding)
    assert_near(shared_logprobs(model, *padded_batch())[0], row_by_row(plain, *padded_batch())[0], 1e-5)
    dist.destroy_process_group()
