"""Real TRL training on a tiny model, in this process or under torchrun."""

import copy
import json
import sys
import zlib
from pathlib import Path


def right(completions, topic, **_):
    """It varies in topics 0 and 1 only."""
    return [zlib.crc32(str(text).encode()) % 5 / 4 * (own < 2) for text, own in zip(completions, topic, strict=True)]


def form(completions, **_):
    return [0.5] * len(completions)


def make_trainer(model, folder, topics=range(4), chat=True, reward=right, peft_config=None, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    prompts = [[{"role": "user", "content": f"Topic {n}."}] if chat else f"Topic {n}." for n in topics]
    defaults = {
        "max_steps": 1, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "num_generations": 4,
        "max_completion_length": 6, "use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1,
        "save_strategy": "no", "disable_tqdm": True, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0,
        "lr_scheduler_type": "constant", "gradient_checkpointing": False, "num_completions_to_print": 1,
    }  # fmt: skip
    return GRPOTrainer(
        model,
        [reward, form],
        GRPOConfig(str(folder), **defaults | settings),
        Dataset.from_dict({"prompt": prompts, "topic": list(topics)}),
        peft_config=peft_config,
    )


def watch_and_filter(model, folder):
    from fastragen.integrations.trl import CollapseCallback, add_snr_filter

    trainer = make_trainer(model, folder, topics=[0, 5, 6, 7], gradient_accumulation_steps=2, max_steps=2)
    trainer.add_callback(CollapseCallback(trainer, every=1))
    add_snr_filter(trainer)
    trainer.train()
    total = sum(parameter.double().sum().item() for parameter in trainer.model.parameters())
    result = json.dumps([total, trainer.state.log_history[:2]])
    (Path(folder) / f"{trainer.accelerator.process_index}.json").write_text(result)


def varied(completions, topic, **_):
    return right(completions, [own % 3 for own in topic])


def assert_sharing_changes_nothing(model, folder, prepare=None, **settings):
    """Train with and without, and return how many tokens went through the first layer with gradients in each."""
    import torch

    from fastragen.integrations.trl import share_prefixes

    # Many tokens end a reply, so that lengths differ.
    defaults = {"topics": range(8), "reward": varied, "max_steps": 3, "learning_rate": 0.05}
    defaults["generation_kwargs"] = {"eos_token_id": list(range(0, 384, 4))}
    runs = []
    for shares in (False, True):
        torch.manual_seed(0)
        trainer, tokens = make_trainer(model, folder, **copy.deepcopy(defaults | settings)), []
        before = [parameter.detach().clone() for parameter in trainer.model.parameters()]
        layer = next(module for module in trainer.model.modules() if "DecoderLayer" in type(module).__name__)
        layer.register_forward_pre_hook(
            lambda _, inputs, own=tokens: own.append(inputs[0].shape[:2].numel() * torch.is_grad_enabled())
        )
        for change in prepare(share_prefixes) if prepare else [share_prefixes]:
            if shares or change is not share_prefixes:
                change(trainer)
        trainer.train()
        moves = {index: now.detach() - before[index] for index, now in enumerate(trainer.model.parameters())}
        runs.append((trainer.state.log_history[:-1], moves, sum(tokens)))
    (plain_log, plain_moves, plain_tokens), (log, moves, tokens) = runs
    assert any(row["completions/min_length"] < row["completions/max_length"] for row in log if "reward" in row)
    for row, plain_row in zip(log, plain_log, strict=True):
        for name in {"loss", "grad_norm", "reward", "eval_loss", "entropy_coef"} & plain_row.keys():
            assert abs(row[name] - plain_row[name]) <= 1e-4 * max(1, abs(plain_row[name])), (name, row, plain_row)
    largest = max(move.abs().max() for move in plain_moves.values())
    assert largest > 1e-3
    assert max((moves[index] - move).abs().max() for index, move in plain_moves.items()) <= 1e-4 * min(1, 10 * largest)
    return plain_tokens, tokens


def share(model, folder):
    from fastragen.integrations.trl import add_snr_filter

    assert_sharing_changes_nothing(model, folder, beta=0.1, gradient_checkpointing=True)
    assert_sharing_changes_nothing(model, folder, lambda sharing: [sharing, add_snr_filter], loss_type="bnpo")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
