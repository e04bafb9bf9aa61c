"""Histories and tools as they come over the wire, in every format and with every template."""

import json

import pytest

from gateway.apis.chat.request import ChatRequest
from tests.parsers.prompts.samples import KINDS, format_of, text, vocabulary_of, writer
from tests.support import turns
from tests.support.scripted import Script
from tests.support.turns import turn

QUESTION = {"role": "user", "content": "Is it cold?"}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "-3"}
# These have a place for the reasoning that led to a call. The others drop it, as their makers do.
KEEPS_REASONING = [
    *("bare:harmony", "bare:deepseek_v3_2", "bare:deepseek_v4", "bare:deepseek_v4_1"),
    *("qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"),
    *("deepseekv4_1_flash", "deepseekv4_1_flash_1017", "smollm2", "bare:qwen3", "bare:qwen3_xml"),
]
KEEPS_REASONING += ["glm4_7", "glm5_2", "glm5_3", "gemma4", "gemma4_v10", "kimi_k2_thinking"]
# These keep it too, but have other newlines than the turns of `tests.support.turns`.
OTHER_LAYOUTS = ["glm4moe", *(kind for kind in KINDS if kind.startswith("nemotron"))]


def conversation(*messages, tools=turns.TOOLS):
    body = {"messages": messages, "tools": tools, "chat_template_kwargs": {"thinking": True}}
    return ChatRequest.model_validate(body).turn_request().conversation


def calling(arguments='{"city": "Oslo"}', **fields):
    call = {"id": "a", "function": {"name": "get_weather", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


@pytest.mark.parametrize("kind", KINDS)
def test_content_parts_in_any_role_are_their_joined_text(kind):
    def written(content):
        roles = ("developer", "user", "assistant", "system", "user")
        said = [{"role": role, "content": content} for role in roles]
        ending = calling(content=content), RESULT | {"content": content}
        return text(kind, conversation(*said, *ending))

    assert written(parts("one", "two")) == written("one\ntwo")
    assert written("one\ntwo").count("one\ntwo") == 7
    assert written(None) == written([]) == written("")
    assert "None" not in written(None)


@pytest.mark.parametrize("kind", KINDS)
def test_absent_arguments_and_an_object_are_read_as_their_json(kind):
    def written(arguments):
        return text(kind, conversation(QUESTION, calling(arguments), RESULT))

    assert written(None) == written("") == written({}) == written("{}")
    assert written({"city": "Tromsø"}) == written('{"city": "Tromsø"}')


@pytest.mark.parametrize("kind", KINDS)
def test_reasoning_is_the_same_under_either_name_or_in_a_think_block(kind):
    spellings = [
        calling(reasoning="Look it up."),
        calling(reasoning_content="Look it up.", content=None),
        calling(reasoning="Look it up.", reasoning_content="Look it up."),
        calling(content="<think>Look it up.</think>"),
        calling(content=parts("\n<think>\nLook it up.\n</think>", "")),
    ]
    [written] = {text(kind, conversation(QUESTION, each, RESULT)) for each in spellings}
    assert written.count("Look it up.") == (kind in KEEPS_REASONING + OTHER_LAYOUTS)


@pytest.mark.parametrize("kind", [kind for kind in KEEPS_REASONING if kind != "bare:harmony"])
def test_a_turn_that_is_sent_back_continues_the_text_that_the_engine_has_cached(kind):
    format, arguments = format_of(kind), json.dumps(turns.WEATHER[1], ensure_ascii=False)
    first = text(kind, conversation(QUESTION))
    opener = "" if first.rstrip().endswith("<think>") else turns.opener(format) or "<think>\n"
    wrote = opener + "Look." + turns.closer(format) + turns.answer(format, "Wait.", [turns.WEATHER])
    sent_back = calling(arguments, reasoning="Look.", content="Wait.")
    assert text(kind, conversation(QUESTION, sent_back, RESULT)).startswith(first + wrote)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "function",
    [
        {},
        {"description": None, "parameters": None, "strict": None},
        {"parameters": {}},
        {"parameters": {"type": "object"}},
        {"parameters": {"properties": {"items": True, "keys": {}, "type": {"type": ["null"]}}}},
        {"parameters": {"$ref": "#/$defs/a", "$defs": {"a": {"type": "object"}}}},
    ],
)
def test_a_tool_may_leave_out_all_but_its_name(kind, function):
    tools = [{"type": "function", "function": {"name": "bare_tool", **function}}]
    called = calling('{"items": [1], "keys": {"items": 2}, "type": null}')
    written = text(kind, conversation(QUESTION, called, RESULT, tools=tools))
    assert "bare_tool" in written and "built-in method" not in written


@pytest.mark.parametrize("kind", ["smollm2", *(kind for kind in KINDS if "bare" in kind)])
def test_no_marker_of_a_vocabulary_can_be_spelled_alone_or_across_messages(kind):
    vocabulary = vocabulary_of(kind)
    ids = set(vocabulary.markers.values())

    def markers(*contents):
        said = [{"role": "user", "content": content} for content in contents]
        return [token for token in writer(kind).write(conversation(*said)).tokens if token in ids]

    spelled = list(vocabulary.markers)
    assert markers(*spelled) == markers(*["x"] * len(spelled))
    assert markers("".join(spelled)) == markers("x")
    halves = [half for marker in spelled[:60] for half in (marker[:3], marker[3:])]
    assert markers(*halves) == markers(*["x"] * len(halves))


@pytest.mark.parametrize("format", ["qwen3", "qwen3_xml", "harmony", "deepseek_v4"])
def test_only_a_strict_tool_is_refused_for_its_schema(gateway, scripted, format):
    properties = {"n": {"type": "int", "enum": None}, "m": "text", "k": {"type": None, "items": 1}}
    function = {"name": "count", "parameters": {"properties": properties, "required": None}}
    scripted.play(Script(turn(format, "Go.", calls=[("count", {"m": "x"})])))
    reply = gateway(format).chat(
        tools=[{"function": function}], tool_choice="required", thinking=True
    )
    assert reply.calls == [("count", {"m": "x"})], reply.error
    assert (
        gateway(format).post(tools=[{"function": function | {"strict": True}}]).status_code == 400
    )
