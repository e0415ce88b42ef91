"""Short replies behind a long prompt: the workload, its update, and the same update a sequence at a time."""

import random

import torch

from fastragen_kernels.tree.forest import Target


def replies_behind(prompt_tokens, vocab, replies=16, reply_tokens=100):
    rng = random.Random(0)
    prompt = rng.choices(range(vocab), k=prompt_tokens)
    scored = range(prompt_tokens, prompt_tokens + reply_tokens)
    return [Target(prompt + rng.choices(range(vocab), k=reply_tokens), scored) for _ in range(replies)]


def shared_update(scorer, targets):
    """The forward and backward passes of the summed log-probs, as the trainer makes them. Returns the log-probs."""
    found = torch.zeros(sum(len(target.scored) for target in targets), device=scorer.decoder.device)
    for slots, (loss, logprobs, _) in scorer.sweep(targets, lambda head: head.loss(lambda each, *_: each)):
        loss.backward()
        found[slots] = logprobs
    return found


def plain_update(model, targets):
    """The same by transformers' own pass, a sequence at a time, with logits for the replies only."""
    found = []
    for target in targets:
        tokens = torch.tensor(target.tokens, device=model.device)
        count = len(target.scored)
        logits = model(tokens[None, :-1], use_cache=False, logits_to_keep=count).logits[0]
        logprobs = logits.float().log_softmax(1).gather(1, tokens[-count:, None])[:, 0]
        logprobs.sum().backward()
        found.append(logprobs.detach())
    return torch.cat(found)
