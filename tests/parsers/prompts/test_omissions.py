"""What a template leaves out of a tool loop is written for it, and nothing else is."""

import pytest
from transformers import AutoTokenizer

from parsers.conversation import Conversation
from parsers.prompts.renderer import Omission
from parsers.registry import prompt_writer
from tests.parsers.prompts.samples import (
    KINDS,
    ONE_ROUND,
    QUESTION,
    assistant,
    call,
    result,
    system,
    template_of,
    text,
    writer,
)
from tests.support.checkpoints import GRANITE, vocabulary
from tests.support.turns import TOOLS

CALLS, RESULTS = Omission.CALLS, Omission.RESULTS
LOOP = [
    *QUESTION,
    assistant("Looking.", calls=[call(each, "get_weather", {"city": each}) for each in "AB"]),
    result("A", "-3"),
    result("B", "5"),
]
WRITTEN_CALLS = (
    'Looking.\n<tool_call>\n{"name": "get_weather", "arguments": {"city": "A"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "B"}}\n</tool_call><|im_end|>\n'
)
WRITTEN_RESULTS = (
    "<|im_start|>user\n<tool_response>\n-3\n</tool_response>\n"
    "<tool_response>\n5\n</tool_response><|im_end|>\n"
)
OWN_CALLS = (
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments }}]{% endfor %}"
)
AS_USER = "{{ 'user' if m.role == 'tool' else m.role }}"


def chatml(role="{{ m.role }}", calls="", first=""):
    return (
        "Tools: {{ tools | tojson }}{% for m in messages %}"
        f"{first}<|im_start|>{role}\n{{{{ m.content }}}}{calls}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant\n"
    )


def written(source, format="qwen3"):
    prompts = prompt_writer(format, vocabulary(format), template=source)
    tokens = prompts.write(Conversation(LOOP, TOOLS)).tokens
    return prompts.omissions, vocabulary(format).decode(tokens)


def test_only_the_templates_that_are_known_to_need_help_get_any():
    helped = {kind: writer(kind).omissions for kind in KINDS if writer(kind).omissions}
    assert helped.pop("smollm3") == (CALLS, RESULTS)
    assert set(helped.values()) == {(Omission.TOOLS, CALLS, RESULTS)}
    assert {*helped} == {"smollm2", "deepseek_r1_distill"} | {
        f"deepseekv3{version}" for version in ("", "_v2", "_v5", "_v6")
    }


def test_smollm3_keeps_its_own_list_of_tools_and_sees_its_loop():
    question, loop = (
        text("smollm3", Conversation(messages, TOOLS, thinking=False))
        for messages in (QUESTION, LOOP)
    )
    new_turn = "<|im_start|>assistant\n<think>\n\n</think>\n"
    assert question.count("'name': 'get_weather'") == 1
    assert loop == question + WRITTEN_CALLS + WRITTEN_RESULTS + new_turn


@pytest.mark.parametrize(
    ("opening", "thinking", "block"),
    [
        ([], None, "<think>\n\n</think>\n\n"),
        ([], False, "<think>\n\n</think>\n"),  # the template's own
        ([system("/no_think")], True, "<think>\n\n</think>\n"),
    ],
)
def test_each_turn_of_smollm3s_loop_begins_with_one_empty_think_block(opening, thinking, block):
    prompt = text("smollm3", Conversation([*opening, *ONE_ROUND[1:]], TOOLS, thinking))
    assert f"<|im_start|>assistant\n{block}<tool_call>\n" in prompt
    assert prompt.endswith(f"</tool_response><|im_end|>\n<|im_start|>assistant\n{block}")


def test_smollm3_reasons_after_a_result_if_the_client_begins_that():
    begun = Conversation([*ONE_ROUND, assistant("<think>\nSo")], TOOLS, continues=True)
    assert text("smollm3", begun).endswith("<|im_start|>assistant\n<think>\nSo")


def test_a_new_question_takes_the_empty_think_blocks_away():
    messages = [*ONE_ROUND, assistant("Yes."), *QUESTION]
    assert "<think>" not in text("smollm3", Conversation(messages, TOOLS))


def test_granites_prompt_is_its_makers():
    calls = [
        {"function": {"name": each.name, "arguments": each.arguments}} for each in LOOP[1].calls
    ]
    messages = [{"role": each.role, "content": each.content} for each in LOOP]
    messages[1]["tool_calls"] = calls
    theirs = AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(
        messages, tools=list(TOOLS), add_generation_prompt=True, return_dict=False
    )
    assert writer("granite").write(Conversation(LOOP, TOOLS)).tokens == theirs


def test_a_template_with_a_role_for_results_gets_only_the_calls():
    omissions, prompt = written(chatml())
    assert omissions == (CALLS,)
    assert WRITTEN_CALLS + "<|im_start|>tool\n-3<|im_end|>" in prompt


@pytest.mark.parametrize(
    "treatment",
    [
        {"role": AS_USER},
        {"first": "{% if m.role == 'tool' %}{% continue %}{% endif %}"},
    ],
    ids=["as a question", "dropped"],
)
def test_a_template_with_calls_of_its_own_gets_only_the_results(treatment):
    omissions, prompt = written(chatml(calls=OWN_CALLS, **treatment))
    assert omissions == (RESULTS,)
    assert '[get_weather {"city": "B"}]<|im_end|>\n' + WRITTEN_RESULTS in prompt


def test_a_template_that_refuses_results_is_given_none():
    refusal = "{% if m.role == 'tool' %}{{ raise_exception('Unknown role') }}{% endif %}"
    assert WRITTEN_CALLS + WRITTEN_RESULTS in written(chatml(first=refusal))[1]


def test_calls_are_written_in_the_formats_own_syntax():
    assert "<function=get_weather>\n<parameter=city>\nB\n" in written(chatml(), "qwen3_xml")[1]
    listing = "{{ tools | tojson }}" + template_of("deepseek_r1_distill")
    omissions, prompt = written(listing, "deepseek_r1")
    assert omissions == (CALLS,) and prompt.count("The write_file tool") == 1
    assert 'get_weather\n```json\n{"city": "B"}\n```' in prompt


def test_any_format_writes_what_is_left_out_from_its_description():
    call = "<tool_call>get_weather<arg_key>city</arg_key><arg_value>B</arg_value></tool_call>"
    assert call in written(chatml(), "glm")[1]
