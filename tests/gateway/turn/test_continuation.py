"""Recovery, the thinking budget and failover: a turn goes on, and the client sees one stream."""

import pytest

from tests.support.checkpoints import FORMATS, folder, vocabulary
from tests.support.nursery import Forked
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import Reply
from tests.support.turns import TOOLS, WEATHER, WRITE, answer, closer, stops_in_reasoning, turn

WHY = "🦦🪼🦩 " * 4 + "then count one, two, three, four, five, six, seven, eight, nine, ten."
RECOVER = {"burstgate": {"recover": 1}}
JSON, JSON_OBJECT = '{"a": [1, 2, 3, 4, 5]}', {"response_format": {"type": "json_object"}}


def ask(service, **body):
    return service.chat(thinking=True, **{"tools": TOOLS, **body})


def continued(scripted):
    """The turn's own tokens in the last leg's prompt."""
    first, last = scripted.requests[0]["prompt"], scripted.requests[-1]["prompt"]
    assert last[: len(first)] == first
    return last[len(first) :]


def goes_on_with(scripted, first, tokens):
    """Play `first`, and then a model that continues `tokens` from wherever its prompt stops."""

    def choose(_):
        if len(scripted.requests) == 1:
            return first
        kept = continued(scripted)
        return Script(tokens[len(kept) :] if tokens[: len(kept)] == kept else [])

    scripted.act(choose)


def answers_when_closed(scripted, format, first):
    def choose(prompt):
        if len(scripted.requests) == 1:
            return first
        in_body = vocabulary(format).decode(prompt[-1:]) == "<|message|>"
        return Script(
            vocabulary(format).encode("Dry.<|return|>" if in_body else answer(format, "Dry."))
        )

    scripted.act(choose)


@pytest.mark.parametrize("format", FORMATS)
def test_a_stop_inside_reasoning_is_recovered(gateway, scripted, format):
    tokens = stops_in_reasoning(format, WHY)
    answers_when_closed(scripted, format, Script(tokens))
    reply = ask(gateway(format), max_tokens=1000, **RECOVER)
    assert reply == Reply(WHY, "Dry.", [], "stop")
    kept, second = continued(scripted), scripted.requests[1]
    assert kept[: len(tokens) - 1] == tokens[:-1]
    assert closer(format).strip() in vocabulary(format).decode(kept[len(tokens) - 1 :])
    assert second["structured_outputs"] and second["max_tokens"] == 1000 - len(kept)
    assert reply.usage.completion_tokens > len(kept)


@pytest.mark.parametrize("format", FORMATS)
def test_a_stop_after_closed_reasoning_is_recovered(gateway, scripted, format):
    answers_when_closed(scripted, format, Script(turn(format, WHY)))
    assert ask(gateway(format), **RECOVER) == Reply(WHY, "Dry.", [], "stop")


def test_a_loop_that_the_engine_ends_is_recovered(gateway, scripted):
    looping = Script(stops_in_reasoning("qwen3", WHY)[:-1], end="repetition")
    answers_when_closed(scripted, "qwen3", looping)
    assert ask(gateway("qwen3"), **RECOVER) == Reply(WHY, "Dry.", [], "stop")


def test_text_that_was_held_at_the_stop_is_sent_once(gateway, scripted):
    answers_when_closed(scripted, "deepseek_v4", Script(stops_in_reasoning("deepseek_v4", "a <")))
    assert ask(gateway("deepseek_v4"), **RECOVER) == Reply("a <", "Dry.", [], "stop")


@pytest.mark.parametrize("format", FORMATS)
def test_a_bad_call_is_written_again_under_the_grammar(gateway, scripted, format):
    bad, good = (turn(format, "Go.", calls=[WRITE, last]) for last in [("launch", {}), WEATHER])
    goes_on_with(scripted, Script(bad), good)
    assert ask(gateway(format), **RECOVER) == Reply("Go.", "", [WRITE, WEATHER], "tool_calls")
    kept = vocabulary(format).decode(continued(scripted))
    assert "write_file" in kept and "launch" not in kept
    assert scripted.requests[1]["structured_outputs"]


def test_recovery_gives_up_after_its_tries(gateway, scripted):
    tokens = stops_in_reasoning("qwen3", WHY)
    scripted.play(Script(tokens), Script(tokens[-1:]))
    reply = ask(gateway("qwen3"), burstgate={"recover": 3})
    assert (reply.reasoning, reply.verdict) == (WHY, "reasoning_without_output")
    assert len(scripted.requests) == 4


def test_a_refused_recovery_gives_the_turns_own_error(gateway, scripted):
    scripted.play(Script(stops_in_reasoning("qwen3", WHY)), Script(end="refuse"))
    assert ask(gateway("qwen3"), **RECOVER).verdict == "reasoning_without_output"


