"""A call that cannot be read is written again, and the client sees one turn."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from gateway.tapes.playback import open_tape, play
from gateway.turn.rewriting import says_the_same
from tests.gateway.turn.test_continuation import RECOVER, ask, continued, goes_on_with
from tests.parsers.folding import JSON_FORMATS
from tests.parsers.grammar.matching import grammar_allows
from tests.support.checkpoints import FORMATS, folder, vocabulary
from tests.support.nursery import Forked
from tests.support.scripted import Script
from tests.support.service import Reply
from tests.support.turns import TOOLS, WEATHER, WRITE, answer, call_text, tool, turn

QUESTION = [{"role": "user", "content": "Weather?"}]
MALFORMED = "malformed_tool_call"
words = vocabulary("qwen3")


def spoiled(format, calls):
    """A turn whose weather call has a bracket too many before its second key."""
    text = vocabulary(format).decode(turn(format, "Go.", calls=calls))
    return vocabulary(format).encode(re.sub(r"(🦦(?:\"|\n?<[^<>]*>))", r"\1]", text))


def allowed(scripted, format, tokens):
    """Whether the last leg's grammar lets the turn go on to be these tokens."""
    tag = scripted.requests[-1]["structured_outputs"]["structural_tag"]
    return grammar_allows(format, tag, tokens[len(continued(scripted)) :])


@pytest.mark.parametrize("format", FORMATS)
def test_by_default_the_same_tool_is_called_again_under_the_grammar(gateway, scripted, format):
    calls = [WEATHER] if format == "harmony" else [WRITE, WEATHER, WRITE]
    good = turn(format, "Go.", calls=calls)
    goes_on_with(scripted, Script(spoiled(format, calls)), good)
    assert ask(gateway(format)) == Reply("Go.", "", calls, "tool_calls")
    assert allowed(scripted, format, good)
    assert not allowed(scripted, format, turn(format, "Go.", calls=[WRITE] * len(calls)))


@pytest.mark.parametrize(
    ("policy", "legs"),
    [({}, 2), ({"recover": 3}, 4), ({"invalid_calls": "error"}, 1), ({"tool_deltas": "eager"}, 1)],
)
def test_the_error_says_why_once_the_tries_are_used(gateway, scripted, policy, legs):
    bad = spoiled("qwen3", [WEATHER])
    goes_on_with(scripted, Script(bad), bad)
    body = {"messages": QUESTION, "tools": TOOLS, "burstgate": policy, "stream": True}
    text = gateway("qwen3").post(**body).text
    assert "malformed_tool_call" in text and "cannot be read: its arguments are not a JSON" in text
    assert len(scripted.requests) == legs


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        (answer("qwen3", calls=[("launch", '{"a": }')]), "malformed_tool_call"),
        (answer("qwen3", calls=[("launch", {})]), "unknown_tool"),
        (answer("qwen3", "They are:\n<tool_call>\n</tool_call>"), "malformed_tool_call"),
        (answer("qwen3", "<think>\nHm."), "reasoning_without_output"),
    ],
)
def test_nothing_is_written_again_unless_a_declared_tool_was_named(
    gateway, scripted, output, verdict
):
    scripted.play(Script(words.encode(output)))
    assert ask(gateway("qwen3")).verdict == verdict and len(scripted.requests) == 1


@pytest.mark.parametrize("calls", [[], [WRITE]])
def test_a_recovery_forces_no_call_on_a_model_that_named_no_tool(gateway, scripted, calls):
    good = turn("qwen3", "Go.", "" if calls else "None needed.", calls)
    start = good[:-1] if calls else turn("qwen3", "Go.")[:-1]
    goes_on_with(scripted, Script(start + words.encode("<tool_call>\n- no<|im_end|>")), good)
    assert ask(gateway("qwen3"), **RECOVER).calls == calls
    assert allowed(scripted, "qwen3", good)


@pytest.mark.parametrize(("name", "may_write"), [("read_file", False), ("write_files", True)])
def test_an_unknown_tool_is_recovered_only_as_an_answer_or_a_tool_of_nearly_its_name(
    gateway, scripted, name, may_write
):
    apology = turn("qwen3", "Go.", "I have no such tool.")
    goes_on_with(scripted, Script(turn("qwen3", "Go.", calls=[(name, WRITE[1])])), apology)
    assert ask(gateway("qwen3"), **RECOVER).verdict == "stop" and allowed(
        scripted, "qwen3", apology
    )
    assert allowed(scripted, "qwen3", turn("qwen3", "Go.", calls=[WRITE])) == may_write


