"""Estimate the most memory that one rank needs, in the update and in the rollout. All sizes are in bytes."""

import math
from dataclasses import dataclass, replace

import torch

from fastragen.config.schema import Config
from fastragen.engines.native.cache import GROWTH
from fastragen.engines.native.drafts import most_rows
from fastragen.engines.native.states import state_capacity
from fastragen.model.hf.layer_sizes import RecurrenceSizes
from fastragen.startup.machine import GIB, Machine
from fastragen.startup.shape import Shape, Weights
from fastragen.startup.vllm_memory import SLEEPING, VllmNeeds
from fastragen_kernels import HELD_LOGITS
from fastragen_kernels.tree import LONGEST_CHUNK, TILE_SIDE, Load, fla_runs_on_any_gpu

# The share of a device that a run may plan to fill. The rest is for fragmentation and for errors of this estimate.
USABLE_SHARE = 0.92
# A config does not say how long a task's observations are.
OBSERVATION_TOKENS = 256

_GPU_RUNTIME = 2 * GIB  # CUDA's context, NCCL, cuBLAS and graphs
_CPU_RUNTIME = GIB // 2  # Python, torch and transformers
_KEPT_LOGITS = {"triton": 1280 << 20, "torch on a GPU": GIB, "torch": 224 << 20}  # the fused head's limits
_MOST_CACHED_TOKENS = 2**31 - 1  # the cache's slots are 32-bit numbers
_LEAST_KEPT_CACHE = GIB // 2  # so that a cache which is small, but larger than estimated, is kept too

Parts = dict[str, int]


@dataclass(frozen=True)
class Settings:
    """What `auto` stands for in a config, once it is decided."""

    token_budget: int
    recompute: bool  # whether a full pass recomputes its activations
    fuse_layers: bool
    keep_gathered: bool
    vllm_sleeps: bool
    vllm_share: float = 0.0  # of the device's memory; 0 with the native engine
    keeps_engine: bool = False  # whether the native engine's weights, cache and CUDA graphs outlast the update

    @property
    def prefill_tokens(self) -> int:
        """The native engine's budget. A larger one would take memory from its cache, and gain little."""
        return min(self.token_budget, 4096)


