"""Batches as other trainers hold them, and a loss on them."""

import random

import torch


def padded_batch(seed=0, prompts=(9, 14), members=3, device="cpu"):
    """Prompts are padded on the left and replies on the right. Groups are shuffled, and a tool's result is unscored."""
    rng, rows = random.Random(seed), []
    system = rng.choices(range(5, 200), k=4)
    for length in prompts:
        prompt = system + rng.choices(range(5, 200), k=length - 4)
        rows += [(prompt, [7, *rng.choices(range(5, 200), k=rng.randint(0, 8))]) for _ in range(members)]
    rows.append(rows[0])
    rng.shuffle(rows)
    left = max(prompts) + 1
    input_ids, attention_mask, loss_mask = torch.zeros(3, len(rows), left + 10, dtype=torch.long)
    for row, (prompt, reply) in enumerate(rows):
        input_ids[row, left - len(prompt) : left + len(reply)] = torch.tensor(prompt + reply)
        attention_mask[row, left - len(prompt) : left + len(reply)] = 1
        loss_mask[row, left : left + len(reply)] = 1
    loss_mask[:, left + 3] = 0
    return input_ids.to(device), attention_mask.to(device), loss_mask.to(device)


def some_loss(logprobs, entropy):
    """Each token's gradient depends on its whole row."""
    signs = torch.linspace(-1, 2, len(logprobs), device=logprobs.device)
    return (signs * (logprobs.sum(1) / 20).exp()).sum() + (signs[:, None] * logprobs).mean() + 0.3 * entropy.mean()
