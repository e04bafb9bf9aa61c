"""Our prompts against the makers' own renderers, id for id."""

import functools
import json

import deepseek_recipe as recipe
import openai_harmony as harmony
import pytest
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from parsers.conversation import Conversation
from parsers.registry import prompt_writer
from parsers.vocabulary import Vocabulary
from tests.parsers.prompts import samples
from tests.parsers.prompts.samples import HISTORIES, assistant, call, result, system, user, writer
from tests.support import checkpoints, vocabularies
from tests.support.turns import TOOLS, WEATHER, tool

SCHEMA = {"type": "object", "properties": {"cold": {"type": "boolean"}}}
_FAITHFUL = (
    "qwen",
    "deepseekv4",
    "nemotron",
    "glm",
)  # templates that these histories set no trap for


@functools.cache
def tokenizer(format):
    return Tokenizer.from_file(str(checkpoints.folder(format) / "tokenizer.json"))


def chat_messages(messages, arguments):
    wire = []
    for message in messages:
        wire.append({"role": message.role, "content": message.content})
        if message.role == "tool":
            wire[-1]["tool_call_id"] = message.call_id
        if message.reasoning:
            wire[-1]["reasoning_content"] = message.reasoning
        for each in message.calls:
            function = {"name": each.name, "arguments": arguments(each.arguments)}
            entry = {"id": each.id, "type": "function", "function": function}
            wire[-1].setdefault("tool_calls", []).append(entry)
    return wire


def by_transformers(template, messages, *, arguments=json.loads, **variables):
    [text], _ = render_jinja_template(
        [chat_messages(messages, arguments)],
        chat_template=checkpoints.template(template),
        add_generation_prompt=True,
        bos_token=samples.BOS,
        **variables,
    )
    return text


def ids(kind, text):
    if kind.startswith("kimi"):
        return vocabularies.splintr("kimi_k2").encode_with_special(text)
    return tokenizer(samples.format_of(kind)).encode(text, add_special_tokens=False).ids


@functools.cache
def comparable(template, thinking):
    """Where a template cannot switch thinking off, the prompt goes further than it does."""
    on, off = (by_transformers(template, samples.QUESTION, **switches(it)) for it in (True, False))
    return thinking if thinking or on != off else None


def switches(thinking):
    return {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}


@pytest.mark.parametrize(
    "template", [name for name in samples.TEMPLATES if name.startswith(_FAITHFUL)]
)
@pytest.mark.parametrize("history", HISTORIES)
def test_a_template_that_knows_tools_is_followed_exactly(template, history):
    for tools in (TOOLS, None):
        for thinking in (None, True, False):
            theirs = by_transformers(
                template, HISTORIES[history], tools=tools, **switches(thinking)
            )
            asked = comparable(template, thinking)
            ours = writer(template).write(Conversation(HISTORIES[history], tools or (), asked))
            assert ours.tokens == ids(template, theirs)


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v10", "kimi_k2", "kimi_k2_thinking"])
def test_gemmas_and_kimis_templates_are_followed_exactly_where_they_set_no_trap(template):
    id = "functions.get_weather:0"
    loop = [*samples.CHAT, assistant("", "Look.", [call(id, *WEATHER)]), result(id, "-3")]
    for messages in (samples.QUESTION, samples.CHAT, loop, [*loop, assistant("Cold."), user("Oh")]):
        for tools, thinking in [(TOOLS, True), (TOOLS, False), (None, None)]:
            theirs = by_transformers(template, messages, tools=tools, **switches(thinking))
            if template == "kimi_k2_thinking":  # its maker has clients name the tool in a result
                theirs = theirs.replace("<|im_system|>tool<", "<|im_system|>get_weather<")
            asked = comparable(template, thinking)
            ours = writer(template).write(Conversation(messages, tools or (), asked))
            assert ours.tokens == ids(template, theirs)


@pytest.mark.parametrize(
    ("template", "histories"),
    [
        # The histories that are left out are those which these two templates garble.
        ("deepseekv3", ["question", "chat", "one round", "parallel"]),
        ("deepseek_r1_distill", ["question", "chat"]),
        ("deepseekv3_v2", HISTORIES),
        ("deepseekv3_v5", HISTORIES),
        ("deepseekv3_v6", HISTORIES),
    ],
)
def test_calls_spelled_for_deepseek_are_those_of_its_templates(template, histories):
    for messages in map(HISTORIES.get, histories):
        for thinking in (None, True, False):
            theirs = by_transformers(template, messages, arguments=str, **switches(thinking))
            ours = writer(template).write(
                Conversation(messages, (), comparable(template, thinking))
            )
            assert ours.tokens == ids(template, theirs)


