"""Training through the endpoint."""

import json
import signal

import psutil
import pytest
import torch
from transformers import AutoTokenizer

import fastragen
from fastragen.cli.program import main
from fastragen.errors import UserError
from tests.support.agents import QUESTION, assert_trained_on_what_it_sent, client_of
from tests.support.helpers import assert_same_gradients, read_lines, write_rows
from tests.support.jobs import results, run, running
from tests.support.tiers import slow_case
from tests.support.training import assert_really_trained, make_trainer, spy, train

TRIMMING = {"name": "agent", "run": "tests.support.agents:trimming"}
FREELY = {"think_budget": None, "max_turns": 5}
CURL = f"""curl -sf $OPENAI_BASE_URL/chat/completions -H "Authorization: Bearer $OPENAI_API_KEY" -d '{json.dumps({"messages": QUESTION})}'"""  # noqa: E501


class Chatting:
    def reset(self, *, seed, options):
        return [{"role": "user", "content": f"Task {seed}."}], {}

    def step(self, action):
        return f"That has {len(action)}.", len(action) / 8, False, False, {}


def chatting(row, endpoint):
    """Does what the built-in loop does with `Chatting`."""
    client, messages, reward = client_of(endpoint), [{"role": "user", "content": f"Task {row['seed']}."}], 0
    for _ in range(3):
        message = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message
        messages += [message, {"role": "user", "content": f"That has {len(message.content)}."}]
        reward += len(message.content) / 8
    return reward


def test_a_whole_history_gives_the_tokens_and_gradients_of_the_built_in_loop(make_config, tmp_path):
    found = []
    for name, env in (("loop", {"name": Chatting}), ("agent", {"name": "agent", "run": chatting})):
        rollout = FREELY | {"max_turns": 3}
        trainer = make_trainer(
            make_config(env=env, rollout=rollout, train={"steps": 1}, output_dir=str(tmp_path / name))
        )
        seen = spy(trainer.learner.optimizer, trainer.parts.policy.decoder.model)
        trainer.run()
        episodes = read_lines(tmp_path / name / "rollouts/train_000001.jsonl")
        found.append(([(e["tokens"], e["sampled"], e["return"], e["kept"]) for e in episodes], seen[0][1]))
    assert found[1][0] == found[0][0]
    assert_same_gradients(found[1][1], found[0][1], 1e-6)


@pytest.mark.parametrize(("ranks", "algorithm"), [(1, "ppo"), slow_case(2, "grpo")])
def test_a_trimmed_history_is_trained_on_as_it_was_sent(make_config, tiny_model, tmp_path, ranks, algorithm):
    changes = {"algorithm": {"name": algorithm}, "collapse": {"every": 1}, "eval": {"every": 2}}
    config = make_config(env=TRIMMING, rollout=FREELY, filter={"strategy": "none"}, **changes)
    run(config, ranks=ranks)
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert_really_trained(config, rows)
    episodes = read_lines(tmp_path / "run/rollouts/train_000002.jsonl")
    assert_trained_on_what_it_sent(episodes, AutoTokenizer.from_pretrained(tiny_model))
    assert max(episode["logprob_gap"] for episode in episodes) < 1e-3
    row = rows[-1]
    assert (row["train/kept_episodes"], row["train/turns"], row["train/sequences"], row["val/episodes"]) == (
        12,
        5,
        5,
        4,
    )
    assert 0.3 < row["train/shared_prompt"] < 0.7 and row["collapse_trajectory_sample/samples"] == 4
    assert row["tokens/update_computed"] < row["tokens/update_represented"] / 2


@pytest.mark.slow
def test_resuming_eval_show_report_and_sft(make_config, tmp_path, capsys):
    env = {"name": "agent", "run": "tests.test_agent_training:chatting"}
    whole, parted = (
        make_config(env=env, rollout=FREELY, output_dir=str(tmp_path / name)) for name in ("run", "parted")
    )
    train(whole)
    fastragen.train(parted, overrides={"train.steps": 1})
    fastragen.train(parted, resume=True)
    torch.testing.assert_close(results(parted)[1], results(whole)[1], rtol=0, atol=0)
    assert fastragen.evaluate(whole)["val/turns"] == 3
    assert main(["report", whole.output_dir]) == main(["show", whole.output_dir]) == 0
    assert "task │ That has" in capsys.readouterr().out
    ended = [episode | {"cut_off": []} for episode in read_lines(tmp_path / "run/rollouts/train_000001.jsonl")]
    warm = fastragen.sft(whole, overrides={"sft.data": write_rows(tmp_path, ended), "output_dir": tmp_path / "warm"})
    assert warm.metrics[-1]["train/turns"] == 3


def test_a_shell_script_with_curl_trains(make_config):
    config = make_config(
        env={"name": "agent", "command": f"{CURL} | grep -o 'content.*logprobs' | wc -c"}, rollout=FREELY
    )
    assert_really_trained(config, train(config))


def test_a_signal_stops_the_run_and_its_agents(make_config, tmp_path):
    file = tmp_path / "children"
    command = f"setsid sleep 300 & echo $! $$ >> {file}; sleep 300"
    with running(make_config(env={"name": "agent", "command": command})) as job:
        job.wait_until(lambda: file.exists() and len(file.read_text().split()) == 24)
        psutil.Process(job.workers()[0]).send_signal(signal.SIGTERM)
        job.expect(128 + signal.SIGTERM)
    pids = set(map(int, file.read_text().split()))
    assert [own for own in psutil.process_iter(["status"]) if own.pid in pids and own.info["status"] != "zombie"] == []


@pytest.mark.parametrize(
    ("rollout", "message"), [({"format": "tags"}, "own prompts"), ({"context_turns": 1}, "history")]
)
def test_what_does_not_apply_to_an_agent_is_refused(make_config, rollout, message):
    with pytest.raises(UserError, match=message):
        train(make_config(env=TRIMMING, rollout=rollout))
