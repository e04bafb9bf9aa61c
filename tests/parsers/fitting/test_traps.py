"""What each family's models were seen to write, and what its template demands of a history.

The turns are constructed from public reports, in the families' own markup.
"""

import json
import re
import time

import pytest

from parsers.conversation import Conversation, Message, PastCall
from parsers.position import Position
from parsers.prompts import seal
from parsers.prompts.renderer import Omission
from tests.parsers.fitting.families import family, served_by
from tests.parsers.fitting.stand_ins import QWEN4
from tests.parsers.folding import Result
from tests.support.packages import template
from tests.support.templates import fitting
from tests.support.turns import TOOLS, tool

MALFORMED, SILENT = "malformed_tool_call", "reasoning_without_output"
QUESTION, OSLO = Message("user", "Is it cold?"), [("get_weather", {"city": "Oslo"})]
STRING = {"type": "string"}


def read(name, text, tools=TOOLS, **options):
    served = family(name)
    return served.read(served.words.encode(text + served.format.stops[0]), tools, **options)


def prompt(served, messages=(QUESTION,), **settings):
    written = served.prompts.write(Conversation(messages, TOOLS, **settings))
    return served.words.decode(written.tokens)


def loop(arguments, reasoning=""):
    call = PastCall("a", "get_weather", json.dumps(arguments))
    return [
        QUESTION,
        Message("assistant", "", reasoning, (call,)),
        Message("tool", "3", call_id="a"),
    ]


def xtml(text):
    """Kimi K3's markup, from `(think)` and `(/think)`."""
    text = re.sub(r"\(/([^)]*)\)", r"<|close|>\1<|sep|>", text)
    return re.sub(r"\(([^)]*)\)", r"<|open|>\1<|sep|>", text)


K3_CALL = (
    '(tools)(call tool="get_weather" index="1")(argument key="city" type="string")Oslo(/argument)'
    "(/call)(/tools)(/message)"
)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("(response)Cold.(/response)(/message)", "Cold.", []),
        ("(/think)Cold.(/response)(/message)", "Cold.", []),
        (K3_CALL, "", OSLO),
        (f"(/think){K3_CALL}", "", OSLO),
        (f"(/response){K3_CALL}", "", OSLO),
        (f"(response)Wait.(/response){K3_CALL}", "Wait.", OSLO),
    ],
)
def test_kimi_k3_may_skip_the_end_of_its_reasoning(text, content, calls):
    result = read("kimi_k3", "Hm." + xtml(text), in_reasoning=True)
    assert (result, result.repairs) == (Result("Hm.", content, calls), ["missing_closer"])


def test_an_answer_that_kimi_k3_wrote_as_reasoning_can_be_asked_for_again():
    served = family("kimi_k3")
    tokens = served.words.encode(xtml("Cold.(/response)(/message)<|end_of_msg|>"))
    assert served.read(tokens, in_reasoning=True) == Result("Cold.", verdict=SILENT)
    parser = served.parser(in_reasoning=True)
    parser.feed(tokens)
    assert parser.resume_point().position is Position.REASONING


def test_kimi_k3_escapes_a_key_and_never_a_value():
    text = K3_CALL.replace("city", "a&amp;&quot;b").replace("Oslo", "&amp;")
    tools = [tool("get_weather", **{'a&"b': STRING})]
    result = read("kimi_k3", xtml(f"(/response){text}"), tools)
    assert result.calls == [("get_weather", {'a&"b': "&amp;"})]


MUSE_CALL = (
    'to=get_weather<|message|><atem:function_calls>\n<atem:invoke name="get_weather">\n'
    '<atem:parameter name="city">Oslo</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
)
NEXT = "<|eom|><|start|>assistant "


