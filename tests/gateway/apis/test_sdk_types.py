"""Everything that the pinned SDKs can send is honoured, refused, or known to have no effect.

When a newer SDK fails here, decide what its new type or field should do, and class it.
"""

import random
import re
import tomllib
from pathlib import Path

import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params as completions
from openai.types.beta import response_create_params
from openai.types.chat import completion_create_params as chat

from gateway.apis.chat.request import ChatRequest
from gateway.apis.completions import request as completion
from gateway.apis.messages.request import MessagesRequest
from gateway.apis.other_fields import REFUSED, SDK_REFUSED, SDK_WITHOUT_EFFECT, WITHOUT_EFFECT
from gateway.apis.responses.request import ResponsesRequest
from tests.gateway.apis.manual import DOCS
from tests.gateway.apis.sdk_requests import PLAIN, drawn, fields, literals, objects
from tests.gateway.apis.wire import ANTHROPIC_TOOLS, FUNCTIONS, post, prompt, refused, says
from tests.support.service import QUESTION

CLASSES = tomllib.loads(Path(__file__).with_name("sdk_classes.toml").read_text())
APIS = {
    "chat": (chat.CompletionCreateParamsStreaming, ChatRequest),
    "completions": (completions.CompletionCreateParamsStreaming, completion.CompletionRequest),
    "responses": (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest),
    "messages": (message_create_params.MessageCreateParamsStreaming, MessagesRequest),
}
SANE = PLAIN | {str: ["word"], int: [1], object: [{}]}


def names_of(kind, holder):
    known = fields(kind)
    names = literals(known.get("type")) or literals(known.get("role")) or [holder]
    return {re.sub(r"(_?\d{8}|_\d{4}_\d\d_\d\d)$", "", name) for name in names}


def unclassed(kind, holder, classes, seen):
    others = {*classes["refused"].split(), *classes["without_effect"].split()}
    for each in objects(kind):
        for name in names_of(each, holder) - others:
            if name not in classes["honoured"]:
                yield name
            elif (each, name) not in seen:
                seen.add((each, name))
                for field, inner in fields(each).items():
                    if field in classes["honoured"][name].split():
                        yield from unclassed(inner, field, classes, seen)
                    elif (
                        field not in ("type", "role")
                        and not {f"{name}.{field}", f"*.{field}"} & others
                    ):
                        yield f"{name}.{field}"


@pytest.mark.parametrize("api", APIS)
def test_every_type_and_field_is_classed(api):
    sdk, model = APIS[api]
    read = {field.alias or name for name, field in model.model_fields.items()}
    others = {"model", *REFUSED, *SDK_REFUSED, *WITHOUT_EFFECT, *SDK_WITHOUT_EFFECT}
    others |= {*completion.REFUSED} if api == "completions" else set()
    missing, seen = fields(sdk).keys() - read - others, set()
    for name in read & fields(sdk).keys():
        missing |= {*unclassed(fields(sdk)[name], name, CLASSES[api], seen)}
    assert missing == set()


def test_the_manual_names_the_sdks_fields_that_are_not_honoured():
    section = (DOCS / "reference/api.md").read_text().partition("### Fields that are not read")[2]
    refusals, _, others = section.split("\n#")[0].partition("| Without effect")
    assert SDK_REFUSED.keys() <= {*re.findall(r"`(\w+)", refusals)}
    assert {*re.findall(r"`(\w+)", others)} >= SDK_WITHOUT_EFFECT


def samples(kind):
    """The name of each object of a union, with a few values of it."""
    for each in dict.fromkeys(objects(kind)):
        for seed in range(3):
            value = drawn(each, random.Random(seed), plain=SANE)
            yield min(names_of(each, "")), value


def test_no_item_in_a_history_ends_a_conversation(qwen, scripted):
    scripted.play(says("Hm.", "So.", burst=99))
    post(qwen, "responses", input=QUESTION * 2)
    bare, inert = prompt(scripted), CLASSES["responses"]["without_effect"].split()
    for name, item in samples(fields(APIS["responses"][0])["input"]):
        if name == "item_reference":  # to nothing that is stored, which is an error as at OpenAI
            continue
        if "schema" in str(item.get("text")):
            item["text"]["format"]["schema"] = {}
        reply = post(qwen, "responses/input_tokens", input=[*QUESTION, item, *QUESTION])
        assert reply.status_code == 200, (item, reply.text)
        if name in inert:
            post(qwen, "responses", input=[*QUESTION, item, *QUESTION])
            assert prompt(scripted) == bare, item


@pytest.mark.parametrize("role", ["user", "assistant", "system"])
def test_no_block_in_a_history_ends_a_conversation(qwen, role):
    def count(*blocks):
        history = [{"role": role, "content": [{"type": "text", "text": "A"}, *blocks]}, *QUESTION]
        reply = post(qwen, "messages/count_tokens", messages=history)
        assert reply.status_code == 200, (blocks, reply.text)
        return reply.json()

    message, *_ = objects(fields(APIS["messages"][0])["messages"])
    bare, inert = count(), CLASSES["messages"]["without_effect"].split()
    for name, block in samples(fields(message)["content"]):
        assert count(block) == bare or name not in inert, block


@pytest.mark.parametrize(
    ("api", "route", "plain"),
    [
        ("responses", "responses/input_tokens", FUNCTIONS),
        ("messages", "messages/count_tokens", ANTHROPIC_TOOLS),
    ],
)
def test_each_type_of_tool_does_what_its_class_says(qwen, api, route, plain):
    bare = post(qwen, route, tools=plain).json()
    for name, tool in samples(fields(APIS[api][0])["tools"]):
        tool |= {"strict": False, "execution": "client", "environment": None}
        if name in CLASSES[api]["refused"].split():
            assert tool["type"] in refused(qwen, route, tools=[*plain, tool])["message"]
        elif name != "namespace":
            counted = post(qwen, route, tools=[*plain, tool]).json()
            is_shown = counted["input_tokens"] > bare["input_tokens"]
            assert is_shown == (name in CLASSES[api]["honoured"]), tool


@pytest.mark.parametrize(
    ("route", "name", "value", "advice"),
    [
        ("responses", "response_format", {"type": "json_object"}, "use text"),
        ("responses", "max_tokens", 5, "use max_output_tokens"),
        ("responses", "reasoning_effort", "low", "use reasoning"),
        ("responses", "context_management", [{"type": "compaction"}], "shorten"),
        ("responses", "moderation", {"model": "any"}, "moderation"),
        ("messages", "response_format", {"type": "json_object"}, "use output_config"),
        ("messages", "stop", ["."], "use stop_sequences"),
        ("messages", "n", 2, "another API"),
        ("messages", "compaction", {"type": "summarize"}, "shorten"),
        ("chat/completions", "system", "Be brief.", "another API"),
        ("chat/completions", "prompt_cache_options", {"prewarm": True}, "token limit"),
    ],
)
def test_a_field_that_would_change_the_reply_is_refused_by_name(qwen, route, name, value, advice):
    error = refused(qwen, route, **{name: value})
    assert error["param"].startswith(name) and advice in error["message"]
