"""How much of what adapters have learnt reaches an engine that holds bf16: `pytest bench/test_lora_rounding.py`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.steps import MODEL
from fastragen.config.loading import load_config
from fastragen.model.lora import add_adapters, plain_weights

UPDATES = (1, 4, 16)
CPU = torch.device("cpu")


def test_the_share_of_the_change_that_an_engine_sees(note):
    """REINFORCE rewards long words. All arithmetic is in fp32, so that only the weights' rounding shows."""
    config = load_config("sokoban-24gb")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    policy, engine = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32) for _ in range(2))
    add_adapters(config, policy)
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], config.train.lr)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Describe a town."}], add_generation_prompt=True
    )
    prompt = torch.tensor([prompt["input_ids"]])
    start = prompt.shape[1]
    torch.manual_seed(0)

    def sample(count):
        lengths = {"min_new_tokens": 16, "max_new_tokens": 16}
        return policy.generate(prompt, do_sample=True, top_k=0, num_return_sequences=count, **lengths)

    def logprobs(model, ids):
        return model(ids).logits[:, start - 1 : -1].log_softmax(2).gather(2, ids[:, start:, None]).flatten(1)

    @torch.no_grad()
    def change_with(weights):
        engine.load_state_dict(dict(weights))
        return (logprobs(engine, held_out) - before).flatten()

    held_out = sample(16)
    before = logprobs(engine, held_out).detach()
    for update in range(1, UPDATES[-1] + 1):
        ids = sample(4)
        rewards = torch.tensor([len(tokenizer.decode(row[start:])) for row in ids], dtype=torch.float32)
        (-(rewards - rewards.mean()) @ logprobs(policy, ids).mean(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if update not in UPDATES:
            continue
        exact = change_with(plain_weights(policy, CPU, torch.float32))
        nearest = change_with((name, w.bfloat16()) for name, w in plain_weights(policy, CPU, torch.float32))
        sent = change_with(plain_weights(policy, CPU, torch.bfloat16))
        for name, seen in (("to the nearest", nearest), ("as the engine is sent them", sent)):
            share, gap = seen @ exact / (exact @ exact), (seen - exact).abs().mean()
            note(f"{update} updates, {name}: {share:.0%} of the change, gap {gap:.4f} of {exact.abs().mean():.4f}")
        assert (sent - exact).norm() < (nearest - exact).norm()
