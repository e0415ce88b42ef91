"""An engine that says given replies, and a task to play them on."""

from contextlib import nullcontext

from fastragen.config.schema import RolloutConfig
from fastragen.engines.protocol import Completion, Sampling, finish_reason
from fastragen.envs.task.protocol import LoadedTask
from fastragen.episode import Episode
from fastragen.rollout.driver import Driver
from fastragen.rollout.formats.choice import Formats
from fastragen.rollout.formats.tags import tag_template
from tests.support.synthetic import byte_tokenizer

CHAT = tag_template(byte_tokenizer())
GOOD = "go</think><answer>1 || 2</answer>"


def spelled(text):
    """A token for each character, which is not how the tokenizer would encode the text."""
    return [token for character in text for token in CHAT.tokenizer.encode(character)]


class ScriptedEngine:
    """Says the given replies in turn, over and over, a token at a time."""

    awake, tokens_computed = staticmethod(nullcontext), 0

    def __init__(self, *replies):
        self.replies = [spelled(reply) if isinstance(reply, str) else reply for reply in replies]
        self.running, self.requests = {}, {}

    def submit(self, key, request):
        self.requests.setdefault(key, []).append(request)
        self.running[key] = []

    def step(self):
        finished = []
        for key, tokens in list(self.running.items()):
            tokens.append(self.replies[(len(self.requests[key]) - 1) % len(self.replies)][len(tokens)])
            if reason := finish_reason(self.requests[key][-1], tokens):
                finished.append((key, Completion(self.running.pop(key), [-1.0] * len(tokens), reason)))
        return finished


class Adder:
    """Rewards each number with itself. 0 ends the episode."""

    def reset(self, *, seed, options):
        self.seed = seed
        return "start </think><answer>9</answer>", {"instruction": "Add."}

    def step(self, action):
        if not action.isdigit():
            return "what?", 0, False, False, {"invalid": True}
        return f"got {action}", int(action), action == "0", False, {"success": action == "0"}


def play(engine, env=Adder, count=1, context=10000, blocking=False, chat=CHAT, **settings):
    episodes = [Episode(seed, seed) for seed in range(count)]
    config = RolloutConfig(**{"max_turns": 2} | settings)
    Driver(engine, Formats(chat.tokenizer, config), {"": LoadedTask(env, 2, blocking)}, config, context).play(
        episodes, "train", Sampling(), [0] * count
    )
    return episodes