@pytest.mark.parametrize("joint", [" ", "\n", "<|start|>assistant ", "<|eom|> "])
def test_muse_may_switch_its_recipient_without_ending_the_message(joint):
    thought = f" to=self<|message|>Hm.{joint}"
    result = read("muse", thought + MUSE_CALL)
    assert (result, result.repairs) == (Result("Hm.", "", OSLO), ["missing_closer"])
    assert read("muse", f"{thought}to=user<|message|>Cold.") == Result("Hm.", "Cold.")
    assert read("muse", f" to=user<|message|>Wait.{joint}{MUSE_CALL}") == Result("", "Wait.", OSLO)


@pytest.mark.parametrize(
    "text",
    [
        "Set to=5, and send(a, to=user).",
        "A header is `to=user<|message|>`, or ` to=self<|message|>`.",
        'It writes " to=user<|message|>" first.',
        "```\n to=user<|message|>Hi\n```\nLike that.",
    ],
)
def test_muse_may_mention_a_recipient(text):
    turn = f" to=self<|message|>{text}{NEXT}to=user<|message|>{text}"
    assert read("muse", turn) == Result(text, text)


@pytest.mark.parametrize(
    "text",
    [
        f" to=self<|message|>For example:\n> {MUSE_CALL}",
        f" to=self<|message|>Perhaps {MUSE_CALL} but no.{NEXT}to=user<|message|>Cold.",
        " to=user<|message|>A question begins with <|start|>user and so on.",
        " " + MUSE_CALL.replace('invoke name="get_weather"', 'invoke name="write_file"'),
        " " + MUSE_CALL.replace('">\n<atem:parameter name="', "."),
    ],
    ids=["an example", "a draft", "a mention", "two names", "a key glued to the name"],
)
def test_what_has_two_readings_in_muse_is_refused(text):
    assert read("muse", text).verdict == MALFORMED


@pytest.mark.parametrize("suffix", [".", ".*", ".get_weather", ".city", ".tomorrow"])
def test_muse_may_fill_in_the_star_after_a_tool_s_name(suffix):
    result = read("muse", " " + MUSE_CALL.replace("get_weather", f"get_weather{suffix}"))
    if suffix == ".tomorrow":
        assert result.verdict == "unknown_tool"
    else:
        assert (result, result.repairs) == (Result(calls=OSLO), ["tool_name"])


def test_muse_spark_s_commentary_is_content():
    served = served_by(fitting("muse_spark"))
    tokens = served.words.encode(f" to=commentary<|message|>Wait.{NEXT}{MUSE_CALL}<|eot|>")
    assert served.read(tokens) == Result("", "Wait.", OSLO)


INKLING_CALL = (
    '<|content_invoke_tool_json|>{"name":"get_weather","args":{"city":"Oslo"}}<|end_message|>'
)


@pytest.mark.parametrize(
    ("name", "turn", "invented", "meant"),
    [
        ("muse", " to=user<|message|>Cold.", "<|eom|><|start|>user<|message|>Why?", "Cold."),
        ("muse", " to=user<|message|>Cold.", "<|start|>user<|message|>Why?", "Cold."),
        ("muse", f" {MUSE_CALL}", f"<|eom|><|start|>tool get_weather<|message|>3{NEXT}", ""),
    ],
)
def test_an_invented_turn_ends_the_model_s_own(name, turn, invented, meant):
    result = read(name, turn + invented)
    assert result == Result("", meant, [] if meant else OSLO)
    assert result.repairs == ["invented_message"]


@pytest.mark.parametrize("name", ["inkling", "inkling_2"])
def test_inkling_may_write_its_own_header(name):
    thought = "<|message_model|><|content_thinking|>Hm.<|end_message|><|message_model|>"
    assert read(name, f"{thought}<|content_text|>Cold.<|end_message|>") == Result("Hm.", "Cold.")
    assert read(name, f"<|message_model|>get_weather{INKLING_CALL}") == Result(calls=OSLO)


@pytest.mark.parametrize(
    "text",
    [
        f"<|content_text|>Wait. get_weather{INKLING_CALL}",
        "<|content_thinking|>Then <|content_text|> follows.<|end_message|>",
        "get_weather" + INKLING_CALL.replace('"Oslo"', "&quot;Oslo&quot;"),
    ],
    ids=["a name in the answer", "a mention", "entities for quotes"],
)
def test_what_has_two_readings_in_inkling_is_refused(text):
    assert read("inkling", text).verdict == MALFORMED


