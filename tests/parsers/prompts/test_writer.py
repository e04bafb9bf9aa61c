"""Thinking, options, limits, odd templates and odd schemas."""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from parsers.conversation import Conversation
from parsers.position import Position
from parsers.prompts import PromptError, PromptTooLong
from parsers.registry import prompt_writer
from tests.parsers.prompts.samples import (
    BARE,
    CHAT,
    KINDS,
    LONG_LOOP,
    ONE_ROUND,
    PARALLEL,
    QUESTION,
    assistant,
    call,
    system,
    text,
    user,
    vocabulary_of,
    writer,
)
from tests.support.checkpoints import vocabulary
from tests.support.turns import TOOLS, tool

START, REASONING, ANSWER = Position.START, Position.REASONING, Position.ANSWER
EACH_FORMAT = [*BARE, "glm4_7", "gemma4_v10", "kimi_k2_thinking"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n\n"
)


@pytest.mark.parametrize(
    ("kind", "unasked", "on", "off"),
    [
        ("bare:harmony", START, START, START),
        ("gptoss", START, START, START),
        ("qwen3", START, START, ANSWER),
        ("bare:qwen3", START, START, ANSWER),
        ("qwen3_thinking_2507", REASONING, REASONING, ANSWER),
        ("qwen3_instruct_2507", ANSWER, ANSWER, ANSWER),
        ("smollm2", ANSWER, REASONING, ANSWER),
        ("qwen3_coder", ANSWER, ANSWER, ANSWER),
        ("qwen3_5_think", REASONING, REASONING, ANSWER),
        ("qwen3_5_nothink", ANSWER, REASONING, ANSWER),
        ("qwen3_8", REASONING, REASONING, ANSWER),
        ("deepseekv3", REASONING, REASONING, ANSWER),
        ("deepseekv3_v2", START, START, ANSWER),
        ("deepseekv3_v5", ANSWER, REASONING, ANSWER),
        ("bare:deepseek_v3_1", ANSWER, REASONING, ANSWER),
        ("bare:deepseek_v3_2", ANSWER, REASONING, ANSWER),
        ("bare:deepseek_v4", REASONING, REASONING, ANSWER),
        ("bare:deepseek_v4_1", REASONING, REASONING, ANSWER),
        ("deepseekv4_1_flash", REASONING, REASONING, ANSWER),
    ],
)
def test_the_position_follows_the_prompt(kind, unasked, on, off):
    def position(**settings):
        return writer(kind).write(Conversation([user("<think>")], **settings)).position

    assert [position(thinking=each) for each in (None, True, False)] == [unasked, on, off]
    assert position(template_options={"enable_thinking": True}) == on
    assert position(template_options={"thinking": False}) == off
    assert position(template_options={"reasoning_effort": "none"}) == off
    assert position(effort="high") == (unasked if kind == "smollm2" else on)


@pytest.mark.parametrize(
    ("kind", "added"),
    [
        ("qwen3_thinking_2507", "\n</think>\n\n"),
        ("deepseekv3_v2", "<think>\n\n</think>\n\n"),
        ("kimi_k2_thinking", "<think></think>"),
        ("qwen3_instruct_2507", ""),
    ],
)
def test_a_template_with_no_switch_gets_an_empty_think_block_for_off(kind, added):
    on, off = (text(kind, Conversation(QUESTION, thinking=each)) for each in (True, False))
    assert off == on + added


@pytest.mark.parametrize(("kind", "changes"), [("qwen3", True), ("qwen3_thinking_2507", False)])
def test_off_by_switch_leaves_a_model_without_one_as_it_is(kind, changes):
    off = Conversation(QUESTION, thinking=False, only_by_switch=True)
    assert (text(kind, off) != text(kind, Conversation(QUESTION))) == changes


def test_off_is_low_effort_in_a_harmony_template_too():
    assert "Reasoning: low" in text("gptoss", Conversation(QUESTION, thinking=False))


