"""The grammars, run by xgrammar, and their agreement with the parsers."""

import json

import pytest

from parsers.conversation import Requirements
from parsers.position import Position
from parsers.registry import stop_tokens, turn_grammar
from tests.parsers.folding import PLAIN, Spelled, encode, events_of, result_of, syntax, vocabulary
from tests.parsers.grammar.matching import DEGREES, FREE, RING, SURVEY, allows, start
from tests.support.checkpoints import FORMATS
from tests.support.turns import TOOLS, WEATHER, WRITE, answer, closer, opener, stop, tool

every_format = pytest.mark.parametrize("format", [*FORMATS, PLAIN])


def fits(format, requirements, content="", calls=()):
    name = syntax(format)
    output = opener(name) + "Hm." + closer(name) + answer(name, content, calls)
    return allows(format, requirements, start(format), encode(format, output))


@every_format
def test_a_turn_ends_in_content_or_in_calls_that_fit_their_schemas(format):
    requirements, name = Requirements(TOOLS), syntax(format)
    assert fits(format, requirements, "<b>Rain</b> 🦦")
    assert fits(format, requirements, calls=[WRITE])
    assert fits(format, requirements, "Looking.", [WEATHER])
    assert not fits(format, requirements)
    assert not fits(format, requirements, " \n")
    assert not fits(format, requirements, calls=[("get_tide", WEATHER[1])])
    assert not fits(format, requirements, calls=[("get_weather", {"unit": "celsius"})])
    assert not fits(
        format, requirements, calls=[("get_weather", {"city": "Oslo", "unit": "rankine"})]
    )
    assert not allows(
        format, requirements, start(format), encode(format, opener(name), "Hm.", stop(name))
    )


@every_format
def test_tool_choice_and_parallel_calls_are_enforced(format):
    required, named = Requirements(TOOLS, "required"), Requirements(TOOLS, "required", "write_file")
    assert fits(format, required, calls=[WEATHER]) and not fits(format, required, "Rain.")
    assert fits(format, named, calls=[WRITE]) and not fits(format, named, calls=[WEATHER])
    none, single = Requirements(TOOLS, "none"), Requirements(TOOLS, "required", parallel=False)
    assert fits(format, none, "Rain.") and not fits(format, none, calls=[WEATHER])
    assert fits(format, single, calls=[WRITE]) and not fits(format, single, calls=[WRITE, WRITE])
    assert fits(format, required, calls=[WEATHER, WRITE]) == (format != "harmony")


@every_format
def test_an_answer_schema_allows_json_or_a_call_after_free_reasoning(format):
    requirements = Requirements(TOOLS, answer_schema=DEGREES)
    assert fits(format, requirements, '{\n  "degrees": 4\n}') and fits(
        format, requirements, calls=[WEATHER]
    )
    assert not fits(format, requirements, "Four.") and not fits(
        format, requirements, '{"degrees": "4"}'
    )
    any_object = Requirements(answer_schema={"type": "object"})
    assert fits(format, any_object, '{"a": [1, {}]}') and not fits(format, any_object, "[1]")
    assert not fits(format, any_object, "{" + " " * 200 + "}")


@every_format
def test_references_unions_and_missing_parameters_are_understood(format):
    requirements = Requirements([SURVEY, RING, FREE], "required")
    whole = {"depth": 7, "wet": True, "soil": None, "plot": "B2", "mark": "<x", "layers": ["clay"]}
    for call in [("survey", whole), ("ring", {}), ("free", {}), ("free", {"a": "b", "c": [1]})]:
        assert fits(format, requirements, calls=[call]), call
    for slip in [{"depth": 51}, {"soil": "sand"}, {"plot": "Z"}, {"mark": "five!"}, {"wet": 1}]:
        assert not fits(format, requirements, calls=[("survey", whole | slip)]), slip
    assert not fits(format, requirements, calls=[("ring", {"loud": True})])


