"""Play the episodes of a user's own agent, which calls the model through an OpenAI-compatible endpoint."""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fastragen.config.schema import RolloutConfig
from fastragen.envs.agent.running import CommandFailed, Endpoint, kill_strays
from fastragen.envs.agent.task import Agent, Result, TaskFailed
from fastragen.envs.task.protocol import LoadedTask
from fastragen.envs.task.rewards import Score
from fastragen.episode import AGENT_ERROR, Episode
from fastragen.errors import UserError
from fastragen.rollout.endpoint.answering import Answerer
from fastragen.rollout.endpoint.protocol import MODEL
from fastragen.rollout.endpoint.session import Call, Session
from fastragen.rollout.formats.chat import ChatFormat
from fastragen.rollout.instance import TaskInstance
from fastragen.rollout.outside.agents import Forwarder
from fastragen.rollout.outside.asking import Asker
from fastragen.rollout.play import EpisodeEnding, Player, Playing, functions_need_an_answer
from fastragen.rollout.replies import Sampler
from fastragen.rollout.runtime.failures import Failure, failure_of, failure_of_a_program
from fastragen.rollout.runtime.waits import Coroutine, Spawn, Wait
from fastragen.rollout.scoring import reaches
from fastragen.rollout.summary import Notices

if TYPE_CHECKING:
    from fastragen.rollout.endpoint.server import Server

_NO_REPLY = "The agent ended without a reply from the endpoint."


class AgentPlayer(Player):
    """Runs an agent for each episode, and answers its calls. It listens from the first start until `close`."""

    def __init__(self, task: LoadedTask, config: RolloutConfig, notices: Notices) -> None:
        super().__init__(task, config, notices)
        self._server: Server | None = None
        self._commands_keys: set[str] = set()

    @staticmethod
    def check(task: LoadedTask, name: str, config: RolloutConfig) -> None:
        if config.format == "tags":
            raise UserError("An agent writes its own prompts, so rollout.format=tags does not apply. Leave it out.")
        if config.forgets_turns:
            raise UserError("An agent decides what history it sends. Set rollout.context_turns=null.")

    def play(self, episode: Episode, instance: TaskInstance, sampler: Sampler | Asker) -> Playing:
        agent = instance.env
        assert isinstance(agent, Agent)
        episode.format = sampler.reply_format.name
        server = self._server_on(agent.host)
        session = Session(self.config.max_turns)
        answerer = self._answerer(episode, session, sampler)
        if agent.command is not None:
            self._commands_keys.add(session.key)
        server.admit(session)
        running = agent.start(Endpoint(server.base_url, session.key, MODEL))
        running.ended.add_done_callback(session.inbox.post)
        try:
            ended = yield from _answer_calls(session, answerer)
        finally:
            server.dismiss(session)
            running.stop()
        answerer.history.fill(episode)
        if isinstance(answerer, Forwarder) and answerer.failure is not None:
            return answerer.failure
        if session.has_hit_the_limit:
            self.notices.once_in_a_run(
                f"An agent wanted more than {session.max_calls} calls, and was refused. See rollout.max_turns.", "calls"
            )
        result = self._result(agent, ended)
        if not episode.turns:
            failure = result if isinstance(result, Failure) else Failure(_NO_REPLY)
            return None if answerer.is_out_of_context else failure
        if isinstance(result, Failure):
            is_at_a_limit = session.has_hit_the_limit or answerer.is_out_of_context
            if result.is_of_a_server:
                return result
            episode.forfeit = "no_answer" if is_at_a_limit else "agent_failed"
            episode.notes[AGENT_ERROR] = result.cause
            episode.turns[-1].rewards = [agent.limit_reward if is_at_a_limit else 0.0]
            return None
        episode.rewards = {name: value for name, value in result.rewards.items() if name and value is not None}
        episode.turns[-1].rewards = [result.total]
        logged = Score(None)
        for name, value in result.metrics.items():
            logged.log(name, value)
        instance.metrics |= logged.metrics
        episode.notes |= logged.notes
        return self._ending(episode, agent, result)

    def close(self) -> None:
        if self._commands_keys:
            kill_strays(self._commands_keys)
        if self._server is not None:
            self._server.close()

    def _answerer(self, episode: Episode, session: Session, sampler: Sampler | Asker) -> Answerer | Forwarder:
        if isinstance(sampler, Asker):
            return Forwarder(episode, session, sampler)
        chat = sampler.reply_format
        assert isinstance(chat, ChatFormat)
        return Answerer(episode, session, chat, sampler, self.notices.once_in_a_run)

    def _ending(self, episode: Episode, agent: Agent, result: Result) -> EpisodeEnding:
        # A last reply that only calls a tool is no answer, whatever an earlier one said.
        answer = next(iter(episode.turns[-1].actions), None) if result.answer is None else result.answer
        passes = result.decisive is not None and reaches(result.decisive, self.task.success_reward)
        return EpisodeEnding(
            answer,
            success=passes if result.rewards or result.decisive is not None else None,
            gave_rewards=bool(result.rewards),
            is_unanswered=not result.rewards and not answer and functions_need_an_answer(self.task, episode),
            prompt=episode.messages,
            row=agent.row,
            environment=agent,
        )

    def _result(self, agent: Agent, ended: Future[Any] | None) -> Result | Failure:
        if ended is None:
            limit = f"rollout.env_timeout ({self.config.env_timeout:g} s)"
            return Failure(f"The agent neither called the endpoint nor ended within {limit}.")
        try:
            return agent.read_result(ended.result(), self.task.rewards, self.task.needs_a_reward)
        except CommandFailed as error:
            return failure_of_a_program(str(error), error.status)
        except TaskFailed as error:
            return replace(failure_of_a_program(str(error), 1), is_of_a_server=True)
        except BaseException as error:
            return failure_of(error)

    def _server_on(self, host: str) -> "Server":
        from fastragen.rollout.endpoint.server import Server  # its library is an extra

        if self._server is None:
            self._server = Server(host, keeps_alive=bool(self.config.staleness))
        return self._server


def _answer_calls(session: Session, answerer: Answerer | Forwarder) -> Generator[Spawn | Wait, Any, Future[Any] | None]:
    """Answer calls until the agent ends, and return its future, or None if it hangs.

    The time limit does not run while the agent waits for the model.
    """

    def answer(call: Call) -> Coroutine:
        yield from answerer.answer(call)
        session.inbox.post(None)
        return None

    unanswered = 0
    while True:
        event = yield Wait(session.inbox, is_timed=not unanswered, cause="the agent")
        if isinstance(event, Call):
            unanswered += 1
            yield Spawn(answer(event))
        elif event is None:
            unanswered -= 1
        else:
            while session.is_streaming:  # the agent has acted on the start of a reply, so that has to be a turn
                yield Wait(session.inbox, is_timed=False, cause="the agent")
            return None if isinstance(event, Failure) else event
