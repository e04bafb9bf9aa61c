"""The gateway's commands in front of a real engine, and what an agent does with them."""

import json
import os
from pathlib import Path

from tests.engine_adapter import servers
from tests.gateway.commands.test_doctor import sections_of
from tests.support import tiny
from tests.support.service import Service, burstgate


def recording(name):
    keep = name and os.environ.get("KEEP_TAPES")
    return ["--record", Path(keep, name)] if keep else []


def gateway_for(server, model, name, *flags):
    engine = ["--engine", server.spec, "--engine-api-key", servers.KEY]
    return Service("serve", model, *engine, *recording(name), *flags)


def examined(server, model):
    """The doctor's status and words for each check of the engine."""
    done = burstgate("doctor", model, "--engine", server.spec, "--engine-api-key", servers.KEY)
    print(done.stdout, done.stderr)
    return sections_of(done.stdout)[server.spec]


def asking(lesson):
    return [{"role": "user", "content": lesson.question}]


def tool_loop(service, choice):
    """A call, its result and the answer. Returns the last turn's usage."""
    messages = asking(tiny.FORECAST)
    options = {"model": "any", "tools": tiny.TOOLS, "temperature": 0}
    options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    completions = service.client.chat.completions
    with completions.stream(messages=messages, tool_choice=choice, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == tiny.CALL
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": tiny.RESULT}]
    final = completions.create(messages=messages, **options)
    assert final.choices[0].message.content == tiny.FORECAST.answer
    return final.usage
