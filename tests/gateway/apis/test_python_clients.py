"""Real clients, each as its own documentation uses it, with only the base URL changed."""

import asyncio
import json
from functools import partial
from itertools import product

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.gateway.apis.loop import (
    ANSWER,
    CITIES,
    QUESTION,
    check_history,
    play_failure,
    play_loop,
)
from tests.gateway.apis.wire import prompt, says
from tests.support.checkpoints import ELSEWHERE

agents.set_tracing_disabled(True)
USER = {"role": "user", "content": QUESTION}


class Place(pydantic.BaseModel):
    city: str


SPEC = openai.pydantic_function_tool(Place, name="get_weather")


def openai_client(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def anthropic_client(url):
    return anthropic.AsyncAnthropic(base_url=url, api_key="unused", max_retries=0)


async def openai_chat(url, get_weather, *, by):
    async def raw_stream(**request):
        message, calls = {}, []
        async for chunk in await client.chat.completions.create(stream=True, **request):
            delta = chunk.choices[0].delta.to_dict()
            for call in delta.pop("tool_calls", ()):
                if "id" in call:
                    calls.append(call)
                else:
                    calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
            message |= {field: message.get(field, "") + text for field, text in delta.items()}
        return message | {"tool_calls": calls}

    async def helper(**request):
        async with client.chat.completions.stream(**request) as stream:
            return (await stream.get_final_completion()).choices[0].message.model_dump()

    async def parse(**request):
        return (await client.chat.completions.parse(**request)).choices[0].message.model_dump()

    send, messages = {"raw": raw_stream, "helper": helper, "parse": parse}[by], [USER]
    async with openai_client(url) as client:
        while True:
            messages.append(message := await send(model="m", messages=messages, tools=[SPEC]))
            if not message["tool_calls"]:
                return message["content"]
            for call in message["tool_calls"]:
                result = get_weather(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


async def openai_responses(url, get_weather, *, by):
    async def raw_stream(**request):
        events = [event async for event in await client.responses.create(stream=True, **request)]
        return events[-1].response

    async def helper(**request):
        async with client.responses.stream(**request) as stream:
            return await stream.get_final_response()

    items, tools = [USER], [{"type": "function", **SPEC["function"]}]
    async with openai_client(url) as client:
        send = {"raw": raw_stream, "helper": helper, "parse": client.responses.parse}[by]
        while True:
            response = await send(model="m", input=items, tools=tools)
            items += response.output
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            for call in calls:
                result = {
                    "call_id": call.call_id,
                    "output": get_weather(**json.loads(call.arguments)),
                }
                items.append({"type": "function_call_output", **result})


async def anthropic_runner(url, get_weather, *, stream):
    @anthropic.beta_async_tool(name="get_weather")
    async def tool(city: str) -> str:
        """The weather in a city."""
        return get_weather(city)

    async with anthropic_client(url) as client:
        runner = client.beta.messages.tool_runner(
            model="m", max_tokens=2000, messages=[USER], tools=[tool], stream=stream
        )
        return (await runner.until_done()).content[-1].text


async def openai_agents(url, get_weather, *, api, stream, **options):
    async with openai_client(url) as client:
        tools = [agents.function_tool(get_weather)]
        agent = agents.Agent(name="forecaster", model=api("m", client), tools=tools)
        if not stream:
            return (await agents.Runner.run(agent, QUESTION, **options)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, **options)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def pydantic_agent(url, get_weather, *, api, stream):
    async def read_all(_, events):
        async for _ in events:
            pass

    speaks_anthropic = api is AnthropicModel
    async with (anthropic_client if speaks_anthropic else openai_client)(url) as client:
        if speaks_anthropic:
            provider = AnthropicProvider(anthropic_client=client)
        else:
            provider = OpenAIProvider(openai_client=client)
        agent = pydantic_ai.Agent(api("m", provider=provider), tools=[get_weather])
        return (await agent.run(QUESTION, event_stream_handler=read_all if stream else None)).output


async def langchain(url, get_weather, **options):
    tool, messages = langchain_tool(get_weather), [HumanMessage(QUESTION)]
    async with openai.DefaultAsyncHttpxClient() as http:  # its own outlives the event loop
        model = ChatOpenAI(
            model="m",
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            http_async_client=http,
            **options,
        ).bind_tools([tool])
        while True:
            messages.append(message := await model.ainvoke(messages))
            if not message.tool_calls:
                return message.text
            messages += [tool.invoke(call) for call in message.tool_calls]


CLIENTS = {}
for by in ("raw", "helper", "parse"):
    CLIENTS[f"openai chat {by}"] = partial(openai_chat, by=by)
    CLIENTS[f"openai responses {by}"] = partial(openai_responses, by=by)
for how, stream in {"streaming": True, "whole": False}.items():
    CLIENTS |= {
        f"anthropic {how}": partial(anthropic_runner, stream=stream),
        f"agents chat {how}": partial(
            openai_agents, api=agents.OpenAIChatCompletionsModel, stream=stream
        ),
        f"agents responses {how}": partial(
            openai_agents, api=agents.OpenAIResponsesModel, stream=stream
        ),
        f"agents responses by id {how}": partial(
            openai_agents,
            api=agents.OpenAIResponsesModel,
            stream=stream,
            auto_previous_response_id=True,
        ),
        f"pydantic-ai chat {how}": partial(pydantic_agent, api=OpenAIChatModel, stream=stream),
        f"pydantic-ai responses {how}": partial(
            pydantic_agent, api=OpenAIResponsesModel, stream=stream
        ),
        f"pydantic-ai messages {how}": partial(pydantic_agent, api=AnthropicModel, stream=stream),
        f"langchain chat {how}": partial(langchain, streaming=stream),
        f"langchain responses {how}": partial(langchain, streaming=stream, use_responses_api=True),
    }


def run(client, service, asked):
    def get_weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return f"Mild in {city}"

    return asyncio.run(CLIENTS[client](service.url, get_weather))


ONE_FOR_EACH_API = ["openai chat helper", "openai responses helper", "anthropic streaming"]


@pytest.mark.parametrize(
    ("format", "client"),
    [*product(["qwen3", "harmony"], CLIENTS), *product(ELSEWHERE, ONE_FOR_EACH_API)],
)
def test_a_client_runs_a_tool_loop(gateway, scripted, client, format):
    play_loop(scripted, format)
    assert run(client, gateway(format), asked := []) == ANSWER
    assert sorted(asked) == sorted(CITIES)
    # ChatOpenAI reads no reasoning field, and so has none to send back.
    check_history(scripted, format, reasoning=not client.startswith("langchain chat"))


@pytest.mark.parametrize(
    "client", [name for name in CLIENTS if not name.endswith(("whole", "parse"))]
)
@pytest.mark.parametrize("service", ["relaxed", "restless"])
def test_eager_arguments_and_heartbeats_disturb_no_client(request, scripted, client, service):
    play_loop(scripted, burst=12, pause=0.02 if service == "restless" else 0.001)
    assert run(client, request.getfixturevalue(service), asked := []) == ANSWER
    assert sorted(asked) == sorted(CITIES)


@pytest.mark.parametrize("client", CLIENTS)
def test_reasoning_without_output_is_raised_and_runs_no_tool(qwen, scripted, client):
    play_failure(scripted)
    raised = (openai.APIError, anthropic.APIStatusError, pydantic_ai.ModelAPIError)
    with pytest.raises(raised, match="without content or tool calls") as failure:
        run(client, qwen, asked := [])
    assert asked == [] and len(scripted.requests) == 1
    error = failure.value if hasattr(failure.value, "body") else failure.value.__cause__
    body = error.body.get("error", error.body)
    assert (body["code"], body["retryable"]) == ("reasoning_without_output", True)


def test_the_sdks_retry_a_bad_turn_that_does_not_stream(qwen, scripted):
    client = qwen.client.with_options(max_retries=1)
    scripted.play(says("Hm."), says("Hm.", "Sunny."))
    assert client.responses.create(model="m", input=QUESTION).output_text == "Sunny."
    scripted.play(says("Hm."), says("Hm.", "Sunny."))
    with anthropic.Anthropic(base_url=qwen.url, api_key="unused") as client:
        message = client.messages.create(model="m", max_tokens=99, messages=[USER])
    assert message.content[-1].text == "Sunny."


def test_the_sdks_parse_a_structured_answer(qwen, scripted):
    scripted.play(says("Hm.", '{"city": "Lima"}'))
    chat = qwen.client.chat.completions.parse(model="m", messages=[USER], response_format=Place)
    response = qwen.client.responses.parse(model="m", input=QUESTION, text_format=Place)
    with anthropic.Anthropic(base_url=qwen.url, api_key="unused") as client:
        message = client.messages.parse(
            model="m", max_tokens=99, messages=[USER], output_format=Place
        )
    answers = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
    assert answers == [Place(city="Lima")] * 3
    assert all(request["structured_outputs"] for request in scripted.requests)


def test_the_agents_sdk_runs_its_own_shell_and_apply_patch_tools(qwen, scripted):
    done = []

    class Editor:
        def create_file(self, operation):
            done.append((operation.path, operation.diff))

    def shell(request):
        done.append(request.data.action.commands)
        return "Forty mugs."

    async def run_agent():
        tools = [agents.ShellTool(executor=shell), agents.ApplyPatchTool(editor=Editor())]
        async with openai_client(qwen.url) as client:
            model = agents.OpenAIResponsesModel("m", client)
            agent = agents.Agent(name="potter", model=model, tools=tools)
            return (await agents.Runner.run(agent, QUESTION)).final_output

    create = {"type": "create_file", "path": "a.txt", "diff": "+40"}
    scripted.play(
        says("Count.", calls=[("shell", {"commands": ["ls"]})]),
        says("Write.", calls=[("apply_patch", create)]),
        says("Done.", ANSWER),
    )
    assert asyncio.run(run_agent()) == ANSWER and done == [["ls"], ("a.txt", "+40")]
    assert "Forty mugs." in prompt(scripted)