@dataclass(frozen=True)
class Estimate:
    config: Config
    shape: Shape
    machine: Machine
    settings: Settings

    @property
    def phases(self) -> dict[str, Parts]:
        """The parts of the memory in each phase. A model with nothing to train has no update."""
        phases = {"update": self.update()} if self.shape.whole.trained else {}
        phases["rollout"] = self.rollout()
        for parts in phases.values():
            parts["the vision encoder"] = self._encoders()
            parts["fragmentation"] = self._fragmentation(sum(parts.values()) - parts["runtime"])
        return {name: {part: size for part, size in parts.items() if size} for name, parts in phases.items()}

    @property
    def peak(self) -> int:
        return max(sum(parts.values()) for parts in self.phases.values())

    @property
    def usable(self) -> int:
        return int(USABLE_SHARE * self.machine.available)

    @property
    def fits(self) -> bool:
        return self.peak <= self.usable and not self.vllm_shortfall

    @property
    def episode_tokens(self) -> int:
        """The length of an episode whose replies all reach their limit."""
        rollout = self.config.rollout
        tokens = min(rollout.context_turns or rollout.max_turns, rollout.max_turns)
        tokens *= rollout.max_tokens + OBSERVATION_TOKENS
        contexts = [shape.context for shape in (self.shape, self.shape.teacher) if shape is not None]
        return min(tokens, rollout.max_context or min(filter(None, contexts), default=tokens))

    @property
    def prompt_tokens(self) -> int:
        """The part of `rollout.max_context` that the turns leave, which is a config's only sign of long prompts."""
        return max(0, (self.config.rollout.max_context or 0) - self.episode_tokens)

    @property
    def mini_batch_tokens(self) -> int:
        """The most tokens that one rank gets in one optimizer step."""
        rollout = self.config.rollout
        episodes = min(self.config.train.mini_batch, rollout.prompts * rollout.group_size)
        return self.episode_tokens * math.ceil(episodes / self.machine.ranks)

    @property
    def vllm(self) -> VllmNeeds | None:
        """What vLLM needs, if it runs on a GPU."""
        if self.machine.engine != "vllm" or not self.machine.is_gpu:
            return None
        return VllmNeeds(self.config, self.shape, self.machine, self.episode_tokens, self.prompt_tokens)

    @property
    def vllm_shortfall(self) -> int:
        """What vLLM's share lacks for its weights, a pass and one episode's keys and values."""
        return 0 if self.vllm is None else max(0, self.vllm.least - self._vllm_share)

    @property
    def cache_tokens(self) -> tuple[int, int]:
        """The tokens that vLLM's cache holds, and those of the episodes that it plays at once. Without it, zeros."""
        vllm = self.vllm
        return (0, 0) if vllm is None else (vllm.tokens_held(self._vllm_share), vllm.main_play.tokens)

    @property
    def cache_starves(self) -> bool:
        """Whether vLLM would evict episodes that are still playing, and so compute their tokens again."""
        held, needed = self.cache_tokens
        return held < needed

    @property
    def cache_limit(self) -> int:
        """The most tokens that the native engine's KV cache may hold. One episode always fits."""
        if not self._cache_per_token:
            return _MOST_CACHED_TOKENS
        rollout = self.rollout() | {"KV cache": 0, "the vision encoder": self._encoders()}
        room = self.usable - sum(rollout.values()) - self._fragmentation(self.usable)
        # The cache grows a layer at a time, and holds that layer's keys and values twice while it copies them.
        copied = max(2 * layer.key_heads * layer.head_size for layer in self.shape.attention) * self._size
        tokens = min(room // (self._cache_per_token + copied), _MOST_CACHED_TOKENS)
        return max(tokens, self.prompt_tokens + self.episode_tokens)

    @property
    def kept_cache(self) -> int | None:
        """The most tokens of the native engine's cache that may stay allocated in the update, if it keeps any."""
        if not self.settings.keeps_engine:
            return None
        if not self._cache_per_token:
            return _MOST_CACHED_TOKENS
        active = self._cached_episodes
        prompts = math.ceil(active / self.config.rollout.group_size)
        expected = int(GROWTH * (active * self.episode_tokens + prompts * self.prompt_tokens))
        return min(max(expected, _LEAST_KEPT_CACHE // self._cache_per_token), self.cache_limit)

    @property
    def host_memory(self) -> int:
        """What a node with GPUs needs beside them: weights on their way from or to the files, and offloaded state."""
        # Each pass's gradients arrive beside the sum of the earlier ones.
        offloaded = self._state() + 2 * 4 * self.shape.whole.trained if self.config.parallel.cpu_offload else 0
        # One fp32 weight at a time, in the model's layout and in the files'. None is larger than its layer or the root.
        in_transit = 2 * 4 * max(self.shape.root.total, self.shape.layer.total)
        if (teacher := self._of_the_teacher) is not None:
            in_transit = max(in_transit, 2 * 4 * max(teacher.shape.root.total, teacher.shape.layer.total))
            offloaded += self._size * teacher.shape.whole.total * self.config.parallel.cpu_offload
        return in_transit + offloaded

    def update(self) -> Parts:
        budget = self.settings.token_budget
        tokens = min(budget, self.mini_batch_tokens)
        if self.shape.shares_prefixes:
            # A trunk is longest where the episodes share all but their ends.
            load = Load(tokens, self.episode_tokens if self.mini_batch_tokens > budget else 0)
            if (longest := self.config.rollout.max_context or 0) > budget:  # the only sign of long prompts
                load = Load(budget, longest)
        else:  # an episode is never cut, however long it is
            load = Load(max(tokens, self.episode_tokens), 0)
        a_pass = self._pass(load, self.settings.recompute)
        return self._between_passes() | {"the trunk": self._trunk(load.trunk), "a pass": a_pass}

    def rollout(self) -> Parts:
        parts = {"runtime": self._runtime(), "weights and optimizer": self._resident_state()}
        parts["the teacher"] = self._teacher(is_running=False)
        if self.vllm is not None:
            # After a sleep the weights are synced before the cache is mapped, and so within vLLM's share.
            sync = 0 if self.settings.vllm_sleeps else self.vllm.sync
            return parts | {"vLLM": self._vllm_share, "weight sync": sync}
        active = self._cached_episodes
        tokens = min(self.settings.prefill_tokens, active * self.episode_tokens)
        a_pass = max(self._layer(tokens) + self._attention_workspace(), self._sampling(self._decoding_rows))
        return parts | self._native_engine(int(GROWTH * active * self.episode_tokens)) | {"a pass": a_pass}

    def must_recompute(self, load: Load) -> bool:
        """Whether a pass with gradients would overfill the device if it kept its activations."""
        held = sum(self._between_passes().values()) + self._trunk(load.trunk)
        return held + self._pass(load, recompute=False) > self.usable

    def activations(self, load: Load) -> int:
        """What a pass saves for its backward pass if nothing is recomputed."""
        shape = self.shape
        # All layers share the rotary embedding's cosines and sines. A last MLP that leaves out rows saves its output.
        once = 2 * max((layer.head_size for layer in shape.attention), default=0)
        once += shape.width if shape.abilities.trims_last_mlp and not shape.visited_experts else 0
        return shape.layers * self._layer(load.tokens) + load.tokens * once * self._size

    @property
    def _size(self) -> int:
        return self.machine.dtype.itemsize

    @property
    def _is_sharded(self) -> bool:
        return is_sharded(self.config, self.machine.is_gpu, self.machine.ranks, self.machine.dtype)

    @property
    def _is_offloaded(self) -> bool:
        return self.config.parallel.cpu_offload and self.machine.is_gpu

    @property
    def _is_whole_on_device(self) -> bool:
        return self.machine.shards == 1 and not self.config.parallel.cpu_offload

    @property
    def _active_episodes(self) -> int:
        """The most episodes that one rank's native engine plays at once."""
        return self._episodes_at_once(self.config.rollout.max_active, self.config.rollout.staleness)

    @property
    def _cached_episodes(self) -> int:
        return self._episodes_at_once(self.config.rollout.most_cached, batches_ahead=0)

    def _episodes_at_once(self, limit: int, batches_ahead: int) -> int:
        rollout = self.config.rollout
        validation = self.config.eval
        validated = validation.episodes * validation.samples if validation.every or not self.shape.whole.trained else 0
        options = self.config.filter
        further_pilots = (options.candidates - 1) * options.pilots if options.screen else 0
        batch = rollout.prompts * (rollout.group_size + further_pilots)
        episodes = batches_ahead * batch + max(batch, validated)
        return min(limit, math.ceil(episodes / self.machine.ranks))

    @property
    def _decoding_rows(self) -> int:
        """The most tokens in one of the native engine's decoding steps."""
        return most_rows(self._active_episodes, self.config.rollout.drafts)

    @property
    def _engine_shares_weights(self) -> bool:
        """Whether the native engine needs no copy of the weights. On a CPU in fp32, oneDNN repacks them."""
        needs_no_cast = self._size == 4 or not self.shape.whole.trained
        is_repacked = self._size == 4 and not self.machine.is_gpu
        return self._is_whole_on_device and needs_no_cast and self.config.lora.rank is None and not is_repacked

    @property
    def _cache_per_token(self) -> int:
        return sum(2 * layer.key_heads * layer.head_size for layer in self.shape.attention) * self._size

    @property
    def _state_bytes(self) -> int:
        """What all recurrent layers carry from one token to the next."""
        return sum(layer.state_bytes(self._size) for layer in self.shape.recurrences)

    @property
    def _vllm_share(self) -> int:
        return int(self.settings.vllm_share * self.machine.memory)

    def _encoders(self) -> int:
        """The whole copies that each rank keeps. What the encoder computes, and its cache on the host, are left out."""
        config = self.config
        has_second = config.vision.train and bool(config.algorithm.traits.has_critic or config.algorithm.kl_coef)
        return (self._is_sharded + has_second) * self.shape.encoder * self._size

    def _runtime(self) -> int:
        return _GPU_RUNTIME if self.machine.is_gpu else _CPU_RUNTIME

    def _fragmentation(self, tensors: int) -> int:
        """Freed memory that malloc keeps on a CPU. A GPU's allocator returns its own when memory runs short."""
        return 0 if self.machine.is_gpu else min(tensors // 4, GIB)

    def _native_engine(self, cached_tokens: int) -> Parts:
        """What the native engine holds between its passes."""
        return {
            "the engine's weights": 0 if self._engine_shares_weights else self.shape.whole.total * self._size,
            "KV cache": cached_tokens * self._cache_per_token,
            "recurrent states": state_capacity(self._active_episodes) * self._state_bytes,
        }

    def _kept_engine(self) -> Parts:
        if (tokens := self.kept_cache) is None:
            return {}
        # The graphs share one pool, which nothing else can use. It holds a step of the largest padded batch.
        rows = 1 << (self._decoding_rows - 1).bit_length()
        return self._native_engine(tokens) | {"CUDA graphs": self._layer(rows) + self._sampling(rows)}

    def _sampling(self, rows: int) -> int:
        """The logits in fp32, and two more tensors of their size."""
        return 3 * 4 * rows * self.shape.vocab

    def _idle_vllm(self) -> int:
        if self.vllm is None:
            return 0
        return SLEEPING if self.settings.vllm_sleeps else self._vllm_share

    def _state(self) -> int:
        """All models' state: fp32 weights and AdamW's two moments, and frozen weights in the compute dtype."""
        shape = self.shape
        algorithm = self.config.algorithm
        models = [shape.whole]
        if algorithm.traits.has_critic:
            models.append(shape.whole if shape.is_tied else shape.whole - shape.head)
        if algorithm.kl_coef and self.config.lora.rank is None:
            models.append(Weights(trained=0, frozen=shape.whole.total))
        return sum(12 * weights.trained + self._size * weights.frozen for weights in models)

    def _resident_state(self) -> int:
        return 0 if self._is_offloaded else self._state() // self.machine.shards

    def _between_passes(self) -> Parts:
        """What the update holds throughout. The critic and the policy take turns, so only one has gradients."""
        shape = self.shape
        settings = self.settings
        if settings.keep_gathered:
            gradients = 4 * shape.whole.trained
            gathered = self._gathered(shape.whole)
        else:
            gradients = 0 if self._is_offloaded else 4 * shape.whole.trained // self.machine.shards
            gathered = self._gathered(shape.root) + 2 * self._gathered(shape.layer)  # one in use, one on its way
        return {
            "runtime": self._runtime(),
            "weights and optimizer": self._resident_state(),
            "gradients": gradients,
            "gathered weights": gathered + self._gathered_reference(),
            "the teacher": self._teacher(is_running=True),
            "vLLM": self._idle_vllm(),
            **self._kept_engine(),
        }

    @property
    def _of_the_teacher(self) -> "Estimate | None":
        """The same formulas, at the teacher's sizes."""
        return None if self.shape.teacher is None else replace(self, shape=self.shape.teacher)

    @property
    def _has_exact_kl(self) -> bool:
        return self.config.algorithm.kl_estimator == "exact"

    def _teacher(self, is_running: bool) -> int:
        if (shape := self.shape.teacher) is None:
            return 0
        resident = 0 if self._is_offloaded else self._size * shape.whole.total // self.machine.shards
        return resident + is_running * self._gathered_beside(shape)

    def _gathered_reference(self) -> int:
        """For the exact KL, the reference runs in the policy's sweep. With LoRA it is the same weights."""
        return self._gathered_beside(self.shape) if self._has_exact_kl and self.config.lora.rank is None else 0

    def _gathered_beside(self, shape: Shape) -> int:
        """What is gathered of a frozen model that runs in the policy's sweep."""
        count = shape.whole.total if self.settings.keep_gathered else shape.root.total + 2 * shape.layer.total
        return self._gathered(Weights(trained=0, frozen=count))

    def _gathered(self, weights: Weights) -> int:
        if not self._is_sharded:
            return 0
        return self._size * (weights.trained if self._is_whole_on_device else weights.total)

    def _pass(self, load: Load, recompute: bool) -> int:
        """The largest of a pass's three peaks: at the head, in the last layer's backward pass, and at its end."""
        shape = self.shape
        size = self._size
        saved = shape.layers * load.tokens * shape.width * size if recompute else self.activations(load)
        hidden_states = 6 * 4 * load.tokens * shape.width  # the final norm's, the scored rows and their gradients

        kernels = self.machine.kernels
        limit = _KEPT_LOGITS["torch on a GPU" if kernels == "torch" and self.machine.is_gpu else kernels]
        logits = min(limit, load.tokens * shape.vocab * (size if kernels == "triton" else 4))
        teacher = self._of_the_teacher
        beside = [shape] * self._has_exact_kl + ([] if teacher is None else [teacher.shape])
        if beside:  # all models' logits are held in fp32, and the frozen ones' hidden states
            for_a_token = shape.vocab * (4 * (1 + len(beside)) + size % 4)
            logits = min(HELD_LOGITS["gpu" if self.machine.is_gpu else "cpu"], load.tokens * for_a_token)
            logits += sum(load.tokens * own.head_width * size for own in beside)
        if self.config.may_restrict_tokens:  # each token's mask, and the table that it is taken from
            logits += 2 * load.tokens * shape.vocab // 8
        head_gradient = size * shape.head.trained
        # The head's gradient is summed in fp32. Except on a CPU in fp32, it is then copied.
        copied = head_gradient if self.machine.is_gpu or size != 4 else 0
        at_head = saved + hidden_states + 4 * shape.head.trained + max(logits, copied)

        reduction = (4 + 4 // min(self.machine.shards, 4)) if self._is_sharded else 0  # FSDP's input and output
        in_layer = saved + head_gradient + (size + reduction) * shape.layer.trained
        in_layer += self._layer(load.tokens) * (3 if recompute else 1) // 2
        in_layer += self._attention_workspace() + 2 * 4 * load.trunk * shape.key_width
        # A tied head's gradient meets the embeddings'.
        at_end = max(reduction, size) * shape.root.trained + (head_gradient if shape.is_tied and not reduction else 0)
        return max(at_head, in_layer, at_end, 0 if teacher is None else teacher._layer(load.tokens))

    def _layer(self, tokens: int) -> int:
        """What one layer saves for its backward pass."""
        shape = self.shape
        size = self._size
        is_fused = self.settings.fuse_layers
        # Unfused, a norm works in fp32. Its last step saves nothing if the weight is frozen.
        norm_steps = shape.norm_steps - (self.config.lora.rank is not None)
        norms = shape.norm_width * (size if is_fused or not shape.norm_steps else 4 * norm_steps)
        mlp_copies = shape.activation_steps + (3 if shape.is_gated else 1)
        if is_fused and shape.is_gated and not shape.visited_experts:
            mlp_copies = 3  # the gate, the other projection and their product
        widths = [
            2 * shape.width,  # the inputs of attention and of the MLP
            2 * (shape.query_width + shape.key_width),  # attention's inputs and output
            shape.query_width + shape.key_width if is_fused else 0,  # the rotary embedding's inputs
            mlp_copies * shape.mlp_width,
            2 * shape.visited_experts * shape.width,  # each expert's input and output
            shape.adapter_width,
        ]
        recurrent = sum(map(self._recurrence, shape.recurrences)) // shape.layers
        log_sum_exps = 4 * sum(layer.heads for layer in shape.attention) // shape.layers
        return tokens * (norms + size * sum(widths) + log_sum_exps + recurrent)

    def _recurrence(self, layer: RecurrenceSizes) -> int:
        """What a recurrent layer saves for each token."""
        size = self._size
        keys = layer.heads * layer.key_size
        values = layer.heads * layer.value_size
        around = 6 * layer.channels * size + values * (3 * size if self.settings.fuse_layers else 16 + 2 * size)
        suits_fla = self.machine.is_gpu and size == 2 and self.machine.kernels == "triton"
        if suits_fla and fla_runs_on_any_gpu(layer.is_delta_rule):
            return around + size * (2 * keys + values + LONGEST_CHUNK * layer.heads)
        states = keys * layer.value_size // LONGEST_CHUNK
        if layer.is_delta_rule:
            return around + 4 * (7 * keys + 2 * values + 8 * LONGEST_CHUNK * layer.heads + 2 * states)
        return around + 4 * (4 * keys + values + 2 * LONGEST_CHUNK * layer.heads + 2 * states)

    def _trunk(self, tokens: int) -> int:
        """The keys and values of a prefix, and their gradients in fp32. Frozen models have only the former."""
        teacher = self._of_the_teacher
        frozen = self._has_exact_kl * self._cache_per_token + (0 if teacher is None else teacher._cache_per_token)
        return tokens * (self._cache_per_token * (self._size + 4) // self._size + frozen)

    def _attention_workspace(self) -> int:
        """The scores, their slopes and their gradients for one tile, where PyTorch has to write them out."""
        machine = self.machine
        if machine.kernels == "triton" or not (machine.is_gpu or self.shape.caps_attention):
            return 0
        side = TILE_SIDE["gpu" if machine.is_gpu else "cpu"]
        return 3 * 4 * max((layer.heads for layer in self.shape.attention), default=0) * side * side


def is_sharded(config: Config, is_gpu: bool, ranks: int, dtype: torch.dtype) -> bool:
    """Whether the run uses FSDP.

    One fp32 process on a CPU has nothing to shard or cast, and FSDP would only copy its weights about.
    """
    return ranks > 1 or is_gpu or dtype != torch.float32 or config.parallel.cpu_offload
