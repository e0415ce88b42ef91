"""Schemas as agents send them, and an engine that wanders at random through a grammar."""

import random
from contextlib import nullcontext
from typing import Literal

from pydantic import BaseModel, Field

from fastragen.engines.protocol import Completion, finish_reason
from tests.support.agents import client_of
from tests.support.restricted import as_booleans


class Place(BaseModel):
    row: int = Field(ge=0, le=9)
    side: Literal["left", "right"]


class Move(BaseModel):
    note: str
    to: Place
    tags: list[bool] = Field(max_length=2)
    speed: Literal["slow", "fast"] | None


class Verdict(BaseModel):
    side: Literal["left", "right"]
    is_sure: bool


def parsing(row, endpoint):
    completions = client_of(endpoint).chat.completions
    messages = [{"role": "user", "content": f"Task {row['seed']}."}]
    verdict = completions.parse(model=endpoint.model, messages=messages, response_format=Verdict).choices[0].message
    return (verdict.parsed.side == "left") + verdict.parsed.is_sure / 2


def counting(row, endpoint):
    digits = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer", "minimum": 100}}}
    messages = [{"role": "user", "content": "Count."}]
    reply = client_of(endpoint).chat.completions.create(model="any", messages=messages, response_format=digits)
    return int(reply.choices[0].message.content[:3]) / 1000


def function(name, schema, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


SOME_OPTIONAL = {
    "type": "object",
    "properties": {"a": {"type": "number"}, "text": {"type": ["string", "null"]}, "c": {"const": "x y"}},
    "required": ["text"],
    "additionalProperties": False,
}
SCHEMAS = {
    "move": Move.model_json_schema() | {"additionalProperties": False},
    "move_on": SOME_OPTIONAL,
    "wait": {"type": "object", "properties": {}, "additionalProperties": False},
}
STRICT_TOOLS = [function(name, schema) for name, schema in SCHEMAS.items()]


class Wanderer:
    """Takes any allowed token, but most often one that ends something, so that replies are short."""

    awake, tokens_computed = staticmethod(nullcontext), 0

    def __init__(self, tokenizer):
        self.size, self.running = len(tokenizer), {}
        self.endings = {*tokenizer.added_tokens_decoder, *tokenizer.convert_tokens_to_ids(list('"}]<>,e'))}
        self.lures = [tokenizer.encode(text, add_special_tokens=False) for text in _LURES]

    def submit(self, key, request):
        self.running[key] = request

    def step(self):
        finished = [(key, self._reply(request)) for key, request in self.running.items()]
        self.running = {}
        return finished

    def _reply(self, request):
        rng, tokens, planned = random.Random(request.seed), [], []
        while not (tokens and (reason := finish_reason(request, tokens))):
            allowed = as_booleans(request.allowed(tokens), self.size).nonzero()[:, 0].tolist()
            planned = planned or (list(rng.choice(self.lures)) if rng.random() < 0.3 else [])
            if (ends := sorted(request.end_tokens.intersection(allowed))) and len(allowed) < 9 and rng.random() < 0.6:
                tokens.append(ends[0])
            elif planned and planned[0] in allowed:
                tokens.append(planned.pop(0))
            else:
                endings, planned = sorted(self.endings.intersection(allowed)), []
                tokens.append(rng.choice(endings if endings and rng.random() < 0.3 else allowed))

        return Completion(tokens, [-1.0] * len(tokens), reason)


_LURES = [
    "\n</parameter>\n",
    "</arg_value>",
    '<|"|>',
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    '{"name": "',
    "null",
]