@pytest.mark.parametrize("name", ["minimax_m2", "minimax_m3", "hunyuan", "laguna", "mistral"])
def test_a_call_may_follow_reasoning_that_is_never_closed(name):
    text = "Hm." + family(name).format.write_calls(OSLO)
    assert read(name, text, in_reasoning=True) == Result("Hm.", "", OSLO)


def test_in_minimax_m3_text_that_looks_like_json_is_a_string():
    call = ("put", {"top": "[1]", "nested": {"a": "{}", "b": [1]}})
    text = family("minimax_m3").format.write_calls([call])
    assert read("minimax_m3", text, [tool("put", top={}, nested={})]).calls == [call]


def test_lfm_may_write_tuples_keywords_and_raw_newlines():
    tools = [tool("send", **{"from": STRING, "to": {"type": "array"}})]
    text = "<|tool_call_start|>[send(from='a\nb', to=(1, 'c'))]<|tool_call_end|>"
    assert read("lfm2", text, tools).calls == [("send", {"from": "a\nb", "to": [1, "c"]})]


@pytest.mark.parametrize(
    ("name", "written"),
    [("lfm2_2_5", r"""'it\'s "\\d"\n'"""), ("lfm2_2_5_vl_v2", r'''"it's \"\\d\"\n"''')],
)
def test_a_string_is_escaped_for_a_template_of_lfm_s_that_does_not(name, written):
    served = served_by(fitting(name))
    assert f"get_weather(city={written})" in prompt(served, loop({"city": 'it\'s "\\d"\n'}))
    assert (served.prompts.omissions, family("lfm2").prompts.omissions) == ((Omission.ESCAPES,), ())


def test_lfm_s_calls_are_written_for_a_template_that_shows_none():
    source = template("llama.cpp:LFM2.5-Instruct") + "{# <|tool_call_start|><|tool_call_end|> #}"
    served, call = served_by(fitting("", source)), family("lfm2").format.write_calls(OSLO)
    assert call in prompt(served, loop(OSLO[0][1]))
    assert served.read(served.words.encode(f"{call}<|im_end|>")).calls == OSLO


def test_a_template_may_slice_a_marker_off_by_its_length():
    served = served_by(fitting("lfm2_2_5_v5"))
    text = prompt(served, loop({}, "Hm."))
    assert "assistant\n<think>Hm.</think><|tool_call_start|>" in text and not seal.is_torn(text)
    assert served.format.reasoning.open == "<think>"


def test_a_template_that_cuts_a_marker_in_another_way_is_refused():
    source = template("lfm2_2_5_v5").replace("content[7:]", "content[3 + 4:]")
    with pytest.raises(ValueError, match="cuts a marker apart"):
        fitting("", source).choose()


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("kimi_k3", {"low": "effort=low", "medium": "effort=high", "max": "effort=max"}),
        ("inkling", {"minimal": "level: 0.1<", "medium": "level: 0.7<", "xhigh": "level: 0.99<"}),
        ("hunyuan", {"minimal": "effort:low", "medium": "effort:high", "max": "effort:high"}),
        ("mistral", {"low": '"reasoning_effort": "high"', "max": '"reasoning_effort": "high"'}),
        ("qwen3_8", {"minimal": "effort is set to low", "max": "effort is set to xhigh"}),
    ],
)
def test_each_effort_becomes_the_nearest_that_the_template_takes(name, shown):
    served = served_by(fitting(name)) if name == "qwen3_8" else family(name)
    assert all(text in prompt(served, effort=effort) for effort, text in shown.items())


