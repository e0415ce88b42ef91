"""vLLM, colocated in the trainer's process. It gets its weights from memory, and can sleep while the trainer works."""

import itertools
import logging
import os
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from fastragen.config.schema import Config
from fastragen.distributed.world import World
from fastragen.engines.protocol import Begun, Completion, Reentrant, Request, finish_reason
from fastragen.engines.vllm.images import (
    ImagePrompt,
    clear_deep_features,
    has_deep_features,
    keeping_deep_features,
    options_for_images,
)
from fastragen.engines.vllm.restricting import RestrictingSampler
from fastragen.engines.vllm.speculation import OTHER_SAMPLERS, check_speculation, count_scheduled_tokens
from fastragen.engines.vllm.weights import load_gpt_oss_stacks, reload_sinks_in_place, takes_stacks
from fastragen.episode import TokenSet, has_images
from fastragen.errors import RunError, UserError, first_line
from fastragen.vision.encoder import ImageEncoder
from fastragen_kernels.devices import uses_triton

logger = logging.getLogger(__name__)

Weights = Callable[[bool], Iterator[tuple[str, Tensor]]]  # given whether experts are to stay stacked
Prompt = list[int] | ImagePrompt
Orders = tuple[list[str], list[tuple[str, Prompt, dict[str, Any]]]]  # requests to abort, and requests to add
# These modules hold only constants, and vLLM would warn at every sync that they got no weights.
_NOTHING_TO_LOAD = re.compile(r"(RotaryEmbedding|Gemma4Model|Gemma4SelfDecoderLayers): Failed to load weights")


@dataclass
class _Pending:
    key: int
    request: Request
    tokens: list[int]
    logprobs: list[float]
    sets: dict[int, TokenSet]
    cached: int = 0  # of its prompt's tokens