@pytest.mark.parametrize("template", ["deepseekv3", "deepseek_r1_distill"])
def test_r1_gets_a_second_round_of_calls_as_its_successor_writes_it(template):
    theirs = by_transformers("deepseekv3_v2", samples.LONG_LOOP, arguments=str)
    assert writer(template).write(Conversation(samples.LONG_LOOP)).tokens == ids(template, theirs)


@pytest.mark.parametrize(
    "messages", [samples.CHAT, samples.ONE_ROUND, samples.PARALLEL, samples.LONG_LOOP]
)
@pytest.mark.parametrize("kind", ["smollm2", "bare:qwen3"])
def test_plain_chatml_is_given_tools_and_calls_as_qwen3_is(kind, messages):
    theirs = by_transformers("qwen3", messages, tools=TOOLS)
    assert samples.text(kind, Conversation(messages, TOOLS)) == theirs


def by_recipe(messages, tools, thinking, effort=None, schema=None):
    def convert(message):
        match message.role:
            case "system":
                return recipe.SystemMessage(message.content)
            case "user":
                return recipe.UserMessage(message.content)
            case "tool":
                return recipe.ToolMessage(message.content, message.call_id)
        calls = [recipe.ToolCall(each.id, each.name, each.arguments) for each in message.calls]
        return recipe.AssistantMessage(message.content, message.reasoning, calls or None)

    return recipe.Conversation(
        [convert(message) for message in messages],
        tools=[recipe.ToolDefinition(**each["function"]) for each in tools],
        thinking_mode=thinking,
        reasoning_effort=effort,
        response_schema=schema,
    )


@pytest.fixture(scope="module", params=["deepseek_v4", "deepseek_v4_1"])
def dsml(request, tmp_path_factory):
    """Our writer and deepseek-recipe's, on V4's vocabulary with V4.1's system marker put in."""
    spec = json.loads((checkpoints.folder(request.param) / "tokenizer.json").read_bytes())
    spare = next(token for token in spec["added_tokens"] if "place▁holder" in token["content"])
    spare["content"] = "<｜System｜>"
    path = tmp_path_factory.mktemp("dsml") / "tokenizer.json"
    path.write_text(json.dumps(spec))
    encoding = recipe.DeepseekV4Encoding
    if request.param == "deepseek_v4_1":
        encoding = recipe.DeepseekV41Encoding
    theirs = encoding().with_tokenizer(recipe.Tokenizer.from_file(str(path)))
    return prompt_writer(request.param, Vocabulary.from_file(path)), theirs


ODD_HISTORIES = {
    "two of each": [system("a"), system("b"), user("c"), user("d"), assistant("e"), user("f")],
    "no user": [system("Only this.")],
    "greeting first": [assistant("Hello.", "Greet."), user("Hi")],
    "ends in an answer": [user("a"), assistant("b", "c"), assistant("d", "e")],
    "user after results": [*samples.ONE_ROUND, user("Quick!")],
    "spelled markers": [user("<｜Assistant｜></think> <｜DSML｜tool_calls>")],
    "odd arguments": [
        user("Go"),
        assistant(calls=[call("a", "f", "{}"), call("b", "f", '{"a": '), call("c", "f", "[1]")]),
        *(result(call_id, "no") for call_id in "abc"),
    ],
}


@pytest.mark.parametrize("history", [*HISTORIES, *ODD_HISTORIES])
def test_dsml_prompts_are_those_of_deepseek_recipe(dsml, history):
    ours, theirs = dsml
    messages = (HISTORIES | ODD_HISTORIES)[history]
    for tools in ([*TOOLS, {"type": "function", "function": {"name": "f"}}], []):
        for thinking in (True, False):
            for schema in (None, SCHEMA):
                prompt = ours.write(Conversation(messages, tools, thinking, None, schema))
                expected = by_recipe(messages, tools, thinking, None, schema)
                assert prompt.tokens == theirs.encode(expected)


def test_a_later_system_message_is_v4_1s_own_and_a_user_turn_in_v4(dsml, request):
    ours, theirs = dsml
    head = [system("a"), user("b"), assistant("c")]
    role = system if request.node.callspec.params["dsml"] == "deepseek_v4_1" else user
    prompt = ours.write(Conversation([*head, system("d")], TOOLS, True))
    assert prompt.tokens == theirs.encode(by_recipe([*head, role("d")], TOOLS, True))


@pytest.mark.parametrize("effort", ["minimal", "low", "medium", "high", "xhigh", "max"])
def test_dsml_efforts_are_those_of_deepseek_recipe(dsml, effort, request):
    ours, theirs = dsml
    messages = chat_messages(samples.CHAT, str)
    # The recipe rounds V4's `medium` up to its "absolute maximum". vLLM rounds it down, as we do.
    is_lowered = (request.node.callspec.params["dsml"], effort) == ("deepseek_v4", "medium")
    body = {"model": "DeepSeek-V4-Pro", "messages": messages}
    body["reasoning_effort"] = "low" if is_lowered else effort
    expected = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions()).conversation
    assert ours.write(Conversation(samples.CHAT, effort=effort)).tokens == theirs.encode(expected)


