"""The monitor and the filter, as another training loop would use them."""

import json

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from fastragen import CollapseMonitor, collapse_metrics, snr_filter
from tests.support.helpers import require
from tests.support.monitoring import PREFIX, example
from tests.support.reference import cell_by_cell


def padded_batch(topical, shuffled=False):
    """Prompts are padded on the left and responses on the right, with the token that also ends them."""
    topics, replies, rewards = zip(*topical.rollouts(shuffled), strict=True)
    prompts = torch.tensor([[-1, -1, *topical.prompts[topic]] for topic in topics])
    responses = [topical.tokenizer.encode(reply + "!" * (n % 3) + "<|im_end|>") for n, reply in enumerate(replies)]
    responses = pad_sequence(list(map(torch.tensor, responses)), True, -1)
    return {
        "prompts": prompts.where(prompts >= 0, 2),
        "responses": responses.where(responses >= 0, 2),
        "prompt_mask": prompts >= 0,
        "response_mask": (responses >= 0).long(),
        "uids": np.array([f"uid-{7 - topic}" for topic in topics], object),
        "rewards": torch.tensor(rewards),
    }


def response_logprobs(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"], batch["position_ids"]).logits
    logprobs = logits[:, -batch["responses"].shape[1] - 1 : -1].log_softmax(2)
    return logprobs.gather(2, batch["responses"][..., None])[..., 0]


@pytest.fixture(scope="module")
def expected(topical):
    reasonings = [topical.tokenizer.encode(text) for text in topical.reasonings]
    scores = cell_by_cell(topical.model, topical.contexts, reasonings)
    metrics = collapse_metrics(scores, topical.topics, list(map(len, reasonings)))
    return {PREFIX + key: pytest.approx(value, rel=1e-3, abs=1e-4) for key, value in metrics.items()}


def test_the_documented_loop(topical, expected):
    names = padded_batch(topical) | {"model": topical.model, "tokenizer": topical.tokenizer, "step": 5}
    exec(example("snr_filter(rewards"), names)
    assert {key: names["metrics"][key] for key in expected} == expected
    assert names["keep"].tolist() == [topic < 2 for topic in topical.topics]
    assert snr_filter(names["rewards"], names["uids"]).kept == ["uid-6", "uid-7"]


@pytest.mark.peers
def test_the_documented_verl_step(topical, expected):
    require("verl", "test-peers")
    from verl import DataProto

    class Trainer:
        tokenizer, global_steps = topical.tokenizer, 5

        def _compute_old_log_prob(self, data):
            assert len(data) % 3 == 0
            return DataProto.from_dict({"old_log_probs": response_logprobs(topical.model, data.batch)}), 0

    given, trainer = padded_batch(topical), Trainer()
    trainer.actor_rollout_wg = type("Workers", (), {"world_size": 3})
    tensors = {key: given[key] for key in ("prompts", "responses", "response_mask")}
    tensors["attention_mask"] = torch.cat([given["prompt_mask"], given["response_mask"]], 1)
    tensors["token_level_scores"] = given["rewards"][:, None] * torch.eye(1, given["responses"].shape[1])
    names = {"self": trainer, "metrics": {}, "batch": DataProto.from_dict(tensors, {"uid": given["uids"]})}
    exec(example("DataProto"), names)
    assert {key: names["metrics"][key] for key in expected} == expected
    assert names["batch"].batch["response_mask"].any(1).tolist() == [topic < 2 for topic in topical.topics]


def update(monitor, model, batch):
    masks = {key: batch[key] for key in ("prompt_mask", "response_mask")}
    return monitor.update(model, batch["prompts"], batch["responses"], **masks, group_ids=batch["uids"])


def test_a_function_can_stand_for_the_model(topical, expected):
    metrics = update(
        CollapseMonitor(topical.tokenizer), lambda b: response_logprobs(topical.model, b), padded_batch(topical)
    )
    assert {key: metrics[key] for key in expected} == expected


def test_it_remembers_across_a_restart_and_raises_the_alarm(topical, caplog):
    first, second = (CollapseMonitor(topical.tokenizer, window=1) for _ in range(2))
    healthy = update(first, topical.model, padded_batch(topical))
    assert (first.regime, first.should_stop, caplog.text) == ("diverse reasoning", False, "")
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    same, metrics = (update(monitor, topical.model, padded_batch(topical, True)) for monitor in (first, second))
    assert same == metrics
    spread = 0.9 * healthy[f"{PREFIX}marginal_std"] + 0.1 * metrics[f"{PREFIX}marginal_std"]
    assert metrics[f"{PREFIX}marginal_std_ema"] == pytest.approx(spread)
    assert (second.regime, second.should_stop, metrics["alarm/collapsed"]) == ("template collapse", True, 1)
    assert "Collapse alarm at step 2" in caplog.text


def test_only_the_first_turn_of_a_response_counts(topical):
    masked = CollapseMonitor().update(topical.model, [[5], [6]], [[7, 8, 9, 10]] * 2, response_mask=[[1, 1, 0, 1]] * 2)
    assert masked == CollapseMonitor().update(topical.model, [[5], [6]], [[7, 8]] * 2)


def test_bad_batches(topical, caplog):
    monitor = CollapseMonitor()
    with pytest.raises(ValueError, match="prompt_mask is needed"):
        monitor.update(topical.model, torch.ones(2, 3).long(), [[1], [2]])
    with pytest.raises(ValueError, match="2 prompts, 1 responses"):
        monitor.update(topical.model, [[1], [2]], [[1]])
    assert monitor.update(topical.model, [[1], [1]], [[1], [2]]) == {f"{PREFIX}empty_reasoning": 0}
    assert "single prompt" in caplog.text
