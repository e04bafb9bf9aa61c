"""A streaming tool loop with the OpenAI SDK, which retries what the gateway marks `retryable`.

    python examples/tool_loop.py ["a question"]

OPENAI_BASE_URL and OPENAI_API_KEY name another gateway than the one of `make serve`.
SmolLM2-135M gets through the loop, but was not trained on tools, so expect it to garble the answer.
"""

import json
import os
import sys
import time
from typing import Any

import openai

TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "The weather in a city right now.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "enum": ["Oslo", "Cairo", "Lima"]}},
                "required": ["city"],
                "additionalProperties": False,
            },
            "strict": True,  # so the arguments are known to fit the schema
        },
    }
]
WEATHER = {"Oslo": "snow, -4 °C", "Cairo": "sunny, 22 °C", "Lima": "cloudy, 24 °C"}  # made up
MOST_TURNS = 5
MOST_TRIES = 3


def stream_turn(client: openai.OpenAI, messages: list[Any], tool_choice: Any) -> dict[str, Any]:
    """Print one turn as it arrives, and return it as a message for the history."""
    with client.chat.completions.stream(
        model="any",  # the gateway answers with the model that it serves
        messages=messages,
        tools=TOOLS,
        tool_choice=tool_choice,
        parallel_tool_calls=False,
        max_completion_tokens=1024,
    ) as stream:
        label = None
        for event in stream:
            if event.type != "chunk":
                continue
            for field in ("reasoning", "content"):
                if text := getattr(event.chunk.choices[0].delta, field, None):
                    print(text if field == label else f"\n[{field}] {text}", end="", flush=True)
                    label = field
        # With its reasoning, which the model needs back to carry on after a call.
        return stream.current_completion_snapshot.choices[0].message.to_dict()


def take_turn(client: openai.OpenAI, messages: list[Any], tool_choice: Any) -> dict[str, Any]:
    """The SDK retries only HTTP errors, and an error inside a stream comes after the 200."""
    for attempt in range(1, MOST_TRIES):
        try:
            return stream_turn(client, messages, tool_choice)
        except openai.APIError as error:
            if not (isinstance(error.body, dict) and error.body.get("retryable")):
                raise
            print(f"\n[retry] {error.code}", end="")
            time.sleep(attempt / 4)
    return stream_turn(client, messages, tool_choice)


def main(question: str = "What is the weather in Oslo?") -> None:
    client = openai.OpenAI(
        base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
        api_key=os.environ.get("OPENAI_API_KEY", "unused"),
        max_retries=0,
    )
    messages: list[Any] = [{"role": "user", "content": question}]
    # The smallest models call a tool only when they have to, and others never stop calling.
    for tool_choice in ["required", *["auto"] * (MOST_TURNS - 2), "none"]:
        message = take_turn(client, messages, tool_choice)
        messages.append(message)
        if not message.get("tool_calls"):
            break
        for call in message["tool_calls"]:
            city = json.loads(call["function"]["arguments"])["city"]
            weather = WEATHER.get(city, "unknown")
            print(f"\n[call] get_weather({city!r}) -> {weather}", end="")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": weather})
    print()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except openai.APIError as error:
        sys.exit(f"\n{type(error).__name__}: {error.message}")
