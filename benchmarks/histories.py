"""Long conversations in several shapes, each a request body that grows from turn to turn."""

import json
import random
from dataclasses import dataclass
from pydoc_data.topics import topics

from tests.support.turns import TOOLS

WORDS = " ".join(topics.values()).split()


@dataclass(frozen=True)
class Shape:
    name: str
    api: str
    steps: int  # in 100,000 tokens
    words: int  # in each step

    @property
    def path(self):
        return "/v1/chat/completions" if self.api in ("chat", "talk") else f"/v1/{self.api}"

    def body(self, messages):
        tools = [each["function"] for each in TOOLS]
        match self.api:
            case "messages":
                tools = [{"name": t["name"], "input_schema": t["parameters"]} for t in tools]
                body = {"messages": messages, "tools": tools, "max_tokens": 1000}
            case "responses":
                body = {"input": messages, "tools": [{"type": "function", **t} for t in tools]}
            case _:
                body = {"messages": messages, "tools": TOOLS}
        return {"model": "any", "chat_template_kwargs": {"enable_thinking": True}, **body}

    def history(self, seed, times=1):
        steps = (self.step(f"{seed}.{n}") for n in range(self.steps * times))
        return [{"role": "user", "content": "Go."}, *(each for step in steps for each in step)]

    def step(self, seed):
        """One more reply, and what the client sends after it. No two seeds give the same text."""
        text = " ".join(random.Random(seed).choices(WORDS, k=self.words))
        why, name, arguments = f"Step {seed}.", "get_weather", {"city": seed}
        match self.api:
            case "talk":
                half = len(text) // 2
                reply = {"role": "assistant", "reasoning": why, "content": text[:half]}
                return [reply, {"role": "user", "content": text[half:]}]
            case "messages":
                thought = {"type": "thinking", "thinking": why, "signature": ""}
                call = {"type": "tool_use", "id": seed, "name": name, "input": arguments}
                result = {"type": "tool_result", "tool_use_id": seed, "content": text}
                return [
                    {"role": "assistant", "content": [thought, call]},
                    {"role": "user", "content": [result]},
                    {"role": "system", "content": f"Reminder {seed}."},
                ]
            case "responses":
                call = {"call_id": seed, "name": name, "arguments": json.dumps(arguments)}
                return [
                    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": why}]},
                    {"type": "function_call", **call},
                    {"type": "function_call_output", "call_id": seed, "output": text},
                ]
        call = {"id": seed, "function": {"name": name, "arguments": json.dumps(arguments)}}
        return [
            {"role": "assistant", "reasoning": why, "tool_calls": [{"type": "function", **call}]},
            {"role": "tool", "tool_call_id": seed, "content": text},
        ]


SHAPES = [
    Shape("20 long results", "chat", 20, 3200),
    Shape("400 results", "chat", 400, 125),
    Shape("400 results, Responses", "responses", 400, 125),
    Shape("400 results and reminders, Messages", "messages", 400, 115),
    Shape("1,000 questions and answers", "talk", 1000, 58),
]
