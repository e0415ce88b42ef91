"""Tools, tokenizers and a way to play scripted episodes in the chat format."""

from fastragen.config.schema import EnvConfig, RolloutConfig
from fastragen.engines.protocol import Sampling
from fastragen.envs.task.data import forget_shared
from fastragen.envs.task.registry import load_task
from fastragen.episode import Episode
from fastragen.rollout.driver import Driver
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.scoring import penalize_forfeits
from tests.support.helpers import ROOT
from tests.support.scripted import ScriptedEngine
from tests.support.synthetic import byte_tokenizer

TEMPLATE = ROOT / "examples/calculator/template.jinja"
END = "<|im_end|>"


def tool_tokenizer(template=None):
    """As in Qwen's, the markers are tokens of their own, but not special ones."""
    tokenizer = byte_tokenizer(template or TEMPLATE.read_text())
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    return tokenizer


TOKENIZER = tool_tokenizer()


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first
        b: The second
    """
    return a + b


def echo(text: str) -> str:
    """Say it back.

    Args:
        text: Anything
    """
    return text


def is_five(answer, row):
    return answer == "5"


def call(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


class Asking:
    """One question, which any answer ends."""

    def __init__(self, observation="2 + 3?", instruction=""):
        self.observation, self.instruction = observation, instruction

    def reset(self, *, seed, options):
        return self.observation, {"instruction": self.instruction}

    def step(self, action):
        return "", float(action == "5"), True, False, {"success": action == "5"}


def play_chat(
    replies, env=None, tokenizer=TOKENIZER, groups=(0,), context=10000, end_tokens=(), images=None, **settings
):
    """Play an episode of each of the `groups`. `replies` are texts to say in turn, or an engine."""
    forget_shared()
    config = RolloutConfig(**settings)
    if isinstance(replies, list):
        replies = ScriptedEngine(*(tokenizer.encode(reply, add_special_tokens=False) for reply in replies))
    formats = Formats(tokenizer, config, images)
    formats.add_end_tokens(set(tokenizer.convert_tokens_to_ids(list(end_tokens))))
    task = load_task(EnvConfig(**{"name": Asking} | (env or {})))
    episodes = [Episode(group, group) for group in groups]
    Driver(replies, formats, {"": task}, config, context).play(episodes, "train", Sampling(), [0] * len(episodes))
    penalize_forfeits(episodes)
    return episodes


def returns_for(answers, env):
    """What each answer earns in one group."""
    engine = EachItsOwn(*([answer + END] for answer in answers))
    return [episode.total_reward for episode in play_chat(engine, env, groups=[0] * len(answers), format="chat")]


class EachItsOwn(ScriptedEngine):
    """Gives each episode a script of its own. One that is played again has a new key, and gets the first."""

    def __init__(self, *scripts):
        self.engines = [ScriptedEngine(*map(TOKENIZER.encode, script)) for script in scripts]

    def submit(self, key, request):
        self.engines[key if key < len(self.engines) else 0].submit(key, request)

    def step(self):
        return [finished for engine in self.engines for finished in engine.step()]