class VllmEngine:
    """A vLLM engine in this process.

    Tensor-parallel ranks must make identical calls. So only the first plays episodes, and the rest repeat it.
    """

    def __init__(
        self,
        config: Config,
        world: World,
        device: torch.device,
        dtype: torch.dtype,
        context: int | None,
        weights: Weights,
        share: float,
        sleeps: bool = True,
        sees: bool = False,
    ) -> None:
        """With no `context`, vLLM takes the model's, or as much of it as its cache holds.

        Unless it `sleeps`, it keeps its `share` of the GPU between rollouts. If it `sees`, it needs an `encoder`.
        """
        check_speculation(config.rollout)
        self.device = device
        self.weights = weights
        self.sleeps = sleeps
        self.tokens_computed = 0
        self.encoder: ImageEncoder | None = None  # set once the policy is loaded
        # On a GPU vLLM cuts PyTorch down to one thread, which would cripple an offloaded optimizer.
        self._trainer_threads = torch.get_num_threads()
        with _keeping_the_memory_limit(device):
            with _starting_environment(device):
                self.llm = _start(config, world, device, dtype, context, share, sleeps, sees)
            if sleeps:
                self.llm.sleep(level=2)
        # Left to the end of the process, its shutdown would fail on groups that are gone.
        world.before_disconnect.append(self._shut_down)
        self._engine_threads = torch.get_num_threads()
        torch.set_num_threads(self._trainer_threads)
        self.context = min(world.gather(self.llm.llm_engine.model_config.max_model_len))
        (self._takes_stacks,) = self.llm.llm_engine.apply_model(takes_stacks)
        (self._has_deep_features,) = self.llm.llm_engine.apply_model(has_deep_features)
        self._speculates = self.llm.llm_engine.vllm_config.speculative_config is not None
        # Newer releases have only that runner, and so no switch for it.
        self._draws_by_position = getattr(self.llm.llm_engine.vllm_config, "use_v2_model_runner", True)
        if self._speculates:
            count_scheduled_tokens(self.llm, self._count)
        self.loaded = Reentrant(self._loaded)
        self._tp_group = None
        if config.rollout.tensor_parallel > 1:
            from vllm.distributed import get_tp_group

            self._tp_group = get_tp_group()
        self._names = map(str, itertools.count())
        self._pending: dict[str, _Pending] = {}
        self._orders: Orders = [], []
        self._has_cached = False
        self._config = config
        self._restricting: RestrictingSampler | None = None  # until a request needs it, vLLM is left as it is

    @contextmanager
    def _loaded(self) -> Iterator[None]:
        with _keeping_the_memory_limit(self.device):
            self._wake("weights")
            self._sync_weights()
            if self._has_deep_features:
                self.llm.llm_engine.apply_model(clear_deep_features)
            self._empty_prefix_cache()
            self._wake("kv_cache")
            yield
            if self.sleeps:
                self.llm.sleep(level=2)

    @contextmanager
    def awake(self) -> Iterator[None]:
        with self.loaded():
            if self._has_cached:  # by an earlier block; without it, a resumed run would compute other tokens
                self._empty_prefix_cache()
            self._has_cached = True
            torch.set_num_threads(self._engine_threads)
            yield
            torch.set_num_threads(self._trainer_threads)
            if self._tp_group is None or self._tp_group.is_first_rank:
                self._orders[0].extend(self._pending)  # left over from an interrupted rollout
                self._orders[1].clear()
                self._pending.clear()
                self._carry_out(self._share(self._take_orders()))
                self._share(None)
            else:
                while (orders := self._share(None)) is not None:
                    self._carry_out(orders)

    def recall(self, replies: Sequence[list[int]]) -> None:
        """vLLM takes no drafts from us."""

    def submit(self, key: int, request: Request) -> None:
        name = next(self._names)
        sampling = request.sampling
        begun = request.begun
        self._pending[name] = _Pending(key, request, list(begun.tokens), list(begun.logprobs), dict(begun.sets))
        seed = request.seed
        if begun.tokens and not self._draws_by_position:  # the same seed would repeat the noise of its first tokens
            seed = random.Random(f"{seed}/{len(begun.tokens)}").getrandbits(63)
        options: dict[str, Any] = {
            "max_tokens": request.max_tokens - len(begun.tokens),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or 0,
            "seed": seed,
            "stop_token_ids": sorted(request.end_tokens),
        }
        if request.is_restricted:
            options |= self._restricting_sampler().watch(name, request)
        tokens = request.prompt + begun.tokens
        prompt: Prompt = tokens
        if self.encoder is not None and has_images(request.prompt):
            prompt = ImagePrompt.of(tokens, self.encoder)
        self._orders[1].append((name, prompt, options))

    def step(self) -> list[tuple[int, Completion]]:
        finished = []
        for output in self._carry_out(self._share(self._take_orders())):
            pending = self._pending[output.request_id]
            pending.cached = output.num_cached_tokens or 0
            delta = output.outputs[0]
            reason = None
            for token, logprobs in zip(delta.token_ids, delta.logprobs or (), strict=True):
                if pending.request.is_restricted:
                    self._keep_set(output.request_id, pending)
                pending.tokens.append(token)
                pending.logprobs.append(logprobs[token].logprob)
                if reason := finish_reason(pending.request, pending.tokens):
                    completion = Completion(pending.tokens, pending.logprobs, reason, sets=pending.sets)
                    finished.append((pending.key, completion))
                    self._count_inputs(pending)
                    self._orders[0].append(output.request_id)
                    del self._pending[output.request_id]
                    break
            if output.finished and not reason:
                raise RunError(f"vLLM ended a request early, with the reason {delta.finish_reason!r}.")
        return finished

    def unfinished(self) -> dict[int, Begun]:
        for pending in self._pending.values():
            self._count_inputs(pending)
        return {own.key: Begun(list(own.tokens), list(own.logprobs), dict(own.sets)) for own in self._pending.values()}

    def _restricting_sampler(self) -> RestrictingSampler:
        if self._restricting is None:
            if other := next(filter(self._config.rollout.vllm.get, OTHER_SAMPLERS), None):
                raise UserError(
                    "The agent asks for a schema, a strict tool or a forced call, which cannot be enforced under "
                    f"rollout.vllm.{other}. Remove that key."
                )
            has_kernel = uses_triton(self._config.train.kernels, self.device)
            self._restricting = RestrictingSampler(self.llm, has_kernel, self._share)
        return self._restricting

    def _keep_set(self, name: str, pending: _Pending) -> None:
        if (drawn_from := self._restricting_sampler().take_set(name, len(pending.tokens))) is not None:
            pending.sets[len(pending.tokens)] = drawn_from

    def _count_inputs(self, pending: _Pending) -> None:
        if not self._speculates and len(pending.tokens) > len(pending.request.begun.tokens):
            self._count(len(pending.request.prompt) + len(pending.tokens) - 1 - pending.cached)

    def _count(self, tokens: int) -> None:
        self.tokens_computed += tokens

    def _shut_down(self) -> None:
        """Wake vLLM first, as on CUDA it would otherwise release a second time the memory that sleeping released."""
        try:
            if self.sleeps and self.llm.llm_engine.is_sleeping():
                torch.cuda.empty_cache()
                self.llm.wake_up()
        except RuntimeError as error:  # after running out of memory there may be no room, and that error must show
            logger.warning("vLLM could not be woken before it was shut down: %s", first_line(error))
        self.llm.llm_engine.engine_core.shutdown()

    def _wake(self, part: str) -> None:
        if self.sleeps:
            torch.cuda.empty_cache()  # vLLM maps its memory itself, past PyTorch's allocator
            self.llm.wake_up([part])

    def _empty_prefix_cache(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise RunError("vLLM could not empty its prefix cache, so it would have sampled with stale keys.")
        self._has_cached = False

    def _sync_weights(self) -> None:
        weights = self.weights(self._takes_stacks)
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if unread := [name for name, _ in weights]:
            raise RunError(f"vLLM stopped reading the weights at {unread[0]}. Set rollout.engine=native.")

    def _take_orders(self) -> Orders:
        orders = self._orders
        self._orders = ([], [])
        return orders

    def _share(self, value: Any) -> Any:
        """Send the first rank's value to every rank of its tensor-parallel group."""
        box = [value]
        if self._tp_group is not None:
            dist.broadcast_object_list(box, group=self._tp_group.cpu_group, group_src=0)
        return box[0]

    def _carry_out(self, orders: Orders) -> list[Any]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self.llm.llm_engine
        (aborts, additions) = orders
        engine.abort_request(aborts)
        if self._restricting is not None:
            self._restricting.forget(aborts)
        for name, prompt, options in additions:
            if "extra_args" in options:  # a rank that only repeats the first one's calls learns of it here
                self._restricting_sampler()
            fixed = {"logprobs": 0, "detokenize": False, "ignore_eos": True, "output_kind": RequestOutputKind.DELTA}
            if isinstance(prompt, ImagePrompt):
                processed = prompt.for_engine(engine.model_config)
            else:
                processed = {"type": "token", "prompt_token_ids": prompt}
            engine.add_request(name, processed, SamplingParams(**options, **fixed))
        return engine.step()


@contextmanager
def _keeping_the_memory_limit(device: torch.device) -> Iterator[None]:
    """Put PyTorch's limit on GPU memory back afterwards.

    From 0.34 on, vLLM lowers it for the whole process. 0.34 leaves it so while asleep, and 0.35 while awake.
    """
    if device.type != "cuda":
        yield
        return
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(fraction, device)


@contextmanager
def _starting_environment(device: torch.device) -> Iterator[None]:
    """Hide OMP_NUM_THREADS from vLLM on a GPU, and afterwards undo what it does to the variables that others read.

    That variable is meant for the trainer. If vLLM sees it, it keeps those threads, which spin between its steps.
    """
    saved = {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "LOCAL_WORLD_SIZE")}
    if device.type == "cuda":
        os.environ.pop("OMP_NUM_THREADS", None)
    try:
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _start(
    config: Config,
    world: World,
    device: torch.device,
    dtype: torch.dtype,
    context: int | None,
    share: float,
    sleeps: bool,
    sees: bool,
) -> Any:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", RANK=str(world.rank), LOCAL_RANK=str(world.local_rank))
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm import LLM

    reload_sinks_in_place()
    load_gpt_oss_stacks()
    logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(
        lambda record: not _NOTHING_TO_LOAD.search(record.getMessage())
    )
    # It gets token ids and has no tokenizer, but tries a chat template all the same.
    logging.getLogger("vllm.renderers.base").addFilter(
        lambda record: "Chat template warmup failed" not in record.getMessage()
    )

    rollout = config.rollout
    fixed: dict[str, Any] = {
        "model": config.model.location,
        "dtype": str(dtype).removeprefix("torch."),
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": rollout.tensor_parallel,
        "gpu_memory_utilization": share,
        "max_model_len": context or -1,
        "enable_sleep_mode": sleeps and device.type == "cuda",
        "logprobs_mode": "processed_logprobs",  # after temperature, like the trainer's
        "generation_config": "vllm",  # not the model's own top-p and repetition penalty
        "skip_tokenizer_init": True,
        # Every weight comes from the trainer, so one that fails to arrive shows in the first log-prob gap.
        "load_format": "dummy",
    }
    if sees:
        fixed |= options_for_images(config.vision.processor)
    model_config = PreTrainedConfig.get_config_dict(config.model.location)[0]
    if "quantization_config" in model_config:
        fixed["hf_overrides"] = _without_quantization
    if taken := sorted(fixed.keys() & rollout.vllm.keys()):
        raise UserError(f"rollout.vllm.{taken[0]} is set by fastragen, from its own keys. Remove it.")
    defaults = {
        "enable_prefix_caching": True,
        "max_num_seqs": rollout.max_active,
        # Images come encoded. So vLLM builds no vision tower, skips its weights and sets no memory aside for it.
        "language_model_only": True,
    }
    try:
        with keeping_deep_features(model_config.get("model_type") if sees else None):
            return LLM(**fixed | defaults | rollout.vllm)
    except (ValueError, TypeError) as error:
        raise UserError(
            f"vLLM would not start: {first_line(error)}\nIts share of the GPU, now {share:g}, is rollout.gpu_memory, "
            "its longest sequence rollout.max_context, and its other options rollout.vllm."
        ) from error


def _without_quantization(model_config: Any) -> Any:
    """Make vLLM build plain layers for a quantized checkpoint, since the trainer sends it plain weights."""
    # Removed and not set to None, as vLLM's gpt-oss asks only whether it is there.
    vars(model_config).pop("quantization_config", None)
    return model_config
