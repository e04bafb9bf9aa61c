"""Which format a checkpoint gets, and what is said when none is proven."""

from dataclasses import replace

import pytest

from parsers.conversation import Conversation, Message
from parsers.description import Calls, FormatDescription
from parsers.fitting.choice import NoFormat
from parsers.fitting.proof import prove
from parsers.prompts.renderer import Templates
from parsers.registry import FORMATS, format_of, prompt_writer
from tests.parsers.fitting.families import Family
from tests.support.checkpoints import vocabulary
from tests.support.packages import template
from tests.support.templates import fitting

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{# tools: <|call|><|done|> #}"
)


def unpadded():
    """Qwen's XML with no newline around a value, as MiMo writes it."""
    source = template("qwen3_5_think").replace("args_name + '>\\n'", "args_name + '>'")
    return fitting("", source.replace("'\\n</parameter>\\n'", "'</parameter>\\n'"))


@pytest.mark.parametrize("name", FORMATS)
def test_a_built_in_reader_reads_what_its_description_writes(name):
    format = FORMATS[name].description
    prove(format, vocabulary(name), (), None)
    assert FormatDescription.from_toml(format.to_toml()) == format


def test_a_template_that_is_only_like_a_built_in_format_gets_its_own():
    files = unpadded()
    served = Family(files.choose(), files.vocabulary, None)
    call = ("write_file", {"path": "a.py", "text": "\na = 1\n"})
    assert served.format.name == "derived"
    assert served.read(served.turn("Hm.", calls=[call])).calls == [call]


def test_a_format_that_is_named_is_proven_too():
    with pytest.raises(
        NoFormat, match=r"qwen3_xml does not fit it: the turn .*<function=.*--format"
    ):
        unpadded().check(FORMATS["qwen3_xml"].description)


def test_a_derived_format_with_the_calls_of_a_family_knows_its_results():
    format = fitting("llama.cpp:ibm-granite-granite-4.0").choose(built_in=False)
    assert (format.name, format.stops[0]) == ("derived", "<|end_of_text|>")
    assert format_of(format).results == ("<tool_response>",)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("llama.cpp:GigaChat3-10B-A1.8B", "does not write a call within the model's turn"),
        ("llama.cpp:meetkai-functionary-medium-v3.2", "not plain text"),
        ("gemma3", "shows no call"),
    ],
)
def test_a_template_that_cannot_be_proven_is_refused_with_its_cause(name, complaint):
    with pytest.raises(NoFormat, match=f"{complaint}.*--format"):
        fitting(name).choose()


def test_a_format_file_with_the_wrong_kind_of_nesting_is_refused():
    files = fitting("llama.cpp:MiniMax-M2")
    format = files.choose()
    with pytest.raises(NoFormat, match=r'not as elements\. Set calls\.body to "tagged"'):
        files.check(replace(format, calls=replace(format.calls, body="elements")))


@pytest.mark.parametrize(
    "calls",
    [
        Calls("[call]{name}:{arguments}[/call]"),
        Calls("<|call|>{name}\n{arguments}<|done|>", "elements", '<arg id="{key}">{value}</arg>'),
    ],
    ids=["square brackets", "elements"],
)
def test_a_format_file_is_proven_by_itself_where_the_template_shows_no_call(calls):
    files = fitting("", CHATML)
    written = FormatDescription("mine", calls, stops=("<|im_end|>",)).to_toml()
    served = Family(files.check(FormatDescription.from_toml(written)), files.vocabulary, None)
    call = ("get_weather", {"city": "Oslo"})
    assert served.read(served.turn("Hm.", "Wait.", [call])).calls == [call]
    lost_opener = served.text("Wait.", [call]).replace("call", "", 1)
    assert served.read(served.words.encode(lost_opener)).verdict == "malformed_tool_call"


@pytest.mark.parametrize("parameter", ["<{key}>{value}</{key}>", '<a id="{key}">{value}</{key}>'])
def test_tags_that_a_string_s_own_html_could_pass_for_are_refused(parameter):
    calls = Calls("<call>{name}\n{arguments}</call>", "elements", parameter)
    with pytest.raises(ValueError, match=r"calls\.parameter: put a word or a marker before"):
        FormatDescription.from_toml(FormatDescription("mine", calls).to_toml())


def test_a_template_that_trims_values_is_refused():
    source = template("laguna_v4").replace("else v -}}", "else v | trim -}}")
    assert source != template("laguna_v4")
    with pytest.raises(NoFormat, match="is read with the calls"):
        fitting("", source).choose()


def test_with_no_template_only_a_known_model_type_is_served():
    files = replace(fitting("qwen3"), templates=Templates())
    assert replace(files, model_type="qwen4_moe").choose().name == "qwen3_xml"
    with pytest.raises(NoFormat, match=r"model_type is unknown.*--format"):
        replace(files, model_type="heron9_moe").choose()


def declaring(**calls):
    thinking = {"open": "<idea>", "close_pattern": r"</idea>\s*"}
    field = {"close_pattern": r"\s*<\|done\|>", "repeats": True, **calls}
    return fitting(
        "", CHATML, response_template={"fields": {"thinking": thinking, "tool_calls": field}}
    )


def test_a_response_template_describes_calls_that_the_chat_template_does_not_show():
    files = declaring(open_pattern=r"\n?<\|call\|>(?P<name>\w+)(?::|=)", content="json")
    served = Family(files.choose(), files.vocabulary, None)
    turn = '<idea>Hm.</idea><|call|>get_weather:{"city": "Oslo"}<|done|><|im_end|>'
    result = served.read(served.words.encode(turn))
    assert (result.reasoning, result.calls) == ("Hm.", [("get_weather", {"city": "Oslo"})])


def test_a_response_template_that_strips_values_is_refused():
    arguments = {"tag_pattern": r"<(?P<key>\w+)>\s*(?P<value>.*?)\s*</arg>"}
    files = declaring(
        open_pattern=r"<\|call\|>(?P<name>\w+)", content="xml-inline", content_args=arguments
    )
    with pytest.raises(NoFormat, match="which whitespace"):
        files.choose()


def test_reasoning_that_only_the_last_turn_shows_is_not_taken_for_content():
    format = fitting("llama.cpp:llm-jp-llm-jp-4.1-8b-thinking").choose(built_in=False)
    assert format.reasoning.open == "<|channel|>analysis<|message|>" != format.preamble.open


def test_an_effort_that_would_reason_in_other_markers_is_not_passed_on():
    files = fitting("llama.cpp:IFM-K2-Horizon")
    prompts = prompt_writer(files.choose(), files.vocabulary, template=files.templates.own)
    prompt = prompts.write(Conversation([Message("user", "Hi")], effort="low"))
    assert files.vocabulary.decode(prompt.tokens).endswith("<ifm|think>\n")
