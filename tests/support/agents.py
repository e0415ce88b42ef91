"""Agents that use the real `openai` package, and ways to run them."""

import asyncio
import json
from contextlib import nullcontext

import openai
import openai.lib.streaming.chat
from transformers.utils import get_json_schema

from fastragen.engines.protocol import Completion, finish_reason
from tests.support.chat import END, TOKENIZER, add, call, play_chat

QUESTION = [{"role": "user", "content": "2 + 3?"}]
TOOLS = [get_json_schema(add)]
ASKED = "<think>go</think>" + call("add", '{"a": 4}')


def client_of(endpoint, kind=openai.OpenAI, **options):
    return kind(base_url=endpoint.base_url, api_key=endpoint.api_key, **options)


def _results(message):
    return [
        {"role": "tool", "tool_call_id": own.id, "content": str(add(**json.loads(own.function.arguments)))}
        for own in message.tool_calls or ()
    ]


def plain(row, endpoint):
    client, messages = client_of(endpoint), list(QUESTION)
    while True:
        message = (
            client.chat.completions.create(model=endpoint.model, messages=messages, tools=TOOLS).choices[0].message
        )
        if not message.tool_calls:
            return float(message.content == "5")
        messages += [message, *_results(message)]


async def later(row, endpoint):
    client, messages = client_of(endpoint, openai.AsyncOpenAI), list(QUESTION)
    while True:
        reply = await client.chat.completions.create(model=endpoint.model, messages=messages, tools=TOOLS)
        if not (message := reply.choices[0].message).tool_calls:
            return float(message.content == "5")
        messages += [message.model_dump(exclude={"reasoning_content"}), *_results(message)]


def streaming(row, endpoint):
    client, messages = client_of(endpoint), list(QUESTION)
    while True:
        chunks = client.chat.completions.create(model=endpoint.model, messages=messages, tools=TOOLS, stream=True)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        if not (message := state.get_final_completion().choices[0].message).tool_calls:
            return float(message.content == "5")
        messages += [message.model_dump(), *_results(message)]


def claude_of(endpoint):
    import anthropic  # it takes a second

    return anthropic.Anthropic(
        base_url=endpoint.anthropic_base_url, api_key=endpoint.api_key, _strict_response_validation=True
    )


def claude(endpoint, is_streamed=False, **options):
    client, messages, function = claude_of(endpoint), list(QUESTION), TOOLS[0]["function"]
    tools = [{"name": "add", "description": function["description"], "input_schema": function["parameters"]}]
    options |= {"model": endpoint.model, "max_tokens": 400, "messages": messages, "tools": tools}
    while True:
        if is_streamed:
            with client.messages.stream(**options) as stream:
                blocks = stream.get_final_message().content
        else:
            blocks = client.messages.create(**options).content
        if not (calls := [block for block in blocks if block.type == "tool_use"]):
            return float(blocks[0].text == "5")
        results = [{"type": "tool_result", "tool_use_id": own.id, "content": str(add(**own.input))} for own in calls]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


def trimming(row, endpoint):
    """Sends its instruction and the last exchange alone, and then asks a helper twice at once."""
    instruction = [{"role": "system", "content": f"Task {row['seed']}." + " goal" * 40}]

    async def converse():
        client, history = client_of(endpoint, openai.AsyncOpenAI), []

        async def ask(messages):
            reply = await client.chat.completions.create(model=endpoint.model, messages=messages)
            return reply.choices[0].message.content

        for number in range(3):
            question = {"role": "user", "content": f"Step {number}."}
            answer = await ask([*instruction, *history, question])
            history = [question, {"role": "assistant", "content": f"Summary: {len(answer)}"}]
        answers = await asyncio.gather(*(ask([{"role": "user", "content": f"Check {n}."}]) for n in range(2)))
        await client.close()
        return answers

    return sum(map(len, asyncio.run(converse()))) / 10


def assert_trained_on_what_it_sent(episodes, tokenizer):
    """For saved episodes of `trimming`."""
    for episode in episodes:
        turns = episode["turns"]
        instruction = [{"role": "system", "content": f"Task {episode['seed']}." + " goal" * 40}]
        sent, history = [], []
        for number, turn in enumerate(turns[:3]):
            question = {"role": "user", "content": f"Step {number}."}
            sent.append([*instruction, *history, question])
            history = [question, {"role": "assistant", "content": f"Summary: {len(turn['content'])}"}]
        sent += [[{"role": "user", "content": f"Check {n}."}] for n in range(2)]
        expected = [tokenizer.apply_chat_template(own, add_generation_prompt=True, return_dict=False) for own in sent]
        assert sorted(episode["tokens"][turn["context"] : turn["start"]] for turn in turns) == sorted(expected)
        assert episode["sampled"] == [at for turn in turns for at in range(turn["start"], turn["end"])]


class Responder:
    """An engine that says, a token at a time, what a function makes of the prompt's text."""

    awake, tokens_computed = staticmethod(nullcontext), 0

    def __init__(self, respond):
        self.respond, self.running, self.requests = respond, {}, []

    def submit(self, key, request):
        self.requests.append(request)
        self.running[key] = request, TOKENIZER.encode(self.respond(TOKENIZER.decode(request.prompt))), []

    def step(self):
        finished = []
        for key, (request, reply, tokens) in list(self.running.items()):
            tokens.append(reply[len(tokens)])
            if reason := finish_reason(request, tokens):
                del self.running[key]
                finished.append((key, Completion(tokens, [-1.0] * len(tokens), reason)))
        return finished


def adding(prompt):
    return f"5{END}" if "<|im_start|>tool" in prompt else ASKED + END


def play_agent(run, engine=None, env=None, **settings):
    """Play an agent, which is a function or a command. The engine calls `add`, and then answers 5."""
    given = {"run": run} if callable(run) else {"command": run}
    return play_chat(engine or Responder(adding), {"name": "agent"} | given | (env or {}), **settings)


def outcome(run, engine=None, **settings):
    """Return what a function of the endpoint returns as an agent, and its episode."""
    kept = []

    def agent(row, endpoint):
        kept.append(run(endpoint))
        return 1

    (episode,) = play_agent(agent, engine, **settings)
    assert kept, episode.error or episode.notes
    return kept[0], episode
