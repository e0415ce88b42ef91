"""The keys that fastragen takes for verl's and TRL's are really theirs."""

from dataclasses import fields
from importlib.util import find_spec
from inspect import signature
from pathlib import Path

import pytest
import yaml

from fastragen.config.other_trainers import _OURS, hints
from fastragen.config.storing import by_key

pytestmark = pytest.mark.peers

OF_RAGEN = (
    "model_path", "lora.", "es_manager.", "agent_proxy.", "collapse_detection.", "micro_batch_size_per_gpu",
    "actor_rollout_ref.rollout.rollout_filter_", "actor_rollout_ref.actor.filter_loss_scaling",
    "algorithm.high_level_gamma", "algorithm.bi_level_gae", "algorithm.soft_advantage_reweight",
)  # fmt: skip


@pytest.fixture(scope="module")
def verls_keys():
    file = Path(find_spec("verl").origin).parent / "trainer/config/_generated_ppo_trainer.yaml"
    return set(by_key(yaml.safe_load(file.read_text())))


def test_every_key_with_a_hint_exists(verls_keys):
    from trl import GRPOConfig, GRPOTrainer

    trls_keys = {field.name for field in fields(GRPOConfig)} | set(signature(GRPOTrainer).parameters)
    unknown = {key for key in _OURS.keys() - verls_keys - trls_keys if not key.startswith(OF_RAGEN)}
    assert unknown == {"reward.custom_reward_function.reward_kwargs"}  # verl reads it, but gives it no default


def test_a_key_of_another_model_is_not_taken_for_the_policys(verls_keys):
    others = [key for key in verls_keys if key.startswith(("reward_model.", "reward.reward_model.", "distillation."))]
    assert len(others) > 50
    assert [key for key in others if hints(key, 1)] == []