@pytest.mark.parametrize(
    "again",
    [{"content": "Never mind."}, {"calls": [WRITE]}, {"calls": [("get_weather", {"city": "a "})]}],
    ids=["no call", "another tool", "half the value"],
)
def test_a_rewrite_that_is_not_the_same_call_leaves_the_error(gateway, scripted, again):
    bad = turn("qwen3", "Go.", calls=[("get_weather", '{"city": "a "big" one"}')])
    goes_on_with(scripted, Script(bad), turn("qwen3", "Go.", **again))
    reply = ask(gateway("qwen3"))
    assert (reply.verdict, reply.calls, len(scripted.requests)) == ("malformed_tool_call", [], 2)


def test_a_later_try_is_held_to_the_first_attempt(gateway, scripted):
    def writes(*cities):
        calls = (("get_weather", f'{{"city": "{city}"}}') for city in cities)
        first, *later = (turn("qwen3", "Go.", calls=[call]) for call in calls)
        keep = len(turn("qwen3", "Go.")) - 1
        scripted.play(Script(first), *(Script(each[keep:]) for each in later))
        return ask(gateway("qwen3"), burstgate={"recover": 2})

    assert writes('St "Ives"', 'St "Kew"', r"St \"Kew\"").verdict == "malformed_tool_call"
    assert writes('St "Ives"', "St ", r"St \"Ives\"").calls == [
        ("get_weather", {"city": 'St "Ives"'})
    ]


def test_the_tape_of_a_failed_rewrite_plays_as_the_same_error(scripted, tmp_path):
    other = turn("qwen3", "Go.", calls=[("get_weather", {"city": "Lima"})])
    goes_on_with(scripted, Script(spoiled("qwen3", [WEATHER])), other)
    engine = f"vllm={scripted.url}"
    with Forked("serve", folder("qwen3"), "--engine", engine, "--record", tmp_path) as service:
        assert "not as a valid call with the same values" in service.post(tools=TOOLS).text
    [tape] = map(open_tape, tmp_path.glob("*.jsonl"))
    assert [leg.cause for leg in tape.legs] == ["start", "rewrite", "restore"]
    assert play(tape).verdict.code == tape.verdict == "malformed_tool_call"


@pytest.mark.parametrize(
    ("written", "rewrite"),
    [('{"a": "ls" "b": "c"}', {"a": 'ls" "b": "c'}), ('{"a": [5] "b": "c"}', {"a": 5, "b": "c"})],
)
def test_a_rewrite_may_not_join_two_members_or_flatten_a_list(written, rewrite):
    first = f'<tool_call>\n{{"name": "f", "arguments": {written}}}\n</tool_call>'
    assert not is_same("qwen3", first, rewrite)


def test_a_name_in_which_the_turn_stopped_may_become_a_longer_one(gateway, scripted):
    good = turn("glm", "Go.", calls=[("clean_all", {})])
    cut = vocabulary("glm").encode("Go.</think><tool_call>clean<|observation|>")
    goes_on_with(scripted, Script(cut), good)
    assert ask(gateway("glm"), tools=[tool("clean"), tool("clean_all")]).calls == [
        ("clean_all", {})
    ]
    assert allowed(scripted, "glm", good)


def is_same(format, first, *arguments):
    second = "\n".join(call_text(format, "f", each) for each in arguments)
    calls = [("f", json.dumps(each)) for each in arguments]
    return says_the_same(first, second, calls, quotes=format in JSON_FORMATS)


