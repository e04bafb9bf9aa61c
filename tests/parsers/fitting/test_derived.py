"""A format that is derived from a template is read, enforced and prompted like a built-in one."""

import json

import pytest
import xgrammar

from parsers import ChatCodec
from parsers.checkpoint import ChatCheckpoint
from parsers.conversation import Conversation, Message, PastCall, Requirements
from parsers.position import Position
from parsers.registry import close_reasoning, stop_tokens, turn_gbnf, turn_grammar
from tests.parsers import derived_slips
from tests.parsers.fitting.families import TEMPLATES, family
from tests.parsers.folding import Result
from tests.parsers.grammar.matching import compiler_for
from tests.support.turns import TOOLS, WEATHER, WRITE, tool

every_family = pytest.mark.parametrize("name", TEMPLATES)
PLAN = tool(
    "plan",
    steps={"type": "array", "items": {"type": "object", "properties": {"id": {"type": "string"}}}},
    days={"type": "integer"},
    urgent={"type": "boolean"},
    tags={"type": "array", "items": {"type": "string"}},
)
NESTED = ("plan", {"steps": [{"id": "7"}, {"id": "b"}], "days": 3, "urgent": True, "tags": []})
QUESTION = Message("user", "Is it cold?")


def calls_for(served):
    return [WEATHER, WRITE, NESTED] if served.format.calls.parallel else [WRITE]


@every_family
def test_well_formed_turns_are_read_with_no_repair(name):
    served, tools = family(name), [*TOOLS, PLAN]
    assert served.read(served.turn("Hm.", "It is <b>cold</b>.")) == Result(
        "Hm.", "It is <b>cold</b>."
    )
    content, calls = "Wait." * served.format.calls.has_opener, calls_for(served)
    result = served.read(served.turn("Hm.", content, calls), tools)
    assert (result, result.repairs) == (Result("Hm.", content, calls), [])


@every_family
def test_damage_is_never_a_wrong_success(name):
    served = family(name)
    for seed in range(8):
        for turn in derived_slips.damaged_turns(served.format, served.words, seed, 3):
            outcome = derived_slips.outcome(served.format, served.words, turn)
            assert outcome != "wrong", served.words.decode(turn.tokens)
            assert outcome == "right" or turn.damage != "none"


@every_family
def test_the_token_limit_never_releases_markup_or_half_a_call(name):
    served = family(name)
    tokens = served.turn("Hm.", "Wait." * served.format.calls.has_opener, [WEATHER])
    first = len(served.words.encode(served.format.reasoning.open + "Hm."))
    if "</think>" in served.format.reasoning.close and "</think>" not in served.words.markers:
        first += len(served.words.encode(served.format.reasoning.close))  # half of that is text
    for cut in range(first, len(tokens) - 1):
        result = served.read(tokens[:cut], finish="length")
        assert result.reasoning.strip() == "Hm." and result.calls in ([], [WEATHER])
        # Where an opener has no token, half of it is text.
        assert "Wait.".startswith(result.content.strip()) or name in ("llama3", "minicpm5")


@every_family
def test_a_quoted_marker_is_text_in_the_reasoning_the_answer_and_a_value(name):
    served = family(name)
    tokens = [each for each in served.format.markers if each in served.words.markers]
    marker = tokens[-1] if tokens else "<|python_tag|>"
    text = f"Write `{marker}` there."
    assert served.read(served.turn(text, text)) == Result(text, text)
    call = ("write_file", {"path": "a", "text": text})
    assert served.read(served.turn("Hm.", calls=[call])).calls == [call]


@pytest.mark.parametrize("name", ["minimax_m2", "muse", "laguna", "seed", "kimi_k3", "hunyuan"])
def test_a_value_that_holds_its_own_closer_unquoted_has_two_readings(name):
    served = family(name)
    closer = served.format.calls.parameter.partition("{value}")[2].strip()
    call = ("write_file", {"path": f"a{closer} b"})
    assert served.read(served.turn("Hm.", calls=[call])).verdict == "malformed_tool_call"


def allows(served, requirements, position, tokens):
    tag = turn_grammar(served.format, served.words, requirements, position)
    compiler = compiler_for(served.words, stop_tokens(served.format, served.words))
    matcher = xgrammar.GrammarMatcher(compiler.compile_structural_tag(tag))
    return all(map(matcher.accept_token, tokens)) and matcher.is_terminated()