@pytest.mark.parametrize("ending", [stops_in_reasoning("qwen3", WHY), turn("qwen3", WHY * 9)])
def test_a_recovery_whose_grammar_is_refused_goes_on_without_it(gateway, scripted, ending):
    refusal = Script(end="refuse", reason="The grammar does not compile.")
    dry = Script(vocabulary("qwen3").encode(answer("qwen3", "Dry.")))
    scripted.play(Script(ending), refusal, dry)
    reply = ask(gateway("qwen3"), max_tokens=200, **RECOVER)
    assert (reply.content, reply.verdict) == ("Dry.", "stop")
    assert not scripted.requests[2].get("structured_outputs")


def test_a_stop_string_after_a_bad_call_does_not_end_its_recovery(gateway, scripted):
    bad = turn("qwen3", "Go.", calls=[("launch", {})])
    bad[-1:-1] = vocabulary("qwen3").encode("\nObservation: none")
    goes_on_with(scripted, Script(bad), turn("qwen3", "Go.", calls=[WEATHER]))
    reply = ask(gateway("qwen3"), stop="Observation:", **RECOVER)
    assert reply == Reply("Go.", "", [WEATHER], "tool_calls")


@pytest.mark.parametrize("end", ["stop", "error"])
def test_eager_deltas_do_not_bar_continuing_a_turn_that_is_not_streamed(gateway, scripted, end):
    bad = turn("qwen3", "Go.", calls=[("launch", {"at": "once, or sooner"})])
    first = Script(bad if end == "stop" else bad[:-4], end=end)
    goes_on_with(scripted, first, turn("qwen3", "Go.", calls=[WEATHER]))
    reply = ask(gateway("qwen3"), stream=False, burstgate={"recover": 1, "tool_deltas": "eager"})
    assert reply == Reply("Go.", "", [WEATHER], "tool_calls")


@pytest.mark.parametrize(("limit", "reserve"), [(200, 50), (4400, 1024)])
def test_recovery_closes_the_reasoning_in_time_for_an_answer(gateway, scripted, limit, reserve):
    counting = " and ".join(map(str, range(1200)))
    answers_when_closed(scripted, "qwen3", Script(turn("qwen3", counting, "Late."), burst=64))
    assert ask(gateway("qwen3"), max_tokens=limit, **RECOVER).content == "Dry."
    assert scripted.requests[1]["max_tokens"] == reserve


@pytest.mark.parametrize("format", FORMATS)
def test_a_budget_cuts_between_characters_and_at_one_token_in_any_bursts(gateway, scripted, format):
    for budget in (5, 6, 7):
        cuts = set()
        for burst in (1, 4, 9999):
            answers_when_closed(scripted, format, Script(turn(format, WHY, "Late."), burst))
            reply = ask(gateway(format), thinking_token_budget=budget)
            assert (reply.content, reply.verdict) == ("Dry.", "stop")
            assert reply.reasoning and WHY.startswith(reply.reasoning)
            assert 0 < reply.usage.completion_tokens_details.reasoning_tokens - budget <= 6
            cuts.add(tuple(continued(scripted)))
        assert len(cuts) == 1


def test_a_budget_of_nothing_closes_open_reasoning_before_the_first_leg(gateway, scripted):
    scripted.play(Script(vocabulary("deepseek_r1").encode(answer("deepseek_r1", "Dry."))))
    assert ask(gateway("deepseek_r1"), thinking_token_budget=0) == Reply("", "Dry.", [], "stop")
    assert "</think>" in vocabulary("deepseek_r1").decode(scripted.requests[0]["prompt"][-3:])


def test_a_model_that_reasons_again_after_its_budget_is_put_under_a_grammar(gateway, scripted):
    again = Script(turn("harmony", WHY, "Late."))
    scripted.play(again, again, Script(vocabulary("harmony").encode(answer("harmony", "Dry."))))
    assert ask(gateway("harmony"), thinking_token_budget=5).content == "Dry."
    assert [bool(leg.get("structured_outputs")) for leg in scripted.requests] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_an_engine_lost_at_any_token_leaves_no_gap_and_no_repeat(gateway, scripted, format, choice):
    calls = [("get_weather", {"city": "🦦"}), ("write_file", {"path": "a"})]
    tokens = turn(format, "Hm 🪼 <", "Well 🦩.", calls)
    for cut in range(len(tokens) - 1):
        goes_on_with(scripted, Script(tokens[:cut], burst=7, end="error"), tokens)
        reply = ask(gateway(format), tool_choice=choice)
        assert reply == Reply("Hm 🪼 <", "Well 🦩.", calls, "tool_calls"), cut
        assert reply.usage.completion_tokens == len(tokens)
        assert bool(scripted.requests[1].get("structured_outputs")) == (choice == "required")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("body", [{"thinking_token_budget": 9}, RECOVER], ids=["budget", "recover"])