@pytest.mark.parametrize(
    ("written", "meant", "wrong"),
    [
        ('{"a": "echo "hi""}', {"a": 'echo "hi"'}, [{"a": "echo "}, {"a": 'echo "hi'}]),
        ('{"a": "print("hi")"}', {"a": 'print("hi")'}, [{"a": 'print("hi'}, {"a": "print('hi')"}]),
        ('{"a": "x = """}', {"a": 'x = ""'}, [{"a": "x = "}]),
        ('{"a": "5" tall"}', {"a": '5" tall'}, [{"a": "5"}, {"a": '5" wide'}]),
        ('{"a": "ls /srv/" "b": -2}', {"a": "ls /srv/", "b": -2}, [{"a": "ls /srv", "b": -2}]),
        ('{"a": 1 "b": -2}', {"a": 1, "b": -2}, [{"a": 1, "b": 2}, {"a": -2, "b": 1}, {"a": 1}]),
        ('{"a": "x",, "b": True}', {"a": "x", "b": True}, [{"a": "x", "b": True, "c": 1}]),
        ('{"a": "Oslo, "b": 3}', {"a": "Oslo", "b": 3}, [{"a": "Oslo, ", "b": 3}]),
        ('{"a": {"b": 1} "c": 5}', {"a": {"b": 1}, "c": 5}, [{"a": {"b": 1, "c": 5}}]),
        ('{"a": [[1,2] [3]]}', {"a": [[1, 2], [3]]}, [{"a": [[1], [2, 3]]}]),
        ('{"a": 1}, "b": 2}', {"a": 1, "b": 2}, [{"a": 1, "b": [2]}]),
        ('{"a": 1 "b": [ ]}', {"a": 1, "b": []}, [{"a": 1, "b": {}}]),
        ('{"a": Oslo, "b": 1}', {"a": "Oslo", "b": 1}, [{"a": "Oslo", "b": "1"}]),
        (r"""{"a": "it\'s"}""", {"a": "it's"}, [{"a": "it"}, {"a": "its"}]),
        ('{"a": "12" "b": 1}', {"a": "12", "b": 1}, [{"a": 12, "b": 1}]),
        ('{"a": 12, "b": 1,,}', {"a": 12, "b": 1}, [{"a": "12", "b": 1}]),
        ('{"a": "None" "b": None}', {"a": "None", "b": None}, [{"a": None, "b": None}]),
        ('{"A": 1 "/b": 1}', {"A": 1, "/b": 1}, [{"a": 1, "/b": 1}, {"A": 1, "b": 1}]),
        ('{"a": "<" "b": ">"}', {"a": "<", "b": ">"}, [{"a": ">", "b": "<"}]),
        ('{"a": 1 "args": []}', {"a": 1, "args": []}, [{"a": 1}]),
        ('{"a": "ls}', {"a": "ls"}, [{"a": "ls}}"}, {"a": "ls}"}]),
        ('{"a": "/" "b": "é\\n"}', {"a": "/", "b": "é\n"}, [{"a": "", "b": "é\n"}]),
        ('{"a": "\\u00e9\\n"]', {"a": "é\n"}, [{"a": "é"}, {"a": "é\\n"}, {"a": "É\n"}]),
        ('{"b": [" x" "/y"]}', {"b": [" x", "/y"]}, [{"b": ["x", "/y"]}]),
        (r'{"a": "C:\new\dir"}', {"a": r"C:\new\dir"}, [{"a": "C:\new\\dir"}]),
        (
            r'"{\n \"a\": \"x.html\",\n \"b\": \"<p id=\"en\">\n</p>\"\n}"',
            {"a": "x.html", "b": '<p id="en">\n</p>'},
            [
                {"a": "", "b": "<p>"},
                {"a": "x.html", "b": "<p id="},
                {"a": "x.html", "b": "<p></p>"},
            ],
        ),
    ],
)
def test_a_rewrite_may_correct_the_markup_and_nothing_else(written, meant, wrong):
    first = call_text("qwen3", "f", written)
    assert is_same("qwen3", first, meant) and not is_same("qwen3", first, meant, meant)
    assert [each for each in wrong if is_same("qwen3", first, each)] == []


@pytest.mark.parametrize(
    ("format", "first", "again", "stands"),
    [
        ("qwen3", '{"a": }', {"a": "made up"}, False),
        ("qwen3", '{"a": }', {"a": []}, False),
        ("qwen3", '{"a": <5}', {"a": 5}, False),
        ("qwen3", '{"a": "," "b": 1}', {"a": ":", "b": 1}, False),
        ("qwen3", '{"a": ["x"],, "b": 1}', {"a": '["x"]', "b": 1}, False),
        ("qwen3", '{"a": "" "b": 1}', {"a": "", "b": 1}, False),
        ("qwen3_xml", "<5\n</parameter>", {"a": 5}, False),
        ("qwen3", '{"a": "x", "a": "y"}', {"a": "y"}, False),
        ("qwen3_xml", "<b>x</b>\n</parameter]", {"a": "<b>x</b>"}, True),
        ("qwen3_xml", "ls\n</parameter]", {"a": "ls\n"}, False),
        ("qwen3_xml", "ls\n</parameter]", {"a": "ls"}, True),
        ("qwen3_xml", "ls\n</parameter]", {"a": "ls\n</parameter]\n</function>"}, False),
        ("qwen3_xml", "one\n</parameter>\ntwo\n</parameter>", {"a": "one"}, False),
        ("qwen3_xml", "one\n</parameter>\n</parameter>", {"a": "one"}, False),
        ("qwen3_xml", '"<b>x</b>"\n</parameter>]', {"a": '"<b>x</b>"'}, True),
        ("qwen3_xml", '"<b>x</b>"\n</parameter>]', {"a": "<b>x</b>"}, False),
    ],
)
def test_a_rewrite_that_has_to_choose_or_invent_does_not_stand(format, first, again, stands):
    written = call_text(format, "f", first if format == "qwen3" else {"a": "@"})
    assert is_same(format, written.replace("@\n</parameter>", first), again) == stands


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_that_stopped_early_has_to_go_on_from_what_it_had(format):
    first = call_text(format, "f", {"a": "rm -r /srv/b"}).partition("/b")[0]
    assert is_same(format, first, {"a": "rm -r /srv/build", "b": 1})
    assert not is_same(format, first, {"a": "rm -r /tmp"})
    assert not is_same(format, first, {"a": "rm -r /srv/build", "b": ""})