@pytest.mark.parametrize(
    "name", ["mistral_nemo", "minimax_m3", "kimi_k3", "muse", "inkling", "lfm2", "llama3"]
)
def test_the_grammar_allows_a_turn_and_its_rest_from_each_resume_point(name):
    served = family(name)
    free = Requirements([*TOOLS, PLAN])
    tokens = served.turn("Hm.", "Wait." * served.format.calls.has_opener, calls_for(served))
    parser, points = served.parser(free.tools), {}
    for token in tokens[:-1]:
        point = parser.resume_point()
        points[point.position] = point
        parser.feed([token])
    assert len(points) >= 3
    for point in points.values():
        assert allows(served, free, point.position, tokens[point.keep :]), point
    assert allows(served, free, Position.START, served.turn("Hm.", "Cold."))
    assert not allows(served, free, Position.START, served.turn("Hm.", calls=[("launch", {})]))
    assert turn_gbnf(served.format, served.words, free, Position.START, ()).text


@every_family
def test_a_budget_closes_the_reasoning(name):
    served = family(name)
    begun = served.words.encode(served.format.reasoning.open + "Hm")
    closing, _ = close_reasoning(served.format, served.words, Position.REASONING)
    tokens = [*begun, *closing, *served.words.encode(served.text("Cold."))]
    assert served.read(tokens) == Result("Hm", "Cold.")


def prompt(name, messages, **settings):
    served = family(name)
    written = served.prompts.write(Conversation(messages, TOOLS, **settings))
    return served.words.decode(written.tokens), written.position


@every_family
def test_a_history_as_agents_send_it_loses_nothing(name):
    calls = [PastCall(f"c{at}", "get_weather", json.dumps({"city": f"city-{at}"})) for at in (0, 1)]
    history = [
        Message("system", "first-rule"),
        Message("user", "first-ask"),
        Message("user", "second-ask"),
        Message("assistant", calls=tuple(calls)),
        *(Message("tool", f"result-{at}", call_id=f"c{at}") for at in (0, 1)),
        Message("system", "second-rule"),
        Message("user", "third-ask"),
    ]
    text, _ = prompt(name, history)
    parts = ["write_file", "city-0", "city-1", *(each.content for each in history)]
    assert [part for part in parts if part not in text] == []


@pytest.mark.parametrize(
    "name",
    [name for name in TEMPLATES if "mistral_" not in name and name not in ("devstral", "llama3")],
)
def test_the_reasoning_of_a_running_tool_loop_is_kept(name):
    call = Message(
        "assistant", reasoning="Look it up.", calls=(PastCall("a", "get_weather", "{}"),)
    )
    text, _ = prompt(name, [QUESTION, call, Message("tool", "3", call_id="a")], thinking=True)
    assert "Look it up." + family(name).format.reasoning.close.rstrip() in text


@pytest.mark.parametrize(
    ("name", "on", "off", "position_off"),
    [
        ("mistral", '"reasoning_effort": "high"', '"reasoning_effort": "none"', Position.START),
        ("minimax_m2", "]~b]ai\n<think>\n", "<think>\n\n</think>\n\n", Position.ANSWER),
        ("minimax_m3", "thinking mode: enabled", "thinking mode: disabled", Position.ANSWER),
        (
            "kimi_k3",
            '"<|sep|><|open|>think<|sep|>',
            '"<|sep|><|open|>response<|sep|>',
            Position.ANSWER,
        ),
        ("muse", "Reasoning strength: high", "Reasoning strength: low", Position.ANSWER),
        ("inkling", "effort level: 0.9<", "effort level: 0<", Position.START),
        ("hunyuan", "reasoning_effort:high", "reasoning_effort:no_think", Position.ANSWER),
        ("laguna", "<assistant><think>", "<assistant></think>", Position.ANSWER),
        ("lfm2", "assistant\n", "assistant\n<think></think>", Position.ANSWER),
    ],
)
def test_thinking_is_switched_as_each_template_wants(name, on, off, position_off):
    assert on in prompt(name, [QUESTION], thinking=True)[0]
    text, position = prompt(name, [QUESTION], thinking=False)
    assert off in text and position is position_off


@pytest.mark.parametrize(
    ("name", "shown"),
    [("kimi_k3", "thinking_effort=low"), ("muse", "strength: low"), ("hunyuan", "effort:low")],
)
def test_an_effort_reaches_the_template_under_its_own_name(name, shown):
    assert shown in prompt(name, [QUESTION], effort="minimal")[0]


@every_family
def test_a_rollout_is_extended_with_what_follows_the_turn_in_a_fresh_prompt(name):
    served = family(name)
    stops = stop_tokens(served.format, served.words)
    codec = ChatCodec(ChatCheckpoint(served.format, served.words, served.prompts, stops))
    ask, again = ({"role": "user", "content": text} for text in ("Cold?", "Sure?"))
    rollout, sampled = codec.render([ask], TOOLS), served.words.encode(served.text("Yes."))
    extended = codec.extend(rollout, sampled, [again]).ids
    fresh = codec.render([ask, {"role": "assistant", "content": "Yes."}, again], TOOLS).ids
    ends = [served.words.decode(ids).rpartition("Yes.")[2] for ids in (extended, fresh)]
    assert ends[0] == ends[1]
