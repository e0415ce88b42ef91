"""GSPO and CISPO beside verl's and TRL's installed code: `make test-peers`."""

import pytest
import torch

from fastragen.algo import losses
from fastragen.algo.losses import token_weights
from fastragen.config.schema import AlgorithmConfig
from tests.support.helpers import require

pytestmark = pytest.mark.peers
LENGTHS = torch.tensor([7, 3, 5, 1, 6, 7])
MASK = torch.arange(7) < LENGTHS[:, None]


def draw():
    """Padded log-probs, old ones, and an advantage for each episode."""
    torch.manual_seed(0)
    old = -torch.rand(6, 7, dtype=torch.float64) * 3
    moved = old + 0.4 * torch.randn_like(old) + 0.3 * torch.tensor([1, -1, 1, -1, 0, 0])[:, None]
    return moved.requires_grad_(), old, torch.tensor([1, -2, -0.5, 0.7, 1.2, -1], dtype=torch.float64)


def assert_same(config, theirs, logprobs, old, advantages):
    function = getattr(losses, config.loss)
    parts = [function(logprobs[n, :k], old[n, :k], advantages[n].expand(k), config) for n, k in enumerate(LENGTHS)]
    ours = torch.cat([own for own, _ in parts]) @ token_weights(LENGTHS, config.averaging).double()
    assert 0 < torch.cat([figures["clip_fraction"] for _, figures in parts]).float().mean() < 1
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logprobs)[0] for loss in (ours, theirs)), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["gspo", "cispo"])
def test_against_verl(name):
    require("verl", "test-peers")
    from verl.trainer.ppo.core_algos import get_policy_loss_fn
    from verl.workers.config import ActorConfig

    config = AlgorithmConfig(loss=name, clip_low=0.2, clip_high=0.28)
    actor = ActorConfig(
        strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, clip_ratio_low=0.2, clip_ratio_high=0.28
    )
    logprobs, old, advantages = draw()
    theirs, _ = get_policy_loss_fn(name)(old, logprobs, advantages[:, None].expand(6, 7), MASK, config.averaging, actor)
    assert_same(config, theirs, logprobs, old, advantages)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {"loss": "gspo"},
            {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 3e-4, "epsilon_high": 4e-4},
        ),
        ({"loss": "cispo", "clip_high": 0.5}, {"loss_type": "cispo", "epsilon_high": 1.5}),
    ],
    ids=["gspo", "cispo"],
)
def test_against_trl(ours, theirs, tiny_model, tmp_path):
    """Its trainer is real, but is handed these log-probs in place of its model's."""
    require("trl", "test-peers")
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    arguments = GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none", **theirs)
    trainer = GRPOTrainer(tiny_model, lambda **_: [], arguments, Dataset.from_dict({"prompt": ["?"]}))
    logprobs, old, advantages = draw()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, torch.zeros_like(old), None)
    trainer.current_gradient_accumulation_steps = 1
    ids = torch.zeros(6, 7, dtype=torch.long)
    inputs = {"prompt_ids": ids, "prompt_mask": ids + 1, "completion_ids": ids, "completion_mask": MASK.long()}
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "num_items_in_batch": LENGTHS.sum().double()}
    assert_same(AlgorithmConfig(**ours), trainer._compute_loss(trainer.model, inputs), logprobs, old, advantages)
