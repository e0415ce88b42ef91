"""Agents in other frameworks, which are told the endpoint's URL, key and model, and nothing else."""

import agents
import openai
import smolagents
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from tests.support.chat import add

TRACES = []


class _Recorder(agents.tracing.processors.ConsoleSpanExporter):
    def export(self, items):
        TRACES.extend(items)


# In place of the processor that uploads to OpenAI. A first trace has the SDK read its variable, as in a notebook.
PROCESSOR = agents.tracing.processors.BatchTraceProcessor(_Recorder())
agents.set_trace_processors([PROCESSOR])
agents.trace("before training")


def _of_the_sdk(endpoint):
    client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    config = agents.RunConfig(model=endpoint.model, model_provider=agents.OpenAIProvider(openai_client=client))
    agent = agents.Agent(name="Adder", instructions="Add.", tools=[agents.function_tool(add)])
    return {"starting_agent": agent, "input": "2 + 3?", "run_config": config}


async def agents_sdk(row, endpoint):
    return (await agents.Runner.run(**_of_the_sdk(endpoint))).final_output


async def agents_sdk_streamed(row, endpoint):
    result = agents.Runner.run_streamed(**_of_the_sdk(endpoint))
    async for _ in result.stream_events():
        pass
    return result.final_output


def langgraph(row, endpoint):
    model = ChatOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, model=endpoint.model).bind_tools([add])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([add]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile().invoke({"messages": [("user", "2 + 3?")]})["messages"][-1].content


def of_smolagents(row, endpoint):
    model = smolagents.OpenAIModel(endpoint.model, api_base=endpoint.base_url, api_key=endpoint.api_key)
    agent = smolagents.ToolCallingAgent([smolagents.tool(add)], model, max_steps=2, verbosity_level=-1)
    return str(agent.run("2 + 3?"))
