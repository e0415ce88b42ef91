"""`share_prefixes` against TRL's own training, from the same seed."""

import pytest
from transformers import TrainerCallback

from tests.support.families import make_model
from tests.support.helpers import require, run_on_two_ranks
from tests.support.monitoring import PREFIX
from tests.support.synthetic import random_model, save_model
from tests.support.trl_worker import assert_sharing_changes_nothing, make_trainer

pytestmark = pytest.mark.peers
LOSSES = "grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"


@pytest.fixture
def trl():
    require("trl", "test-peers")
    from fastragen.integrations import trl

    return trl


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), random_model())


@pytest.mark.parametrize("beta", [0, 0.1])
@pytest.mark.parametrize("loss_type", LOSSES)
def test_each_loss(loss_type, beta, trl, model, tmp_path):
    """A batch serves two steps, so that ratios leave 1."""
    plain, shared = assert_sharing_changes_nothing(model, tmp_path, loss_type=loss_type, beta=beta, num_iterations=2)
    assert shared < 0.4 * plain  # left as TRL shuffles them, the micro-batches would share far less


@pytest.mark.parametrize(
    "settings",
    [
        {"entropy_coef": 0.1, "temperature": 0.7},
        {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0, "steps_per_generation": 2},
        {"top_entropy_quantile": 0.4},
        {"importance_sampling_level": "sequence", "steps_per_generation": 8, "beta": 0.1},
        {"loss_type": "bnpo", "steps_per_generation": 3, "num_iterations": 2, "max_steps": 6},
        {"topics": range(9), "steps_per_generation": 3, "max_steps": 5},  # an epoch ends in the middle of a step
        {"mask_truncated_completions": True, "pad_to_multiple_of": 8, "gradient_checkpointing": True},
        {"cast_lm_head_to_fp32": True, "gradient_accumulation_steps": 1, "per_device_train_batch_size": 12},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_other_settings(settings, trl, model, tmp_path):
    assert_sharing_changes_nothing(model, tmp_path, **settings)


def test_lora_and_evaluation(trl, model, tmp_path):
    from peft import LoraConfig

    def evaluate(trainer):
        trainer.eval_dataset = trainer.train_dataset
        trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 2

    lora = {"peft_config": LoraConfig(init_lora_weights="gaussian"), "gradient_checkpointing": True, "beta": 0.1}
    assert_sharing_changes_nothing(model, tmp_path, lambda sharing: [evaluate, sharing], learning_rate=0.5, **lora)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "bnpo"])
@pytest.mark.parametrize("order", [1, -1])
def test_beside_the_filter_and_the_callback(loss_type, order, trl, model, tmp_path):
    trainers = []

    def watch(trainer):
        trainer.add_callback(trl.CollapseCallback(trainer, every=1))
        trainers.append(trainer)

    def changes(sharing):
        return [sharing, watch, trl.add_snr_filter][::order]

    assert_sharing_changes_nothing(model, tmp_path, changes, loss_type=loss_type, max_steps=2)
    plain, shared = (trainer.state.log_history[1] for trainer in trainers)
    assert 0 < shared["rollout/groups_kept"] == plain["rollout/groups_kept"] < 4
    assert shared[f"{PREFIX}mi_estimate"] == pytest.approx(plain[f"{PREFIX}mi_estimate"], abs=1e-4)


def test_two_ranks(trl, model, tmp_path):
    run_on_two_ranks("tests.support.trl_worker", "share", model, tmp_path)


def test_a_model_that_cannot_share_is_left_to_trl(trl, tiny_model, tmp_path, caplog):
    trainer = make_trainer(tiny_model, tmp_path)
    before = set(vars(trainer))
    trl.share_prefixes(trainer)
    assert set(vars(trainer)) == before
    assert "its attention has dropout" in caplog.text
    assert not trainer.model.training


def test_what_is_refused(trl, model, tmp_path, monkeypatch):
    trainer = make_trainer(model, tmp_path)
    with (
        monkeypatch.context() as patch,
        pytest.raises(ValueError, match=r"supports TRL 1.20 and 1.21, but this is 1.2.0"),
    ):
        patch.setattr("trl.__version__", "1.2.0")
        trl.share_prefixes(trainer)
    with pytest.raises(TypeError, match="GRPOTrainer"):
        trl.share_prefixes(TrainerCallback())
    trl.share_prefixes(trainer)
    with pytest.raises(ValueError, match="already"):
        trl.share_prefixes(trainer)

    trainer = make_trainer(save_model(tmp_path / "experts", make_model("qwen3_moe")), tmp_path)
    with pytest.raises(ValueError, match="router_aux_loss_coef=0"):
        trl.share_prefixes(trainer)
    trainer.__class__ = type("Mine", (type(trainer),), {"_compute_loss": lambda *_: 0})
    with pytest.raises(ValueError, match="Mine has its own _compute_loss"):
        trl.share_prefixes(trainer)
