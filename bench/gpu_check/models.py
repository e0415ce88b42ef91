"""Whole models: shared prefixes and fused layers against transformers' own pass, and the native engine's step."""

import copy
import random
from functools import partial

import torch
from torch._dynamo.utils import counters

from bench.gpu_check.kernels import count_waits
from bench.gpu_check.rig import within
from fastragen.engines.native.engine import NativeEngine
from fastragen.engines.protocol import Request, Sampling
from fastragen.model.accuracy import relative_error
from fastragen.model.hf.fusion import fuse_layers
from fastragen.model.hf.joint_projections import make_adjacent, sibling_parameters
from fastragen.model.hf.probe import captures_on, decoder_for
from fastragen.model.scoring import Scorer
from fastragen_kernels.tree.forest import Target
from tests.support import reference
from tests.support.generation import generate, request
from tests.support.restricted import assert_drawn_from_its_sets, mixed_requests
from tests.support.synthetic import random_model


def scoring(rig, model_type, dtype, backend="triton", fused=False):
    """Prompts past the budget, against fp32 a sequence at a time.

    bf16 may be twice as far off as transformers' own bf16 is.
    """
    model = rig.make_model(model_type).to(rig.device)
    rng = random.Random(0)
    draw = partial(rng.choices, range(model.config.vocab_size))
    length = 30 if rig.rehearse else 300
    prompts = [draw(k=length), draw(k=length + 7)]
    sequences = [prompt + draw(k=rng.randint(2, length // 4)) for prompt in prompts for _ in range(4)]
    targets = [Target(tokens, range(length, len(tokens))) for tokens in sequences]
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():  # as FSDP does it: the buffers stay in fp32
        parameter.data = parameter.data.to(dtype)

    def gradient(model):
        flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        model.zero_grad()
        return flat

    def plain(model):
        return torch.cat([reference.sequence_logprobs(model, t.tokens, t.scored)[0] for t in targets])

    (expected := plain(model)).sum().backward()
    expected_gradient = gradient(model)
    limits = 1e-4, 1e-4
    if dtype != torch.float32:
        (rounded := plain(narrow)).sum().backward()
        limits = 2 * relative_error(rounded, expected), 2 * relative_error(gradient(narrow), expected_gradient)
    if fused:
        fuse_layers(narrow)
    scorer = Scorer(decoder_for(narrow), token_budget=length * 2 // 3, backend=backend)
    for _, (logprobs, _) in scorer.sweep(targets, lambda inputs: inputs.logprobs_and_entropy()):
        logprobs.sum().backward()
    values = within({"logprobs": relative_error(scorer.logprobs(targets), expected)}, limits[0])
    return values | within({"gradients": relative_error(gradient(narrow), expected_gradient)}, limits[1])


def recompiles(rig):
    """Inductor may add conditions on sizes that only its GPU back end has."""
    model = random_model(**rig.small_model | {"num_hidden_layers": 2}).to(rig.device, torch.bfloat16)
    fuse_layers(model)
    scorer, graphs = Scorer(decoder_for(model), token_budget=2**16), []
    for tokens in (50, 1, 2, 17, 128) if rig.rehearse else (50, 1, 2, 17, 128, 4096, 9001, 32768):
        target = Target([7] * (tokens + 1), range(1, tokens + 1))
        for _, hidden in scorer.sweep([target], lambda inputs: inputs.hidden):
            hidden.sum().backward()
        graphs.append(counters["stats"]["unique_graphs"])
    return within({"graphs compiled after the first pass": graphs[-1] - graphs[0]}, 0)


def decoding_waits(rig):
    """A step waits only for the last step's event, which this does not count, however its tokens are sampled."""
    model = random_model(**rig.small_model).to(rig.device, torch.bfloat16)
    fuse_layers(model)
    engine = NativeEngine(decoder_for(model), 4096, cuda_graphs=True)
    with engine.awake():
        for key, sampling in enumerate([Sampling(), Sampling(0.0), Sampling(0.5, top_p=0.9, top_k=40)] * 2):
            engine.submit(key, Request([key, 8, 9], 9, sampling, key, frozenset(), lambda _: False))
        engine.step()
        engine.step()  # the capture
        return within({"waits": count_waits(engine.step)}, 0)


def restricted_decoding(rig):
    """A made-up grammar, top-k and top-p under CUDA graphs. In fp32, the sets are those of transformers' warpers."""
    model = random_model(head_dim=64).to(rig.device)
    engine = NativeEngine(decoder_for(model), 4096, cuda_graphs=not rig.rehearse, backend="triton")
    requests = mixed_requests(max_tokens=4 if rig.rehearse else 12)
    with engine.awake():
        completions = generate(engine, requests)
    for item, completion in zip(requests, completions, strict=True):
        assert_drawn_from_its_sets(model.cpu(), item, completion)
    return {}


def decoding(rig, model_type, drafts=0):
    """Two turns of a group under CUDA graphs, in bf16, against transformers' own pass in fp32.

    That is done twice, so that the graphs are also captured again.
    """
    model = rig.make_model(model_type).to(rig.device)
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.bfloat16()
    for siblings in sibling_parameters(narrow):  # as in a run, so that they share a matmul
        make_adjacent(siblings)
    decoder = decoder_for(narrow)
    cuda_graphs = not rig.rehearse and captures_on(decoder.abilities, rig.device, torch.bfloat16)
    engine = NativeEngine(decoder, 64, cuda_graphs=cuda_graphs, backend="triton", drafts=drafts)
    engine.recall([list(range(model.config.vocab_size))])  # so that any token has a draft
    turns = []
    for _ in range(1 if rig.rehearse else 2):
        prompts = [list(range(10, 22 if rig.rehearse else 200))] * 3
        with engine.awake():
            for _ in range(2):
                done = generate(engine, [request(prompt, key, 2 + key, 1.0) for key, prompt in enumerate(prompts)])
                turns += zip(prompts, done, strict=True)
                prompts = [[*prompt, *own.tokens, 7, 8] for prompt, own in zip(prompts, done, strict=True)]

    @torch.no_grad()
    def plain(model):
        scored = ((prompt + done.tokens, range(len(prompt), len(prompt + done.tokens))) for prompt, done in turns)
        return torch.cat([reference.sequence_logprobs(model, *target)[0] for target in scored]).cpu()

    expected = plain(model)
    sampled = torch.tensor([logprob for _, done in turns for logprob in done.logprobs])
    errors = within({"logprobs": relative_error(sampled, expected)}, 3 * relative_error(plain(narrow), expected))
    return errors | {"under graphs": cuda_graphs}