@pytest.mark.parametrize("format", FORMATS)
def test_a_rewrite_may_correct_several_calls_with_nested_values(format):
    meant = {"b": "🦦", "c": [1, {"d": "2"}]}
    first = re.sub(r"(🦦(?:\"|\n?<[^<>]*>))", r"\1)", call_text(format, "f", meant))
    assert is_same(format, f"{first}\n{first}", meant, meant)
    for other in ({"b": ""}, {"c": [1, {"d": 2}]}, {"c": [[1], {"d": "2"}]}):
        assert not is_same(format, first, meant | other)


@pytest.mark.parametrize(
    ("format", "meant", "markup", "again"),
    [("gemma4", "<b>", '><|"|>', "<b"), ("deepseek_v4", "true\n", "\n</｜DSML｜par", "true")],
)
def test_a_rewrite_may_not_take_a_piece_of_a_value_for_markup(format, meant, markup, again):
    first = call_text(format, "f", {"a": meant}).replace(markup, markup[0])
    assert not is_same(format, first, {"a": again})


def test_a_rewrite_may_not_drop_the_text_after_a_call(gateway, scripted):
    bad = spoiled("qwen3", [WEATHER])[:-1] + words.encode("\nNo wait, I must not.<|im_end|>")
    goes_on_with(scripted, Script(bad), turn("qwen3", "Go.", calls=[WEATHER]))
    assert ask(gateway("qwen3")).verdict == "malformed_tool_call"


def test_a_rewrite_may_not_take_the_closing_braces_into_its_string():
    assert not is_same(
        "qwen3", '<tool_call>\n{"name": "f", "arguments": {"a": "ls}}', {"a": "ls}}"}
    )


def test_a_rewrite_may_not_leave_a_later_call_out():
    first = call_text("qwen3", "f", '{"a": 1,,}') + call_text("qwen3", "f", {"a": 2})
    assert is_same("qwen3", first, {"a": 1}, {"a": 2}) and not is_same("qwen3", first, {"a": 1})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": QUESTION, "tools": TOOLS}),
        (
            "responses",
            {"input": "Weather?", "tools": [{"type": "function", **TOOLS[0]["function"]}]},
        ),
        (
            "messages",
            {
                "messages": QUESTION,
                "max_tokens": 999,
                "tools": [{"name": "get_weather", "input_schema": {"type": "object"}}],
            },
        ),
    ],
)
def test_every_api_reports_a_rewrite_unasked_and_a_plain_turn_if_asked(
    gateway, scripted, route, body, stream
):
    def text(first, **more):
        goes_on_with(scripted, Script(first), good)
        response = gateway("qwen3").http.post(
            f"/v1/{route}", json={**body, **more, "stream": stream}
        )
        return response.raise_for_status().text

    good, report = (
        turn("qwen3", "Go.", calls=[WEATHER]),
        '"burstgate":{"legs":["start"%s],"repairs":[]}',
    )
    assert text(spoiled("qwen3", [WEATHER])).count(report % ',"rewrite"') == 1
    assert report % "" in text(good, burstgate={"report": True})
    assert '"legs"' not in text(good)


def test_a_call_that_breaks_a_loose_schema_is_delivered_named_and_counted(gateway, scripted):
    service = gateway("qwen3")
    scripted.play(Script(turn("qwen3", "Go.", calls=[("get_weather", {"unit": "kelvin"}), WRITE])))
    [choice] = service.post(tools=TOOLS).json()["choices"]
    assert len(choice["message"]["tool_calls"]) == 2 and len(scripted.requests) == 1
    assert choice["burstgate"]["off_schema"] == ["get_weather"]


