"""The plain ways to compute what the kernels and prefix sharing compute. Tests and benchmarks compare with these."""

import math

import torch


def full_logits(hidden, weight, labels, bias=None, temperature=1.0, softcap=None, ignore_index=-100, dtype=None):
    """Log-probs and entropy. With `dtype`, the inputs are cast first; else the matmul is in theirs."""
    if dtype is not None:
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    logits = (hidden @ weight.T).to(dtype or torch.float32)
    if bias is not None:
        logits = logits + bias
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logprobs = (logits / temperature).log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.nan_to_num(neginf=0.0)).sum(-1)
    scored = labels != ignore_index
    picked = logprobs.gather(-1, labels.where(scored, 0)[..., None])[..., 0]
    return picked.where(scored, 0), entropy.where(scored, 0)


def sequence_logprobs(model, tokens, scored, temperature=1.0):
    """Log-probs and entropy at the positions `scored`, from one ordinary forward pass."""
    tokens = torch.tensor(tokens, device=model.device)
    scored = torch.tensor(list(scored), dtype=torch.long, device=model.device)
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, scored - 1]
    logprobs = (logits.float() / temperature).log_softmax(-1)
    return logprobs.gather(1, tokens[scored, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)


@torch.no_grad()
def cell_by_cell(model, prompts, reasonings, temperature=1.0):
    def cell(prompt, reasoning):
        positions = range(len(prompt), len(prompt) + len(reasoning))
        return sequence_logprobs(model, prompt + reasoning, positions, temperature)[0].sum()

    return torch.stack([torch.stack([cell(prompt, reasoning) for prompt in prompts]) for reasoning in reasonings])


def group_by_group(rewards, group_ids, num_groups):
    """Mean and sample variance in float64."""
    groups = [rewards[group_ids == group].double() for group in range(num_groups)]
    zero = rewards.new_zeros((), dtype=torch.float64)
    means = [group.mean() if len(group) else zero for group in groups]
    return torch.stack(means), torch.stack([group.var() if len(group) > 1 else zero for group in groups])


def plain_attention(query, key, value, paths, options):
    """`paths` has, for each row, the rows of its sequence up to itself."""
    seen = torch.zeros(len(paths), len(paths), dtype=torch.bool)
    for row, path in enumerate(paths):
        seen[row, path[-(options.window or len(path)) :]] = True
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.scale
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores.masked_fill(~seen, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(-1, len(paths), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(paths)], value)


def paths_of(parents):
    paths = []
    for row, parent in enumerate(parents):
        paths.append([*paths[parent], row] if parent >= 0 else [row])
    return paths


def row_by_row(model, input_ids, attention_mask, loss_mask, temperature=1.0):
    """What `shared_logprobs` must give: each row through the model by itself, without its padding."""
    results = torch.zeros(2, *input_ids.shape, device=input_ids.device)
    for row, (is_real, is_scored) in enumerate(zip(attention_mask.bool(), loss_mask.bool(), strict=True)):
        if is_scored.any():
            positions = is_scored[is_real].nonzero()[:, 0].tolist()
            scores = sequence_logprobs(model, input_ids[row, is_real].tolist(), positions, temperature)
            results[:, row, is_scored] = torch.stack(scores)
    return tuple(results)


def full_divergence(hidden, weight, teacher, bias=None, temperature=1.0, softcap=None):
    """Each token's divergence in float64, over the teacher's tokens. `teacher` is the kernels' `Teacher`."""

    def logits_of(hidden, weight, bias, temperature, softcap):
        logits = hidden.double() @ weight.double().T + (0 if bias is None else bias.double())
        return (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature

    theirs = logits_of(teacher.hidden, *teacher.head[:4]).detach()
    return divergence_of(logits_of(hidden, weight, bias, temperature, softcap), theirs, teacher.kind)


def divergence_of(logits, teacher_logits, kind):
    """Over the tokens that both have. Those that both ban are left out."""
    width = min(logits.shape[-1], teacher_logits.shape[-1])
    ours, theirs = logits[..., :width], teacher_logits[..., :width]
    is_allowed = (ours.isfinite() | theirs.isfinite()).reshape(-1, width).any(0)
    ours, theirs = (own[..., is_allowed].double().log_softmax(-1) for own in (ours, theirs))

    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if kind == "jsd":
        mixture = torch.logaddexp(ours, theirs) - math.log(2)
        return (kl(ours, mixture) + kl(theirs, mixture)) / 2
    return kl(ours, theirs) if kind == "reverse" else kl(theirs, ours)