@pytest.mark.parametrize(
    ("settings", "mode", "position"),
    [
        ({}, "adaptive", Position.START),
        ({"thinking": True}, "enabled", Position.REASONING),
        ({"template_options": {"thinking_mode": "disabled"}}, "disabled", Position.ANSWER),
    ],
)
def test_minimax_m3_has_three_modes_and_a_prompt_that_mentions_its_tags(settings, mode, position):
    served = family("minimax_m3")
    written = served.prompts.write(Conversation([QUESTION], **settings))
    text = served.words.decode(written.tokens)
    assert f"thinking mode: {mode}" in text and "<mm:think></mm:think> tags" in text
    assert written.position is position


@pytest.mark.parametrize("name", ["minimax_m2", "minimax_m3", "mistral", "mistral_nemo", "muse"])
def test_a_result_with_no_call_before_it_is_shown(name):
    orphan = Message("tool", "sunny-result", call_id="x")
    for history in ([QUESTION, orphan], [QUESTION, Message("assistant", "Hm."), orphan], [orphan]):
        assert "sunny-result" in prompt(family(name), history)


@pytest.mark.parametrize("name", ["mistral", "mistral_nemo", "mistral_small", "ministral"])
def test_mistral_takes_short_ids_and_empty_messages(name):
    history = [*loop({"city": "Oslo"}), Message("assistant"), Message("user"), QUESTION]
    assert '{"city": "Oslo"}' in prompt(family(name), history)


@pytest.mark.parametrize("name", ["muse", "inkling", "kimi_k3"])
def test_past_arguments_that_are_no_object_are_shown(name):
    assert "fjord" in prompt(family(name), loop(["fjord"]))


@pytest.mark.parametrize(
    ("settings", "effort"),
    [
        ({}, "high"),
        ({"effort": "minimal"}, "low"),
        ({"effort": "max"}, "xhigh"),
        ({"effort": "none"}, "off"),
        ({"thinking": False, "effort": "low"}, "off"),
    ],
)
def test_qwen4_is_given_only_the_efforts_that_it_takes(settings, effort):
    served = served_by(fitting("", QWEN4))
    assert served.format.name == "qwen3_xml"
    text = prompt(served, **settings)
    assert f"set to {effort}." in text and text.endswith("</think>") == (effort == "off")


def test_muse_s_prompt_has_the_date():
    days = {time.strftime("%Y-%m-%d")}
    text = prompt(family("muse"))
    assert any(f"Current date: {day}" in text for day in days | {time.strftime("%Y-%m-%d")})


@pytest.mark.parametrize("suffix", [":6124c78e", ""])
def test_hunyuan_s_markers_may_have_any_suffix(suffix):
    source = template("llama.cpp:tencent-Hy3")
    served = served_by(fitting("", source.replace(":opensource", suffix), suffix=suffix))
    assert served.format.reasoning.close == f"</think{suffix}>"
    assert served.read(served.turn("Hm.", calls=OSLO)) == Result("Hm.", "", OSLO)


def test_nemotron_nano_is_derived_from_turns_that_are_not_the_last():
    served = served_by(fitting("llama.cpp:NVIDIA-Nemotron-Nano-v2"))
    assert served.read(served.turn("Hm.", "Wait.", OSLO)) == Result("Hm.", "Wait.", OSLO)


def test_apriel_s_reasoning_is_opened_by_a_sentence_in_the_prompt():
    served = served_by(fitting("llama.cpp:Apriel-1.6-15b-Thinker-fixed"))
    assert served.prompts.write(Conversation([QUESTION])).position is Position.REASONING
    tokens = served.words.encode("Hm.\n[BEGIN FINAL RESPONSE]\nCold.\n<|end|></s>")
    result = served.read(tokens, in_reasoning=True)
    assert (result.reasoning, result.content.strip()) == ("Hm.", "Cold.")


def test_calls_are_written_for_a_template_that_drops_those_beside_text():
    history = loop({"city": "Oslo"})
    history[1] = history[1]._replace(content="Wait.")
    text = prompt(served_by(fitting("llama.cpp:llama-cpp-deepseek-r1")), history)
    assert "Wait." in text and '{"city": "Oslo"}' in text