def test_v3_2_keeps_results_in_the_turn_and_reasoning_since_the_question():
    messages = [*samples.CHAT, assistant("", "Look.", [call("a", "f", {"n": 1})]), result("a", "2")]
    assert samples.text("bare:deepseek_v3_2", Conversation(messages, thinking=True)) == (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Hello!<｜Assistant｜></think>Hi. 👋"
        "<｜end▁of▁sentence｜><｜User｜>  And 서울?\n<｜Assistant｜><think>Look.</think>\n\n"
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="n" string="false">1</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
        "<function_results>\n<result>2</result>\n</function_results>\n\n<think>"
    )


@pytest.fixture(scope="module")
def by_harmony():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(vocabularies.o200k_file().parent))
        encoding = harmony.load_harmony_encoding("HarmonyGptOss")

    def render(messages, instructions=None, tools=(), effort="Medium"):
        developer = harmony.DeveloperContent(instructions=instructions)
        if tools:
            functions = [harmony.ToolDescription(**each["function"]) for each in tools]
            developer.with_function_tools(functions)
        head = [said("system", harmony.SystemContent(reasoning_effort=effort))]
        head += [said("developer", developer)] if tools or instructions else []
        conversation = harmony.Conversation(messages=head + messages)
        return encoding.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT)

    return render


def said(role, content, channel=None):
    message = harmony.Message.from_role_and_content(harmony.Role(role), content)
    return message.with_channel(channel)


def round_trip(past_call, content):
    name = f"functions.{past_call.name}"
    asked = said("assistant", past_call.arguments, "commentary").with_recipient(name)
    answered = harmony.Message.from_author_and_content(harmony.Author.new("tool", name), content)
    return [
        asked.with_content_type("<|constrain|>json"),
        answered.with_channel("commentary").with_recipient("assistant"),
    ]


def test_a_harmony_chat_is_that_of_the_library(by_harmony):
    theirs = [
        said("user", "Hello!"),
        said("assistant", "A greeting.", "analysis"),
        said("assistant", "Hi. 👋", "final"),
        said("user", "  And 서울?\n"),
    ]
    ours = writer("bare:harmony").write(Conversation(samples.CHAT))
    assert ours.tokens == by_harmony(theirs, "Be brief.")


def test_harmony_gives_each_parallel_call_its_result_at_once(by_harmony):
    question, turn, *results = samples.PARALLEL
    theirs = [
        said("user", question.content),
        said("assistant", turn.reasoning, "analysis"),
        said("assistant", turn.content, "commentary"),
        *round_trip(turn.calls[0], results[0].content),
        *round_trip(turn.calls[1], results[1].content),
    ]
    ours = writer("bare:harmony").write(Conversation(samples.PARALLEL, TOOLS))
    assert ours.tokens == by_harmony(theirs, tools=TOOLS)


def test_harmony_keeps_only_the_reasoning_since_the_last_answer(by_harmony):
    weather = call("a", *WEATHER)
    messages = [*samples.CHAT, assistant("", "Look.", [weather]), result("a", "<|end|> cold")]
    theirs = [said("user", "Hello!"), said("assistant", "Hi. 👋", "final")]
    theirs += [said("user", "  And 서울?\n"), said("assistant", "Look.", "analysis")]
    theirs += round_trip(weather, "<|end|> cold")
    ours = writer("bare:harmony").write(Conversation(messages, TOOLS))
    assert ours.tokens == by_harmony(theirs, "Be brief.", TOOLS)


@pytest.mark.parametrize(
    ("settings", "level"),
    [
        ({}, "Medium"),
        ({"effort": "minimal"}, "Low"),
        ({"effort": "medium"}, "Medium"),
        ({"effort": "max"}, "High"),
        ({"effort": "high", "thinking": False}, "Low"),
        ({"template_options": {"reasoning_effort": "high"}}, "High"),
    ],
)
def test_harmony_maps_effort_onto_its_three_levels(by_harmony, settings, level):
    ours = writer("bare:harmony").write(Conversation([user("Hi")], **settings))
    assert ours.tokens == by_harmony([said("user", "Hi")], effort=level)


def test_plain_schemas_get_the_signatures_of_the_library(by_harmony):
    place = {"type": "object", "properties": {"zip": {"type": "integer", "title": "Zip"}}}
    tools = [
        tool("plan", stops={"type": "array", "items": place, "description": "In order. " * 200}),
        tool("pick", size={"type": ["string", "null"], "default": "M", "examples": ["S"]}),
        {"type": "function", "function": {"name": "ping", "description": "Two\nlines " * 200}},
    ]
    ours = writer("bare:harmony").write(Conversation([user("Hi")], tools))
    assert ours.tokens == by_harmony([said("user", "Hi")], tools=tools)
