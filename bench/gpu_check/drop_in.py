"""What other trainers import: `tree_attention` beside FlexAttention with the same mask, and `shared_logprobs`."""

import copy
from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.gpu_check.rig import within
from bench.gpu_check.speed import measure
from fastragen import shared_logprobs
from fastragen.model.accuracy import relative_error
from fastragen_kernels import TreePlan, tree_attention
from fastragen_kernels.tree import Options, Target, forest_of
from tests.support.helpers import take_gradients
from tests.support.padded import padded_batch, some_loss
from tests.support.reference import paths_of, plain_attention, row_by_row

OURS, FLEX = "tree_attention", "FlexAttention"
FORESTS = {  # groups, their members, the tokens that those share, and each one's own
    "8 × 8 replies of 200 behind 400": (8, 8, 400, 200),
    "16 replies of 500 behind 8,000": (1, 16, 8000, 500),
}


def attention(rig):
    """Eager and compiled, with every option, on tokens that are not listed depth first."""
    count, size = (24, 16) if rig.rehearse else (700, 128)
    parents = [max(token - 3, -1) if token % 50 else token // 2 - 1 for token in range(count)]
    torch.manual_seed(0)
    tensors = [torch.randn(count, heads, size, device=rig.device).bfloat16() for heads in (4, 2, 2)]
    inputs = [tensor.requires_grad_() for tensor in (*tensors, torch.randn(4, device=rig.device))]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    expected = plain_attention(*exact[:3], paths_of(parents), Options(size**-0.5, 100, 5.0, exact[3]))
    expected = expected, *torch.autograd.grad(expected.square().sum(), exact)
    errors = {}
    compiled = torch.compile(tree_attention, fullgraph=True, backend="aot_eager" if rig.rehearse else "inductor")
    for name, attend in (("eager", tree_attention), ("compiled", compiled)):
        output = attend(*inputs[:3], TreePlan(parents), window=100, softcap=5.0, sinks=inputs[3], backend="triton")
        found = output, *torch.autograd.grad(output.float().square().sum(), inputs)
        errors[name] = max(relative_error(own.cpu(), other) for own, other in zip(found, expected, strict=True))
    return within(errors, 2e-2)


def attention_speed(rig):
    """Forward and backward at Qwen2.5-3B's heads. Both plans are made beforehand, as they are once for all layers."""
    figures = {}
    for case, shape in FORESTS.items():
        ways = _ways(rig, *(2, 2, 9, 4) if rig.rehearse else shape)
        for name, way in ways.items():
            within({f"{case}: {name}": max(map(relative_error, way(), ways[OURS]()))}, 2e-2)
            figures[f"{case}: {name}"] = measure(rig, lambda way=way: way)
    return figures


def _ways(rig, groups, members, prompt, reply):
    sequences = [[group] * prompt + [member] * (reply + 1) for group in range(groups) for member in range(members)]
    forest = forest_of([Target(tokens, [prompt + reply]) for tokens in sequences])
    count, ends = len(forest), torch.from_numpy(forest.ends).to(rig.device)
    heads, size = (2, 16) if rig.rehearse else (16, 128)
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(count, own, size, device=rig.device).bfloat16() for own in (heads, 2, 2, heads))
    plan = TreePlan(forest.parents)
    mask = create_block_mask(lambda _, __, q, k: (k <= q) & (q < ends[k]), None, None, count, count, rig.device)
    flex = flex_attention if rig.rehearse else torch.compile(flex_attention, dynamic=False)

    def by_flex(*tensors):
        by_head = (tensor.transpose(0, 1)[None] for tensor in tensors)
        return flex(*by_head, block_mask=mask, enable_gqa=True)[0].transpose(0, 1)

    def both_passes(attend):
        if rig.rehearse:  # on a CPU, FlexAttention has no backward pass
            return [attend(*inputs)]
        output = attend(*(tensor.requires_grad_() for tensor in inputs))
        return output, *torch.autograd.grad(output, inputs, upstream)

    ours = partial(tree_attention, parents=plan, backend="triton")
    return {OURS: partial(both_passes, ours), FLEX: partial(both_passes, by_flex)}


def logprobs(rig):
    """Under autocast and checkpointing. It may be twice as far from fp32 as transformers is under autocast."""
    model, batch = rig.make_model("qwen2").to(rig.device), padded_batch(device=rig.device)
    checkpointed = copy.deepcopy(model).train()
    checkpointed.gradient_checkpointing_enable()

    def results(score, model, is_narrow=True):
        with torch.autocast(rig.device.type, torch.bfloat16, enabled=is_narrow):
            scores = score(model, *batch)
        some_loss(*scores).backward()
        return torch.stack(scores), torch.cat([own.flatten() for own in take_gradients(model).values()])

    exact, rounded = results(row_by_row, model, is_narrow=False), results(row_by_row, model)
    ours = results(partial(shared_logprobs, backend="triton"), checkpointed)
    errors = {}
    for name, own, theirs, expected in zip(("scores", "gradients"), ours, rounded, exact, strict=True):
        errors |= within({name: relative_error(own, expected)}, 2 * relative_error(theirs, expected))
    return errors