def test_after_results_r1_may_reason_and_v3_1_answers():
    conversation = Conversation(ONE_ROUND, TOOLS, thinking=True)
    assert writer("deepseekv3").write(conversation).position is START
    assert writer("deepseekv3_v5").write(conversation).position is ANSWER


@pytest.mark.parametrize(("effort", "level"), [("minimal", "low"), ("high", "xhigh")])
def test_an_effort_that_a_template_refuses_becomes_the_nearest_it_takes(effort, level):
    assert f"effort is set to {level}." in text("qwen3_8", Conversation(QUESTION, effort=effort))


@pytest.mark.parametrize(
    ("kind", "settings", "told"),
    [
        ("bare:deepseek_v4", {"effort": "medium"}, []),
        ("bare:deepseek_v4", {"effort": "high"}, ["Absolute"]),
        ("glm5_3", {}, ["Max"]),
        ("glm5_3", {"thinking": False}, ["Low"]),
        ("nemotron_3_super", {"effort": "minimal"}, ["low"]),
        ("nemotron_3_super", {"effort": "medium"}, []),
        ("nemotron_3_super", {"effort": "low", "thinking": False}, []),
        ("nemotron_3_super", {"effort": "low", "template_options": {"low_effort": False}}, []),
        ("nemotron_3_ultra", {"effort": "low"}, ["efficient"]),
        ("nemotron_3_ultra", {"effort": "medium"}, ["efficient"]),
        ("nemotron_3_ultra", {"effort": "high"}, []),
    ],
)
def test_a_model_is_told_the_effort_in_its_own_words(kind, settings, told):
    written = text(kind, Conversation(QUESTION, **settings))
    assert re.findall(r"(?i)reasoning effort: (\w+)", written) == told


@pytest.mark.parametrize("kind", [*KINDS, "gptoss"])
def test_the_answer_schema_is_shown_once_and_stays_in_place_through_a_tool_loop(kind):
    def up_to_schema(messages):
        written = text(kind, Conversation(messages, TOOLS, answer_schema={"const": "né"}))
        before, _ = written.split('{"const": "né"}')
        return before

    assert up_to_schema(ONE_ROUND) == up_to_schema(ONE_ROUND[:2])
    assert "Be brief." in up_to_schema([system("Be brief.")])


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_8", "deepseekv3", "glm5_3", "gemma4", "kimi_k2"])
def test_a_new_answer_schema_leaves_the_earlier_conversation_as_it_was(kind):
    plain, bound = (text(kind, Conversation(CHAT, answer_schema=each)) for each in (None, {}))
    assert bound.startswith("".join(plain.partition("And 서울?")[:2])) and plain != bound


@pytest.mark.parametrize("schema", [{}, {"type": "object"}, {"type": "object", "properties": {}}])
def test_a_schema_that_any_object_fits_is_asked_for_in_words(schema):
    written = text("qwen3", Conversation(QUESTION, answer_schema=schema))
    assert "JSON" in written and "{" not in written


def test_a_text_that_the_tokenizer_gives_up_on_is_a_prompt_error():
    with pytest.raises(PromptError, match="gave up on a text of 10,000,002 characters"):
        writer("bare:harmony").write(Conversation([user(f"x{' ' * 10_000_000}x")]))


def test_options_reach_the_template():
    messages = [user("Hi"), assistant("Hello.", "Greet them."), user("Bye")]
    kept = Conversation(messages, template_options={"preserve_thinking": True})
    assert "Greet them." in text("qwen3_6", kept)
    assert "Greet them." not in text("qwen3_6", Conversation(messages))


@pytest.mark.parametrize("kind", ["qwen3", "deepseekv3"])
def test_options_cannot_replace_what_the_gateway_gives_the_template(kind):
    options = {"messages": [{"role": "user", "content": "Other"}], "tools": TOOLS, "self": 1}
    options |= {"add_generation_prompt": False, "bos_token": "", "namespace": None}
    meddled = Conversation(QUESTION, template_options=options)
    assert text(kind, meddled) == text(kind, Conversation(QUESTION))


