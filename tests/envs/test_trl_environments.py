"""Classes written for TRL's `environment_factory`."""

import random
from typing import ClassVar

import pytest

from fastragen import check_env
from fastragen.config.schema import EnvConfig
from fastragen.envs.task.data import forget_shared
from fastragen.envs.task.registry import load_task
from fastragen.errors import UserError
from tests.support.chat import END, TOKENIZER, EachItsOwn, call, play_chat
from tests.support.helpers import write_rows


class Tally:
    built: ClassVar[list] = []

    def __init__(self, start=0):
        self.start = start
        self.built.append(self)

    def reset(self, target=None, **row):
        self.count, self.row = self.start, row
        self.target = random.randrange(10**6) if target is None else target
        return f" Reach {self.target}."

    def step(self, by: int) -> int:
        """Add to the count.

        Args:
            by: How much
        """
        self.count += by
        return self.count

    def get_reward(self):
        return float(self.count == self.target)

    def _hidden(self): ...


class Quiet:
    def reset(self, **_):
        self.has_spoken = False

    async def speak(self) -> str:
        """Say something."""
        self.has_spoken = True
        return "said"


def stepping(by):
    return [call("step", f'{{"by": {by}}}') + END, f"done{END}"]


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "Count."}], "target": 3, "id": n} for n in range(10)]
    return write_rows(tmp_path, rows)


def test_reset_gets_the_row_methods_are_tools_and_get_reward_scores(data):
    def counted(environments, id, **_):
        assert [environment.row["id"] for environment in environments] == id
        return [environment.count for environment in environments]

    env = {"name": "trl", "factory": Tally, "data": data, "options": {"start": 1}, "reward": counted}
    episodes = play_chat(EachItsOwn(stepping(2), stepping(5)), env, groups=(0, 0), max_active=1)
    assert [(e.rewards, e.success) for e in episodes] == [
        ({"Tally": 1, "counted": 3}, True),
        ({"Tally": 0, "counted": 6}, False),
    ]
    messages = [{"role": "user", "content": "Count. Reach 3."}]
    expected = TOKENIZER.apply_chat_template(messages, [Tally().step], add_generation_prompt=True, return_dict=False)
    assert episodes[0].tokens[: episodes[0].turns[0].start] == expected


def test_without_data_a_group_shares_what_reset_draws_and_global_state_is_left_alone():
    before = random.getstate()
    episodes = play_chat(stepping(1), {"name": "trl", "factory": Tally}, groups=(0, 0, 1))
    first, second, other = (episode.turns[0].observation for episode in episodes)
    assert first == second != other
    assert random.getstate() == before


def test_instances_are_used_again():
    forget_shared()
    Tally.built.clear()
    make = load_task(EnvConfig(name="trl", factory=Tally)).make
    for seed in range(3):
        (game := make()).reset(seed=seed, options={})
        game.close()
    assert len(Tally.built) == 1


def test_a_column_chooses_among_factories(tmp_path):
    rows = [{"environment": ("tally", "quiet")[n % 2], "id": n} for n in range(20)]
    env = {"name": "trl", "factory": {"tally": Tally, "quiet": Quiet}, "data": write_rows(tmp_path, rows)}

    def spoke(environments):
        return [getattr(environment, "has_spoken", None) for environment in environments]

    episodes = play_chat([call("speak") + END, f"done{END}"], env | {"reward": spoke}, groups=range(8))
    seen = {
        (e.tools[0]["function"]["name"], len(e.tools), e.turns[0].calls[0].failure, *e.rewards.items())
        for e in episodes
    }
    assert seen == {("speak", 1, None, ("spoke", 1)), ("step", 1, "unknown", ("Tally", 0))}
    with pytest.raises(UserError, match="line 2: its 'environment' must be one of tally"):
        load_task(EnvConfig(**env | {"factory": {"tally": Tally}}))


def test_a_class_without_step_can_be_the_tasks_name(data):
    env = {"name": Quiet, "data": data, "reward": lambda environments: [e.has_spoken for e in environments]}
    assert play_chat([call("speak") + END, f"done{END}"], env)[0].success
    with pytest.raises(UserError, match=r"env\.reward is missing"):
        load_task(EnvConfig(name=Quiet))


@pytest.mark.slow
def test_check_env_takes_one():
    check_env("trl", ["step(by=2)"], {"factory": "tests.envs.test_trl_environments:Tally"})


def test_a_generator_of_the_classs_own_gets_a_notice(caplog):
    class Unseeded(Tally):
        def reset(self, **_):
            return super().reset(target=random.SystemRandom().getrandbits(64))

    play_chat(stepping(1), {"name": "trl", "factory": Unseeded}, groups=(0, 0))
    assert "began with different prompts" in caplog.text
