"""How many small tool tasks a model finishes: `python -m benchmarks.tool_loops URL`.

URL is any Chat Completions server, such as http://127.0.0.1:8000/v1. Each task runs with thinking
on and off, all at once, and nothing is retried. The exit status is 1 if there was a broken success:
a reply that came as a success, but was empty, had markup for content or held an invalid call.
"""

import argparse
import asyncio
import json
import re
from collections import Counter
from dataclasses import dataclass

import jsonschema_rs
import openai

from benchmarks.tasks import TASKS, Task, World

MOST_TURNS = 5
BROKEN = ("empty", "leaked", "invalid_call")
# No task gives a model reason to write a marker, or the JSON of a call, in its answer.
MARKUP = re.compile(r"</?(think|tool_call|tool_response)>|<\|\w+\|>|[\"']arguments[\"']\s*:")


@dataclass
class Run:
    task: Task
    thinking: bool
    replies: list  # the kind of each
    done: bool = False
    ending: str = ""  # the last reply's content, or its error's code


def fault_of(call, tools):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    try:
        schema, arguments = schemas[call.function.name], json.loads(call.function.arguments)
    except (KeyError, ValueError):
        return "invalid_call"
    fits = jsonschema_rs.is_valid(schema | {"additionalProperties": False}, arguments)
    return None if fits else "off_schema"


def kind_of(choice, tools):
    content, calls = choice.message.content or "", choice.message.tool_calls or ()
    faults = {fault_of(call, tools) for call in calls}
    if choice.finish_reason == "length":
        return "length"
    if MARKUP.search(content):
        return "leaked"
    if calls:
        return next((each for each in ("invalid_call", "off_schema") if each in faults), "call")
    return "answer" if content.strip() else "empty"


def result_of(call, tools, world):
    if fault_of(call, tools):
        result = {"error": "the arguments do not fit the tool's parameters"}
    else:
        result = world.run(call.function.name, json.loads(call.function.arguments))
    content = result if isinstance(result, str) else json.dumps(result)
    return {"role": "tool", "tool_call_id": call.id, "content": content}


async def run_task(client, task, thinking, **request):
    run, world = Run(task, thinking, []), World()
    messages = [{"role": "user", "content": task.question}]
    switch = {"chat_template_kwargs": {"enable_thinking": thinking}}
    for _ in range(MOST_TURNS):
        try:
            response = await client.chat.completions.create(
                messages=messages, tools=task.tools, extra_body=switch, **request
            )
        except openai.APIStatusError as error:
            run.replies.append("error")
            run.ending = str(error.code)
            break
        [choice] = response.choices
        run.replies.append(kind := kind_of(choice, task.tools))
        run.ending = choice.message.content or ""
        if kind not in ("call", "off_schema"):
            run.done = kind == "answer" and task.is_done(run.ending, world)
            break
        messages.append(choice.message.model_dump(exclude_none=True))
        messages += [result_of(call, task.tools, world) for call in choice.message.tool_calls]
    return run


async def run_all(url, repeats, **request):
    async with openai.AsyncOpenAI(
        base_url=url, api_key="unused", max_retries=0, timeout=None
    ) as client:
        model = (await client.models.list()).data[0].id
        runs = [
            run_task(client, task, thinking, model=model, **request)
            for thinking in (True, False)
            for task in TASKS * repeats
        ]
        return await asyncio.gather(*runs)


def report(runs):
    """Print each run and the totals, and return the number of broken successes."""
    for run in runs:
        mode, verdict = "thinking" if run.thinking else "direct", "done" if run.done else "FAILED"
        print(f"{run.task.name:17}{mode:9}{verdict:7}{' '.join(run.replies):29}{run.ending[:70]!r}")
    kinds = Counter(kind for run in runs for kind in run.replies)
    broken = sum(kinds[kind] for kind in BROKEN)
    print(f"{sum(run.done for run in runs)} of {len(runs)} tasks done, {broken} broken successes")
    print("Replies:", ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    return broken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--temperature", type=float, default=openai.omit)
    parser.add_argument("--max-tokens", type=int, default=800)
    parser.add_argument("--repeats", type=int, default=1)
    raise SystemExit(bool(report(asyncio.run(run_all(**vars(parser.parse_args()))))))


if __name__ == "__main__":
    main()
