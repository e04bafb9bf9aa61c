"""The gateway beside llama-server's own chat endpoint, on one server.

    python -m benchmarks.against_llama_cpp MODEL.gguf [CITIES] [TOKENS]

Each kind of request is sent to both, once for each city, with each side's own sampling defaults.
The rates are of whole streamed requests whose prompts are cached. They are also given per second of
CPU time, the gateway's included, which other work on the machine disturbs less. The server does not
speculate, since the two sides write different texts, and drafts would favour one by chance.
"""

import json
import sys
import time
from collections import Counter

import jsonschema_rs
import openai
import psutil

from engine_adapter.pool.connect import find_llama_server
from gateway.models.checkpoint import load_checkpoint
from gateway.verify.tools import TRAVEL
from tests.support.service import Service

CITIES = ["Oslo", "Lima", "Hanoi", "Cairo", "Quito", "Perth"]
TOOLS = {"tools": TRAVEL[:1]}
NAMED = {"type": "function", "function": {"name": "get_weather"}}
FIELDS = {"country": {"type": "string", "maxLength": 30}, "coastal": {"type": "boolean"}}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}
STORY = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
COMMON = {"model": "any", "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}


def as_json(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


def is_text(message):
    return bool(message.content) and not message.tool_calls and '"arguments"' not in message.content


def is_call(message):
    calls = [each.function for each in message.tool_calls or ()]
    return bool(calls) and all(
        each.name == "get_weather" and "city" in json.loads(each.arguments) for each in calls
    )


def fits(message):
    return jsonschema_rs.is_valid(SCHEMA, json.loads(message.content))


KINDS = {
    "An answer": ("Which country is {} in? Be brief.", {}, is_text),
    "`response_format`": ("Describe {}.", as_json(SCHEMA), fits),
    "A call": ("How warm is it in {}?", TOOLS, is_call),
    "`required`": ("Hello from {}!", TOOLS | {"tool_choice": "required"}, is_call),
    "A named tool": ("Hello from {}!", TOOLS | {"tool_choice": NAMED}, is_call),
    "`none`": ("How warm is it in {}? Be brief.", TOOLS | {"tool_choice": "none"}, is_text),
}
STREAMS = {"Prose": {}, "Under a schema": as_json(STORY)}


def ask(service, question, **fields):
    messages = [{"role": "user", "content": question}]
    return service.client.chat.completions.create(messages=messages, **COMMON, **fields)


def is_good(service, question, seed, fields, check):
    try:
        message = ask(service, question, seed=seed, max_tokens=60, **fields).choices[0].message
        print(" ", repr(message.content), message.tool_calls or "", file=sys.stderr)
        return check(message)
    except (openai.APIError, TypeError, ValueError) as error:
        print(" ", error, file=sys.stderr)
        return False


def timed(service, processes, question, **fields):
    """The tokens of a streamed reply, and the seconds of wall time and of CPU time that it took."""

    def clocks():
        return time.perf_counter(), sum(sum(each.cpu_times()[:2]) for each in processes)

    ask(service, question, **fields | {"max_tokens": 1})  # puts the prompt in the cache
    began = clocks()
    usage = {"include_usage": True}
    *_, last = ask(service, question, stream=True, stream_options=usage, **fields)
    wall, cpu = clocks()
    return Counter(tokens=last.usage.completion_tokens, wall=wall - began[0], cpu=cpu - began[1])


def main(model, cities="6", tokens="64"):
    began = time.process_time()
    load_checkpoint(model)
    print(f"The header is loaded in {time.process_time() - began:.2f} s of CPU time.\n")
    cases = list(enumerate(CITIES[: int(cities)]))
    flags = ["--model", model, "--ctx-size", 4096, "--threads", 1]
    with (
        Service(*flags, program=[find_llama_server()], ready="/health") as server,
        Service("serve", "--engine", f"llamacpp={server.url}") as gateway,
    ):
        print("| Request | llama-server | burstgate |\n|---|---|---|")
        for name, (question, fields, check) in KINDS.items():
            good = [
                sum(
                    is_good(side, question.format(city), seed, fields, check)
                    for seed, city in cases
                )
                for side in (server, gateway)
            ]
            print(f"| {name} | {good[0]} of {len(cases)} | {good[1]} of {len(cases)} |", flush=True)
        engine, front = (psutil.Process(each.process.pid) for each in (server, gateway))
        sides = {server: [engine], gateway: [engine, front]}
        for name, fields in STREAMS.items():
            totals = {side: Counter() for side in sides}
            for seed, city in cases:
                for side in (server, gateway, gateway, server):
                    question = f"Tell a long story about {city}."
                    options = {"seed": seed, "max_tokens": int(tokens), **fields}
                    totals[side].update(timed(side, sides[side], question, **options))
            for clock in ("wall", "cpu"):
                theirs, ours = (each["tokens"] / each[clock] for each in totals.values())
                rates = f"{theirs:.1f} | {ours:.1f} ({ours / theirs:.2f})"
                print(f"| {name}, tokens/s of {clock} time | {rates} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