def test_an_engine_lost_just_after_a_closing_keeps_that_closing(gateway, scripted, format, body):
    first, words = Script(stops_in_reasoning(format, WHY)), vocabulary(format)
    rest = words.encode(answer(format, calls=[WEATHER]))
    scripted.play(first, Script(rest))
    expected, tokens = ask(gateway(format), **body), [*continued(scripted), *rest]
    assert expected.calls == [WEATHER]
    for cut in range(4):

        def choose(_, cut=cut):
            legs = [first, Script(rest[:cut], end="error")][len(scripted.requests) - 1 :]
            return legs[0] if legs else Script(tokens[len(continued(scripted)) :])

        scripted.act(choose)
        reply = ask(gateway(format), **body)
        assert (reply, reply.usage, len(scripted.requests)) == (expected, expected.usage, 3)


@pytest.mark.parametrize("stop", [[], ["then STOP", "ten.!"]], ids=["plain", "near stops"])
def test_logprobs_spell_the_content_across_a_failover(gateway, scripted, stop):
    tokens = turn("qwen3", "Hm.", WHY)
    for cut in range(8, 16):
        goes_on_with(scripted, Script(tokens[:cut], end="error"), tokens)
        (choice,) = gateway("qwen3").post(logprobs=True, stop=stop).json()["choices"]
        spelled = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
        assert spelled.decode(errors="replace") == choice["message"]["content"] == WHY


@pytest.mark.parametrize("fault", ["drop", "abort", "eof", "garbage", "hang"])
def test_every_way_of_losing_an_engine_fails_over(gateway, scripted, fault):
    tokens = turn("qwen3", WHY, "Dry.")
    goes_on_with(scripted, Script(tokens[:9], end=fault), tokens)
    service = gateway("qwen3", "--heartbeat", "0.1", "--stall-timeout", "1")
    assert ask(service) == Reply(WHY, "Dry.", [], "stop")


def test_failover_is_tried_twice(gateway, scripted):
    scripted.play(Script(turn("qwen3", WHY)[:3], end="error"), Script(end="error"))
    assert (ask(gateway("qwen3")).verdict, len(scripted.requests)) == ("engine_failed", 3)


@pytest.fixture(scope="module")
def hosted():
    """A gateway, and behind it a scripted engine that passes for the hosted one."""
    with ScriptedEngine() as engine:
        engine.owner = "burstgate"
        with Forked("serve", folder("qwen3"), "--engine", f"vllm={engine.url}") as service:
            yield service, engine


@pytest.mark.parametrize("format", FORMATS)
def test_a_json_answer_goes_on_without_a_grammar_and_is_checked(gateway, scripted, format):
    for text, verdict in [(JSON, "stop"), (JSON[:-1], "invalid_output")]:
        tokens = turn(format, "Go.", text)
        goes_on_with(scripted, Script(tokens[:-8], end="error"), tokens)
        reply = ask(gateway(format), **JSON_OBJECT)
        assert (reply.content, reply.verdict) == (text, verdict)
        assert "structured_outputs" not in scripted.requests[1]


def test_the_hosted_engine_is_told_how_much_of_a_json_answer_is_written(hosted):
    (service, engine), tokens = hosted, turn("qwen3", "Go.", JSON)
    engine.play(
        Script(tokens[:2], end="error"), Script(tokens[2:-8], end="error"), Script(tokens[-8:])
    )
    assert ask(service, **JSON_OBJECT) == Reply("Go.", JSON, [], "stop")
    _, second, third = (request["structured_outputs"] for request in engine.requests)
    assert third == second | {"already_written": len(tokens[2:-8])}


def test_a_json_answer_that_its_grammar_cannot_resume_goes_on_without_it(hosted):
    (service, engine), tokens = hosted, turn("qwen3", "Go.", JSON)
    refusal = Script(end="refuse", reason="the structural tag does not allow those tokens")
    engine.play(Script(tokens[:-8], end="error"), refusal, Script(tokens[-8:]))
    assert ask(service, **JSON_OBJECT) == Reply("Go.", JSON, [], "stop")
    assert "structured_outputs" not in engine.requests[2]


def test_eager_arguments_that_were_sent_cannot_be_resumed(gateway, scripted):
    tokens = turn("qwen3", "Go.", calls=[WRITE])
    goes_on_with(scripted, Script(tokens[:-8], end="error"), tokens)
    reply = ask(gateway("qwen3"), burstgate={"tool_deltas": "eager"})
    assert (reply.verdict, reply.error["retryable"]) == ("engine_failed", True)
    assert len(scripted.requests) == 1


@pytest.mark.parametrize("status", [429, 503])
def test_an_engine_that_turns_unavailable_in_mid_turn_is_failed_over(gateway, scripted, status):
    tokens = turn("qwen3", WHY, "Dry.")
    goes_on_with(scripted, Script(tokens[:9], end="error", status=status), tokens)
    assert ask(gateway("qwen3")) == Reply(WHY, "Dry.", [], "stop")


def test_cached_tokens_are_those_that_the_first_leg_found(gateway, scripted):
    first = Script(stops_in_reasoning("qwen3", "Hm."), cached=3)
    scripted.play(first, Script(vocabulary("qwen3").encode(answer("qwen3", "Dry.")), cached=9))
    usage = gateway("qwen3").post(**RECOVER).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 3
