"""A model that skips its stop token, under a template whose headers are no usual control tokens."""

from dataclasses import replace

import pytest

from gateway.turn.output import OutputBuffer
from parsers import StreamParser
from parsers.conversation import Requirements
from parsers.description import FormatDescription
from parsers.turn.verdict import Rules, judge
from tests.support.templates import fitting
from tests.support.turns import TOOLS

AUTO = Requirements(TOOLS)


def plain_template(user, tool="Tool: ", last=""):
    """Each argument is Jinja. `last` stands before the last question."""
    return fitting(
        "",
        "{% for m in messages %}{% if m.role == 'user' %}{% if loop.last %}" + last + "{% endif %}"
        + user + "{{ m.content }}\n{% elif m.role == 'tool' %}" + tool + "{{ m.content }}\n"
        "{% else %}Bot: {{ m.content or '' }}{% for c in m.tool_calls %}<tool_call>\n"
        '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
        "\n</tool_call>{% endfor %}</s>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}Bot: {% endif %}",
    )  # fmt: skip


def judged(files, text, ending="stop", stop=(), requirements=AUTO, **rules):
    """`CALL` in the text stands for one."""
    format = files.choose()
    text = text.replace("CALL", format.write_calls([("get_weather", {"city": "Oslo"})]))
    prefill, output = rules.get("prefill", ""), OutputBuffer(stop)
    parser = StreamParser(format, files.vocabulary, tools=requirements.tools, prefill=prefill)
    output.take(parser.feed(files.vocabulary.encode(text)))
    output.take(output.end(parser, ending))
    return judge(output.transcript, Rules(requirements, format=format, **rules)).code


@pytest.mark.parametrize(
    ("template", "header"),
    [
        ("MiniMax-M2", "]~b]user\n"),
        ("MiniMax-M3", "\n]~b]tool\n"),
        ("poolside-Laguna-XS.2", "\n<user>\n"),
        ("inclusionai-ling-3.0-flash", "<role>HUMAN</role>"),
        ("inclusionai-ling-3.0-flash", "<role>OBSERVATION</role>\n"),
        ("GigaChat3.1-10B-A1.8B", "\n\nuser<|role_sep|>\n"),
        ("NVIDIA-Nemotron-Nano-v2", "\n<SPECIAL_11>User\n"),
        ("Reka-Edge", "\n\nhuman: "),
    ],
)
def test_a_turn_that_is_made_up_is_refused_however_the_output_ends(template, header):
    files, made_up = fitting(f"llama.cpp:{template}"), f"Dry.{header}Now look."
    assert judged(files, "Dry.\nCALL") == "tool_calls"
    assert judged(files, f"A turn begins:\n```\n{header}\n```") == "stop"
    verdicts = [
        judged(files, made_up),
        judged(files, made_up, requirements=Requirements()),
        judged(files, f"{made_up}\nCALL", invalid_calls="forward"),
        judged(files, f"{made_up}\nCALL\nThen", "length"),
        judged(files, f"{made_up}\nCALL\nEND", stop=["END"]),
    ]
    assert set(verdicts) == {"invalid_output"}
    assert judged(files, f"CALL{header}Sunny.\nCALL") in ("invalid_output", "malformed_tool_call")


@pytest.mark.parametrize(
    ("text", "options", "code"),
    [
        ("<think>\nHm.\n\nhuman: Go.\n</think>\nCALL", {}, "invalid_output"),
        ("Dry.\n\nhuman: More.", {"stop": ["\nhuman:"]}, "stop"),
        (" Fine.", {"prefill": "A chat:\nhuman: How are you?\nbot:"}, "stop"),
        ("A chat:\n```\nhuman: Hi.\nbot:", {"ending": "length"}, "length"),
        ("A chat:\n```\nhuman: Hi.\nbot: No.\n```", {"stop": ["bot:"]}, "stop"),
        ("Only a superhuman: could, or a human: me.", {}, "stop"),
        ("a\nhuman: b", {"requirements": Requirements(answer_pattern={"regex": "[^#]+"})}, "stop"),
    ],
)
def test_only_a_header_in_the_models_own_free_text_counts(text, options, code):
    assert judged(fitting("llama.cpp:Reka-Edge"), text, **options) == code


@pytest.mark.parametrize(
    ("parts", "speakers"),
    [
        (["User: ", "Tool: ", "System: Be brief.\n"], ("\nUser:", "\nTool:")),
        (["---\nUser: ", "Tool {{ m.name }}: "], ("\nUser:", "\nTool")),
        (["[Round {{ loop.index }}]\n"], ("\n[Round", "\nTool:")),
        (["### User\n", "### Tool\n"], ("\n### User\n", "\n### Tool\n")),
        (["> ", "> "], ()),
    ],
)
def test_a_header_is_what_every_such_turn_begins_with(parts, speakers):
    assert plain_template(*parts).choose().speakers == speakers


@pytest.mark.parametrize(
    "name", ["qwen3", "glm4_7", "llama3_1", "llama.cpp:Apriel-1.6-15b-Thinker-fixed"]
)
def test_a_template_with_the_usual_control_tokens_needs_none(name):
    assert fitting(name).choose().speakers == ()


def test_the_headers_are_those_of_the_template_in_use():
    files = fitting("qwen3")
    given = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>\n{% endfor %}"
    files = replace(files, templates=replace(files.templates, override=given))
    assert files.choose().speakers == ("\nuser:", "\ntool:")


def test_a_built_in_format_gets_them_too_and_a_file_has_its_own():
    files = fitting("llama.cpp:Reka-Edge")
    chosen = files.choose()
    assert (chosen.name, chosen.speakers) == ("qwen3", ("\nhuman:",))
    assert files.check(FormatDescription.from_toml(chosen.to_toml())) == chosen
    assert files.check(replace(chosen, speakers=())) == chosen
    assert files.check(replace(files.choose(built_in=False), speakers=())).speakers == ()