def test_a_refusal_names_the_field_to_blame():
    with pytest.raises(PromptError, match="Unexpected reasoning effort 7") as refusal:
        writer("qwen3_8").write(Conversation(QUESTION, template_options={"reasoning_effort": 7}))
    assert refusal.value.param == "chat_template_kwargs"

    picky = "{% if messages[1] %}{{ raise_exception('No <think> twice') }}{% endif %}" + CHATML
    with pytest.raises(PromptError, match=r"No <think> twice$") as refusal:
        prompt_writer("qwen3", vocabulary("qwen3"), template=picky).write(Conversation(ONE_ROUND))
    assert refusal.value.param == "messages"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("ok\n{% for %}", "line 2 of the chat template"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ("{{ 1 / 0 }}", "fails on one user message"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("Hello", "leaves out the user's message"),
        ("{{ '<|im_' ~ 'start|>' ~ messages[0].content }}", "from pieces"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_when_it_is_loaded(source, complaint):
    with pytest.raises(ValueError, match=complaint):
        prompt_writer("qwen3", vocabulary("qwen3"), template=source)


def test_a_later_system_message_joins_the_result_where_any_user_turn_erases_reasoning():
    source = (
        "{% for m in messages %}{% if m.role != 'system' or loop.first %}<|im_start|>{{ m.role }}\n"
        "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
        "{{ m.reasoning_content }}{% endif %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{{ tools | tojson }}"
    )
    prompts = prompt_writer("qwen3", vocabulary("qwen3"), template=source)
    tokens = prompts.write(Conversation([*ONE_ROUND, system("Hurry.")], TOOLS)).tokens
    written = vocabulary("qwen3").decode(tokens)
    assert "I need the forecast." in written and "-3}\n\nHurry.<|im_end|>" in written


def test_training_tags_and_escaped_markers_in_a_template_are_understood():
    source = CHATML.replace(
        "<|im_end|>", "{% generation %}{{ '\\u003c|im_end|>' }}{% endgeneration %}\n"
    )
    prompts = [
        prompt_writer("qwen3", vocabulary("qwen3"), template=each).write(Conversation(QUESTION))
        for each in (source, CHATML)
    ]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize("kind", EACH_FORMAT)
def test_the_limit_is_exact(kind):
    for content in ("Hi", "antidisestablishmentarianism " * 2000, f"a{' ' * 70_000}b"):
        conversation = Conversation([user(content)], TOOLS)
        prompt = writer(kind).write(conversation)
        assert writer(kind).write(conversation, len(prompt.tokens)) == prompt
        with pytest.raises(PromptTooLong, match=r"^prompt is too long"):
            writer(kind).write(conversation, len(prompt.tokens) - 1)


@pytest.mark.parametrize("kind", ["bare:harmony", "qwen3", "deepseekv3", "bare:deepseek_v4"])
def test_a_huge_prompt_is_refused_after_work_in_proportion_to_the_limit(kind, monkeypatch):
    tokenised = []
    encode = vocabulary_of(kind).encode_text

    def counting(run):
        tokenised.append(len(run))
        return encode(run)

    monkeypatch.setattr(vocabulary_of(kind), "encode_text", counting)
    huge = "word " * 4_000_000
    for conversation, limit in [
        (Conversation([user(huge)]), 32_768),
        (Conversation([user(huge[:3_000_000])]), 32_768),
        (Conversation([user(huge)]), 160_000),
        (Conversation([user("Hi")] * 50_000), 32_768),
        (Conversation(QUESTION, [tool("f", a={"description": huge})]), 32_768),
        (Conversation([user("Hi"), assistant(calls=[call("a", "f", huge)])]), 32_768),
    ]:
        tokenised.clear()
        with pytest.raises(PromptTooLong):
            writer(kind).write(conversation, limit)
        assert sum(tokenised) < 7 * limit


@pytest.mark.parametrize("kind", EACH_FORMAT)
def test_threads_write_the_prompts_that_one_thread_does(kind):
    conversations = [Conversation([system(str(n)), *LONG_LOOP], TOOLS[: n % 3]) for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(writer(kind).write, conversations))
    assert together == [writer(kind).write(each) for each in conversations]


def nested(depth):
    schema = {"const": "innermost"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize("kind", EACH_FORMAT)
def test_a_schema_too_deep_to_write_is_a_prompt_error(kind):
    with pytest.raises(PromptError, match="nested too deeply"):
        writer(kind).write(Conversation(QUESTION, [tool("f", a=nested(20_000))]))


@pytest.mark.parametrize(
    ("schema", "detail"),
    [
        ({"anyOf": [{"type": "string", "format": "uuid"}, {"type": "null"}]}, "uuid"),
        ({"oneOf": [{"const": "first"}, {"type": "number"}], "description": "d"}, "first"),
        ({"$ref": "#/$defs/Place"}, "#/$defs/Place"),
        ({"type": "integer", "enum": [417, 418]}, "[417, 418]"),
        ({"type": ["string", "null"], "enum": ["dim", None]}, "dim"),
        ({"enum": ["untyped"]}, "untyped"),
        ({"type": "number", "maximum": 99}, '"maximum": 99'),
        ({"type": "array", "items": {"type": "string", "description": "a tag"}}, "a tag"),
        ({"type": "object", "additionalProperties": {"pattern": "^x"}}, "^x"),
        ({"properties": {"hidden": {"type": "string"}}}, "hidden"),
        ({"type": "number", "default": float("inf")}, "Infinity"),
        ({"type": "string", "description": "half \ud83d"}, "half \ufffd"),
        (nested(200), "innermost"),
        (False, '"a": false'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_harmony_shows_the_schema_detail_that_a_signature_has_no_place_for(schema, detail):
    assert detail in text("bare:harmony", Conversation(QUESTION, [tool("f", a=schema)]))


def test_harmony_takes_any_json_for_a_schema():
    chance = random.Random(1)
    keywords = "type properties items oneOf anyOf enum required default description examples a"
    leaves = ["object", "array", "string", "null", "", 1, 10**30, None, True, False]

    def value(depth):
        if depth == 0 or chance.random() < 0.3:
            return chance.choice(leaves)
        if chance.random() < 0.25:
            return [value(depth - 1) for _ in range(chance.randint(0, 2))]
        keys = chance.sample(keywords.split(), chance.randint(0, 4))
        return {"type": chance.choice(leaves[:3])} | {key: value(depth - 1) for key in keys}

    for _ in range(500):
        conversation = Conversation(QUESTION, [tool("f", a=value(4))])
        assert "type f = (_: " in text("bare:harmony", conversation)


@pytest.mark.parametrize("character", ["a", " ", "\n", "-"])
def test_harmony_takes_long_runs_of_one_character(character):
    run = character * 300_000
    tools = [tool("f", a={"type": "string", "description": run[:40_000]})]
    written = text("bare:harmony", Conversation([system(run), user(run)], tools))
    assert written.count(run) == 2 and f"// {run[:40_000]}\na: string" in written


def test_a_harmony_template_given_as_an_override_shows_every_parallel_call():
    written = text("gptoss", Conversation(PARALLEL, TOOLS))
    assert "Current date: 2025-08-05" in written
    assert re.findall(r"to=functions.(\w+)|functions.(\w+) to=", written) == [
        ("get_weather", ""),
        ("", "get_weather"),
        ("write_file", ""),
        ("", "write_file"),
    ]


def test_harmony_leaves_the_environment_as_it_was(monkeypatch):
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", "the user's own")
    before = dict(os.environ)
    prompt_writer("harmony", vocabulary("harmony"))
    assert dict(os.environ) == before


def test_harmony_refuses_another_vocabulary():
    with pytest.raises(ValueError, match="not that of gpt-oss"):
        prompt_writer("harmony", vocabulary("qwen3_xml"))
