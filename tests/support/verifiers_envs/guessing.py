"""An endless verifiers environment of several turns, whose tasks all have one prompt."""

import itertools

import verifiers.v1 as vf


class GuessData(vf.TaskData):
    secret: int


class GuessTask(vf.Task[GuessData]):
    pass


class Guesses(vf.Taskset[GuessTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        return (GuessTask(GuessData(prompt="Guess my number.", secret=n)) for n in itertools.count())


class GameConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Game(vf.Env[GameConfig]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as interaction:
            said = await interaction.turn()
            while not said.terminated and said.last_reply != str(task.data.secret):
                said = await interaction.turn(f"It is {task.data.secret}.")
        interaction.trace.record_reward("found", not said.terminated)


__all__ = ["Game", "Guesses"]
