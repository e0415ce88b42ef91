"""What `sft` would train on, without a model."""

from fastragen.config.schema import Config
from fastragen.envs.task.data import forget_shared
from fastragen.envs.task.mixture import Mixture
from fastragen.envs.task.registry import load_task
from fastragen.rollout.formats.choice import Formats
from fastragen.steps.imitate.files import Recorded
from fastragen.steps.imitate.transcriber import Transcriber
from tests.support.chat import TOKENIZER, Asking
from tests.support.helpers import write_rows


def demonstrations(folder, data, env=None, tokenizer=TOKENIZER, sft=None, images=None, **rollout):
    """`data` is a path, or rows to save."""
    source = write_rows(folder, data, "chats.jsonl") if isinstance(data, list) else str(data)
    config = Config(
        model={"name": "none"},
        env=env or {"name": Asking},
        rollout={"format": "chat", "max_tokens": 4000} | rollout,
        train={"mini_batch": 1000},
        eval={"every": 0, "episodes": 8},
        sft={"data": source} | (sft or {}),
    )
    forget_shared()
    tasks = Mixture(config.env).each(load_task)
    return Recorded(config, tasks, Formats(tokenizer, config.rollout, images), Transcriber(config.rollout, 10**5))


def lessons(*arguments, **options):
    return demonstrations(*arguments, **options).for_step(1)


def learnt(episode, tokenizer=TOKENIZER):
    return tokenizer.decode([episode.tokens[position] for position in episode.sampled])