@pytest.mark.parametrize("format", ["qwen3", "harmony", "deepseek_v4"])
def test_a_json_answer_is_tried_again_if_none_of_it_was_sent(gateway, scripted, format):
    bad, good = turn(format, "Go.", '{"a": 1'), turn(format, "Go.", '{"a": 2}')
    asked = {"tools": None, "response_format": {"type": "json_object"}, **RECOVER}
    goes_on_with(scripted, Script(bad), good)
    assert ask(gateway(format), stream=False, **asked) == Reply("Go.", '{"a": 2}', [], "stop")
    assert allowed(scripted, format, good)
    goes_on_with(scripted, Script(bad), good)
    assert ask(gateway(format), **asked).verdict == "invalid_output"


@pytest.mark.parametrize(
    ("lead", "choice", "verdict"),
    [("", "none", "invalid_output"), ("So:\n", "none", MALFORMED), ("So:\n", "auto", MALFORMED)],
)
def test_a_bare_call_is_never_the_answer_and_a_recovery_takes_it_back(
    gateway, scripted, lead, choice, verdict
):
    bare = lead + json.dumps({"name": WEATHER[0], "arguments": WEATHER[1]})
    bad, good = turn("qwen3", "Go.", bare), turn("qwen3", "Go.", "It is dry.")
    goes_on_with(scripted, Script(bad), good)
    assert ask(gateway("qwen3"), tool_choice=choice).verdict == verdict
    goes_on_with(scripted, Script(bad), good)
    reply = ask(gateway("qwen3"), stream=False, tool_choice=choice, **RECOVER)
    assert reply == Reply("Go.", "It is dry.", [], "stop")


@pytest.mark.parametrize("place", ["reasoning", "content", "value"])
def test_the_model_goes_on_after_a_stop_token_that_it_quotes(gateway, scripted, place):
    text = "It ends with `<|im_end|>`, always."
    call = ("write_file", {"path": text})
    expected = {
        "reasoning": Reply(text, "Yes.", [], "stop"),
        "content": Reply("Go.", text, [], "stop"),
        "value": Reply("Go.", "", [call], "tool_calls"),
    }[place]
    tokens = turn("qwen3", expected.reasoning, expected.content, expected.calls)
    at = tokens.index(tokens[-1]) + 1
    scripted.play(Script(tokens[:at]), Script(tokens[at:]))
    assert ask(gateway("qwen3")) == expected
    assert continued(scripted) == tokens[: at - 1] + words.encode_text("<|im_end|>")


@pytest.mark.parametrize(
    ("ending", "legs"),
    [
        ("Run `ls`", 1),
        ("```\nls\n```", 1),
        ("Run `f()`", 1),
        ("a ` b `", 1),
        ("` `", 1),
        ("\nUse `", 5),
    ],
)
def test_only_an_opening_backtick_quotes_a_stop_and_only_a_few_times(
    gateway, scripted, ending, legs
):
    scripted.play(Script(words.encode(f"So. {ending}<|im_end|>".replace(". ```", ".\n```"))))
    assert ask(gateway("qwen3")).verdict == "stop" and len(scripted.requests) == legs


@pytest.mark.parametrize("burst", [1, 10_000])
@pytest.mark.parametrize(("copies", "verdict"), [(16, "tool_calls"), (17, "output_loop")])
def test_more_than_sixteen_identical_calls_are_a_loop(gateway, scripted, burst, copies, verdict):
    scripted.play(Script(turn("qwen3", "Go.", calls=[WEATHER] * copies + [WRITE]), burst))
    assert ask(gateway("qwen3")).verdict == verdict


@pytest.mark.parametrize(
    ("name", "stands"),
    [
        ("granite-lost-quote", True),
        ("granite-path-is-emptied", False),
        ("granite-path-changes", False),
        ("granite-text-changes", False),
        ("smollm3-regex-changes", False),
        ("granite-one-call-becomes-three", False),
    ],
)
def test_real_rewrites_stand_only_with_the_same_values(name, stands):
    """These tapes were recorded with no comparison, so each ends in a well-formed rewrite."""
    tape = open_tape(Path(__file__).parents[2] / f"tapes/rewrites/{name}.jsonl")
    attempts = (replace(tape, legs=tape.legs[:1]).tokens()[:-1], tape.tokens())
    first, second = (b"".join(map(tape.pieces.get, each)).decode() for each in attempts)
    calls = [(call.name, call.arguments) for call in play(tape).verdict.calls]
    assert calls and says_the_same(first, second, calls, quotes=True) == stands
