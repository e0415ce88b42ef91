"""What FSDP2 casts and copies on one rank. tests/distributed has several ranks."""

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor

from tests.support import gradient_worker
from tests.support.helpers import assert_same_gradients, read_lines
from tests.support.jobs import run
from tests.support.training import make_trainer, train
from tests.support.vision import vision_folder

BUDGET = {"token_budget": 64, "lr": 0}


@pytest.fixture
def start(make_config):
    trainers = []

    def make(**changes):
        if trainers:
            trainers.pop().world.disconnect()
        trainers.append(make_trainer(make_config(**changes | {"train": BUDGET | changes.get("train", {})})))
        return trainers[0]

    yield make
    for trainer in trainers:
        trainer.world.disconnect()


@pytest.fixture
def traffic(monkeypatch):
    """FSDP's gatherings of a weight, and for each of its reductions of one, whether it found a gradient to add to."""
    seen = {"gathered": [], "reduced": []}
    gather, reduce = FSDPParam.to_unsharded, _fsdp_param_group.foreach_reduce

    def reducing(parameters, *arguments, **keywords):
        seen["reduced"] += [parameter.sharded_param.grad is not None for parameter in parameters]
        return reduce(parameters, *arguments, **keywords)

    monkeypatch.setattr(FSDPParam, "to_unsharded", lambda own: seen["gathered"].append(own) or gather(own))
    monkeypatch.setattr(_fsdp_param_group, "foreach_reduce", reducing)
    return seen


def one_mini_batch(trainer):
    """Its gradients, and the number of its passes that have any."""
    learner, passes = trainer.learner, []
    embeddings = trainer.parts.policy.decoder.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled())):
        learner.accumulate_gradients(learner.prepare(gradient_worker.batches()["uneven work"]))
    gradients = {name: parameter.grad for name, parameter in learner.optimizer.named.items()}
    return {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in gradients.items()}, sum(passes)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("lora", [None, 4])
def test_one_rank_casts_each_weight_once_for_a_mini_batch(start, traffic, offload, lora):
    settings = {"model": {"dtype": "bfloat16"}, "lora": {"rank": lora}}
    expected, _ = one_mini_batch(start(**settings, parallel={"cpu_offload": offload, "keep_gathered": False}))
    trainer = start(**settings, parallel={"cpu_offload": offload})
    each_time = {name: len(events) for name, events in traffic.items()}
    for events in traffic.values():
        events.clear()
    gradients, passes = one_mini_batch(trainer)
    assert passes > 4
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    parameters = list(trainer.parts.policy.decoder.model.parameters())
    assert len(traffic["reduced"]) == len(gradients) == each_time["reduced"] / passes
    # Frozen weights are used where they lie, unless they are offloaded.
    assert len(traffic["gathered"]) == (len(parameters) if offload else len(gradients)) < each_time["gathered"] / passes
    assert all(isinstance(parameter, DTensor) for parameter in parameters if parameter.requires_grad)


def test_offloaded_gradients_never_take_fsdps_blocking_copy(start, traffic):
    """FSDP blocks on the copy to the host exactly when the parameter has a gradient already."""
    expected, _ = one_mini_batch(start())
    gradients, passes = one_mini_batch(start(parallel={"cpu_offload": True, "keep_gathered": False}))
    assert traffic["reduced"] == [False] * passes * len(gradients)
    assert_same_gradients(gradients, expected, 1e-5)


@pytest.mark.parametrize("lora", [None, 4])
def test_tied_embeddings_stay_tied_but_a_critic_keeps_its_own_head(start, lora):
    parts = start(model={"dtype": "bfloat16"}, lora={"rank": lora}, algorithm={"name": "ppo"}).parts
    for scorer, is_tied in ((parts.policy, True), (parts.critic, False)):
        model = scorer.decoder.model
        assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == is_tied


@pytest.mark.parametrize(
    ("ranks", "trains_tower", "parallel"),
    [
        (1, True, {}),
        (1, False, {"cpu_offload": True}),
        pytest.param(1, True, {"cpu_offload": True}, marks=pytest.mark.exhaustive),
        pytest.param(2, True, {}, marks=pytest.mark.slow),
        pytest.param(2, True, {"shard_size": 1}, marks=pytest.mark.exhaustive),
        pytest.param(2, False, {"cpu_offload": True}, marks=pytest.mark.exhaustive),
    ],
)
def test_weights_stay_gathered_beside_a_tower_that_passes_on_text_leave_out(
    make_config, tmp_path_factory, tmp_path, ranks, trains_tower, parallel
):
    def gradient_norm(keeps):
        config = make_config(
            model={"name": vision_folder(tmp_path_factory, "idefics3"), "dtype": "bfloat16"},
            env={"name": "tests.support.vision:Gallery"},
            rollout={"prompts": 2, "group_size": 2, "max_turns": 1},
            vision={"train": trains_tower},
            train=BUDGET | {"steps": 1},
            parallel=parallel | {"keep_gathered": keeps},
            output_dir=str(tmp_path / f"keeps-{keeps}"),
        )
        if ranks == 1:
            train(config)
        else:
            run(config, ranks=ranks)
        (row,) = read_lines(f"{config.output_dir}/metrics.jsonl")
        return row["train/grad_norm"]

    expected = gradient_norm(False)
    assert expected > 0
    assert gradient_norm(True) == pytest.approx(expected, rel=1e-5)
