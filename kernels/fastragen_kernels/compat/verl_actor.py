"""Importing this makes verl's FSDP actor and reference compute each shared prefix once, and hold no logits.

Name it as `actor_rollout_ref.model.external_lib`. It needs only the kernels, and so runs with verl's own transformers.
"""

from collections.abc import Callable
from typing import Any

import torch
import verl
from tensordict import TensorDict
from torch import Tensor, nn
from transformers import AttentionInterface
from verl.utils import tensordict_utils
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.utils.losses import ppo_loss

from fastragen_kernels import TreePlan, linear_logprobs, merge_prefixes, tree_attention

# Their tokens meet only in transformers' attention interface, which gets the model's keywords, and their logits are
# the head's output as it is. Each is tested.
MODEL_TYPES = "llama", "mistral", "qwen2", "qwen3", "qwen3_moe"
_IMPLEMENTATION = "fastragen_tree"
_LEAST_TEMPERATURE = 1e-8  # verl's own
_SUMS_OVER_ROWS = "vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "cispo"
_NEED_LOGITS = "calculate_sum_pi_squared", "distillation_use_topk"


class SharingEngine(FSDPEngineWithLMHead):
    def _build_module(self) -> nn.Module:
        if obstacle := self._obstacle():
            raise ValueError(f"{__name__} cannot share prefixes: {obstacle}")
        model = super()._build_module()
        model.config._attn_implementation = _IMPLEMENTATION
        self._head = model.get_output_embeddings()
        self._head.forward = self._score  # FSDP gathers the weight for this call, and for its backward pass
        return model

    def _build_lora_module(self, module: Any) -> nn.Module:
        module = super()._build_lora_module(module)
        if module.get_output_embeddings() is not self._head:
            raise ValueError(f"{__name__} cannot train an adapter on lm_head. Leave it out of model.target_modules")
        return module

    def _obstacle(self) -> str | None:
        config = self.model_config.hf_config
        if config.model_type not in MODEL_TYPES:
            return f"it knows {', '.join(MODEL_TYPES)}, but this is a {config.model_type} model"
        if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
            return f"{rope} rotary embeddings depend on the length of the whole sequence"
        if config.attention_dropout:
            return "its attention has no dropout. Set +actor_rollout_ref.model.override_config.attention_dropout=0"
        if self.use_ulysses_sp:
            return "it keeps a sequence on one GPU. Set ulysses_sequence_parallel_size=1"
        if self.model_config.use_fused_kernels:
            return "it has a fused head of its own. Set actor_rollout_ref.model.use_fused_kernels=False"
        return None

    def forward_backward_batch(self, data: TensorDict, loss_function: Callable, forward_only: bool = False) -> Any:
        """Sort the rows, so that those with one prompt meet in a micro-batch, unless that would change the loss."""
        if not (forward_only or _is_a_sum_over_rows(loss_function)):
            return super().forward_backward_batch(data, loss_function, forward_only)
        keys = [row.numpy().tobytes() for row in data["input_ids"].cpu().unbind()]
        order = torch.tensor(sorted(range(len(keys)), key=keys.__getitem__))
        by_prompt = tensordict_utils.index_select_tensor_dict(data, order)
        result = super().forward_backward_batch(by_prompt, loss_function, forward_only)
        for name, values in result["model_output"].items():
            rows = values.unbind()
            as_given = [rows[place] for place in order.argsort().tolist()]
            result["model_output"][name] = torch.nested.as_nested_tensor(as_given, layout=torch.jagged)
        return result

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict[str, Any], Tensor]:
        """Return the model's inputs, and where the scores go among the micro-batch's tokens, laid end to end."""
        for option in _NEED_LOGITS:
            if tensordict_utils.get_non_tensor_data(micro_batch, option, False):
                raise ValueError(f"{option} needs the logits, which {__name__} never holds")
        temperatures = torch.as_tensor(micro_batch["temperature"]).unique().tolist()
        if len(temperatures) > 1:
            raise ValueError(f"{__name__} takes one temperature for a batch, not {temperatures}")
        ids = micro_batch["input_ids"]
        merged = merge_prefixes([row[:-1] for row in ids.cpu().unbind()])
        # verl wants each token's log-prob at the token before it, and reads only those of the responses.
        rows = torch.cat([torch.cat([own, own.new_full([1], -1)]) for own in merged.rows]).to(ids.device)
        starts = ids.offsets()[:-1]
        first_wanted = (starts + _prompt_lengths(micro_batch) - 1).repeat_interleave(ids.offsets().diff())
        slots = ((rows >= 0) & (torch.arange(len(rows), device=ids.device) >= first_wanted)).nonzero()[:, 0]
        self._scored = rows[slots], ids.values()[slots + 1], max(temperatures[0], _LEAST_TEMPERATURE)
        inputs = {
            "input_ids": merged.tokens[None].to(ids.device),
            "position_ids": merged.positions[None].to(ids.device),
        }
        return inputs | {"tree_plan": TreePlan(merged.parents)}, slots

    def _score(self, hidden: Tensor) -> Tensor:
        """Stand in for the head. The model returns the stacked log-probs and entropies as its logits."""
        rows, labels, temperature = self._scored
        wanted = hidden[0].float().index_select(0, rows).to(hidden.dtype)  # a row's gradients are summed in fp32
        return torch.stack(linear_logprobs(wanted, self._head.weight, labels, self._head.bias, temperature))

    def prepare_model_outputs(self, output: Any, output_args: Tensor, micro_batch: TensorDict, **_: Any) -> dict:
        ids = micro_batch["input_ids"]
        both = output.logits.new_zeros(2, len(ids.values())).index_copy(1, output_args, output.logits)
        logprobs, entropy = (torch.nested.nested_tensor_from_jagged(values, ids.offsets()) for values in both)
        wants_entropy = tensordict_utils.get_non_tensor_data(micro_batch, "calculate_entropy", False)
        return {"log_probs": logprobs} | ({"entropy": entropy} if wants_entropy else {})


def _is_a_sum_over_rows(loss: Any) -> bool:
    if getattr(loss, "func", None) is not ppo_loss or (config := loss.keywords.get("config")) is None:
        return False
    divides_by_the_longest = config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None
    return config.policy_loss.get("loss_mode", "vanilla") in _SUMS_OVER_ROWS and not divides_by_the_longest


def _prompt_lengths(batch: TensorDict) -> Tensor | int:
    if "prompts" not in batch:  # supervised data, in which any token may be scored
        return 1
    prompts = batch["prompts"]
    return prompts.offsets().diff() if prompts.is_nested else batch["attention_mask"][:, : prompts.shape[1]].sum(1)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, tree_plan: TreePlan, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale, window = options["scaling"], options.get("sliding_window")
    return tree_attention(query, key, value, tree_plan, scale=scale, window=window)[None], None


def _register() -> None:
    if not verl.__version__.startswith("0.9."):
        raise ImportError(f"{__name__} overrides private methods of verl 0.9, but this is {verl.__version__}")
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    for by_device in EngineRegistry._engines["language_model"].values():
        by_device.update({device: SharingEngine for device, own in by_device.items() if own is FSDPEngineWithLMHead})


_register()