@pytest.mark.parametrize("format", ["qwen3", "qwen3_xml", "deepseek_v4"])
def test_a_schema_means_to_the_grammar_what_it_means_to_a_validator(format):
    fetch = tool(
        "fetch",
        url={"type": "string", "pattern": "^https?://"},
        file={"type": "string", "pattern": r"\.py$"},
        note={"type": "string", "pattern": "^.+$"},
        path={"type": "string", "format": "path"},
        size={"type": "integer", "anyOf": [{"maximum": 1}, {"minimum": 5}]},
    )
    either = tool("either", a={"type": "string"}, b={"type": "integer"})
    schema = either["function"]["parameters"]
    schema |= {"required": [], "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    unlisted = tool("unlisted")
    unlisted["function"]["parameters"] = {"type": "object", "required": ["a"]}
    requirements = Requirements([fetch, either, unlisted], "required")

    whole = {"url": "https://a.b/c", "file": "a b.py", "note": "hi", "path": "/a", "size": 7}
    for call in [("fetch", whole), ("either", {"b": 1}), ("unlisted", {"a": 1})]:
        assert fits(format, requirements, calls=[call]), call
    for slip in [{"url": "ftp://a"}, {"size": 3}, {"size": "big"}]:
        assert not fits(format, requirements, calls=[("fetch", whole | slip)]), slip
    for name in ("either", "unlisted"):
        assert not fits(format, requirements, calls=[(name, {})]), name


@pytest.mark.parametrize("format", FORMATS)
def test_markers_are_bound_by_id_and_no_stop_token_is_required(format):
    words, requirements = vocabulary(format), Requirements(TOOLS, "required")
    tokens = encode(format, opener(format), "Hm.", closer(format), answer(format, calls=[WEATHER]))
    for at, token in enumerate(tokens[:-1]):
        if token in words.markers.values():
            spelled = words.encode_text(words.decode([token]))
            assert not allows(
                format, requirements, start(format), tokens[:at] + spelled + tokens[at + 1 :]
            )
    quoting = Spelled(closer(format) + stop(format))
    output = opener(format), quoting, closer(format), answer(format, calls=[WEATHER])
    assert allows(format, requirements, start(format), encode(format, *output))
    for position in Position:
        tag = json.dumps(json.loads(turn_grammar(format, words, Requirements(TOOLS), position)))
        assert not any(f'"token": {token}}}' in tag for token in stop_tokens(format, words))


@every_format
def test_with_thinking_off_the_reasoning_cannot_be_opened(format):
    name = syntax(format)
    block = encode(format, opener(name) or "<think>", "Hm.", closer(name), answer(name, "Rain."))
    assert allows(format, Requirements(), Position.START, block)
    assert not allows(format, Requirements(), Position.ANSWER, block)
    for position in (Position.START, Position.ANSWER):
        assert allows(format, Requirements(), position, encode(format, answer(name, "Rain.")))


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.ring <|constrain|>json",
        "<|channel|>commentary to=functions.ring<|constrain|>json",
        " to=functions.ring<|channel|>commentary <|constrain|>json",
        " to=functions.ring<|channel|>commentary json",
    ],
)
def test_harmony_allows_each_published_call_header_with_either_stop_token(header):
    for end in ("<|call|>", "<|return|>"):
        tokens = encode("harmony", f"{header}<|message|>{{}}{end}")
        assert allows("harmony", Requirements([RING], "required"), Position.START, tokens)
        result = result_of(events_of("harmony", tokens, tools=[RING]), Requirements([RING]))
        assert (result.calls, result.repairs) == ([("ring", {})], [])


def test_qwen_xml_allows_the_python_spellings_that_its_template_writes():
    call = ("survey", {"depth": 1, "wet": "True", "soil": "clay"})
    assert fits("qwen3_xml", Requirements([SURVEY, RING, FREE], "required"), calls=[call])


@pytest.mark.parametrize("format", ["glm", "gemma4"])
def test_a_free_string_may_begin_as_a_listed_one_does(format):
    either = tool("say", text={"anyOf": [{"enum": ["hello there"]}, {"type": "string"}]})
    for text in ("hello there", "hello you", "hello there now"):
        assert fits(format, Requirements([either]), calls=[("say", {"text": text})]), text


def test_qwen_xml_allows_a_document_that_closes_a_parameter_of_its_own():
    def allowed(text):
        return fits("qwen3_xml", Requirements(TOOLS), calls=[("write_file", {"path": text})])

    assert allowed('<parameter name="a">\n1\n</parameter>\n<b>2</b>')
    assert not allowed("1\n</parameter>\n<b>2</b>")
