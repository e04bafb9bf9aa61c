"""Reasoning that repeats itself is ended at one exact token, and nothing else is taken for it."""

import json
import random
import sysconfig
from pathlib import Path

import pytest

from gateway.inspector.page import page_of
from gateway.inspector.view import view_of
from gateway.tapes.playback import open_tape, play
from gateway.turn import loops
from gateway.turn.loops import LoopFinder, Repetition, last_repetition
from tests.gateway.inspector.test_inspector import printed
from tests.gateway.turn.test_continuation import RECOVER, answers_when_closed, ask, goes_on_with
from tests.support.checkpoints import folder, vocabulary
from tests.support.nursery import Forked
from tests.support.scripted import Script
from tests.support.service import Reply, wait_until
from tests.support.turns import WEATHER, calls_text, opener, turn

CYCLE = "I had better check the tide once more. "


def first_loop(tokens, least=2048):
    """How many tokens there are when the finder, asked only when it is due, first finds a loop."""
    finder, seen = LoopFinder(least), []
    while finder.due <= len(tokens):
        seen += tokens[len(seen) : finder.due]
        if finder.is_loop(seen):
            return len(seen)
    return None


def by_definition(tokens, least):
    for end in range(least, len(tokens) + 1):
        for block in range(1, end // 4 + 1):
            start = end - max(least, 4 * block)
            if tokens[start : end - block] == tokens[start + block : end]:
                return end
    return None


def test_the_finder_agrees_with_the_definition_on_runs_within_runs():
    chance, found = random.Random(1), 0

    def piece(depth):
        if not depth:
            return chance.choices(range(3), k=chance.randint(1, 3))
        return (piece(depth - 1) + piece(chance.randrange(depth))) * chance.randint(1, 4)

    for _ in range(400):
        tokens = (piece(2) + piece(3))[:200]
        least = chance.choice([1, 5, 16, 40, 64])
        expected = by_definition(tokens, least)
        assert first_loop(tokens, least) == expected, (tokens, least)
        found += expected is not None
    assert 100 < found < 380


@pytest.mark.parametrize("size", [1, 2, 7, 511, 512, 513, 1024, 1025, 2000, loops.LONGEST_BLOCK])
def test_a_block_of_any_size_is_found_at_the_token_that_makes_it_a_loop(size):
    lead = list(range(10, 787))
    for block in (
        [*range(1000, 1000 + size)],
        [0] * min(size - 1, 1999) + [1] * max(size - 1999, 1),
    ):
        if block.count(1) < 2048:
            assert first_loop(lead + block * (9000 // size + 5)) == len(lead) + max(2048, 4 * size)
    assert last_repetition(lead + [*range(1000, 1000 + size)] * 5) == Repetition(size, 5 * size)


def test_the_work_for_a_token_does_not_grow_with_the_turn():
    class Counted(list):
        read = 0

        def __getitem__(self, where):
            part = super().__getitem__(where)
            Counted.read += len(part) if isinstance(where, slice) else 1
            return part

    # Always one token short of a loop, which is the most that the finder can be made to read.
    tokens = [token for n in range(1, 60) for token in [0] * 2047 + [n]]
    finder, seen = LoopFinder(2048), Counted()
    while finder.due <= len(tokens):
        seen += tokens[len(seen) : finder.due]
        assert not finder.is_loop(seen)
    assert Counted.read < 40 * len(tokens)


def test_the_standard_librarys_tables_are_no_loops():
    """`python -m benchmarks.loops` reads every file of it."""
    library = Path(sysconfig.get_path("stdlib"))
    for name in ["encodings/cp1252.py", "encodings/cp864.py", "stringprep.py", "html/entities.py"]:
        assert first_loop(vocabulary("qwen3").encode_text((library / name).read_text())) is None


@pytest.mark.parametrize("row", ["| {} | 0 | 0 | unchanged |\n", "{}," + "0," * 400 + "\n", "{} "])
def test_a_long_table_whose_rows_differ_is_no_loop(row):
    table = "".join(row.format(n) for n in range(30_000 // len(row)))
    assert first_loop(vocabulary("qwen3").encode_text(table)) is None


def looping(format, cycle=CYCLE):
    words = vocabulary(format)
    return words.encode(opener(format) + "First the facts.") + words.encode(cycle) * 2100


@pytest.mark.parametrize("format", ["harmony", "qwen3", "deepseek_v4"])
def test_a_loop_is_an_error_at_one_token_in_any_bursts(gateway, scripted, format):
    tokens, replies = looping(format)[:4000], []
    for burst in ([7, 1, 30], 9999):
        scripted.play(Script(tokens, burst))
        replies.append(ask(gateway(format)))
        assert len(scripted.requests) == 1
    assert replies[0] == replies[1]
    assert (replies[0].verdict, replies[0].error["retryable"]) == ("reasoning_loop", True)
    sent = vocabulary(format).decode(tokens[: first_loop(tokens)])
    assert opener(format) + replies[0].reasoning == sent


@pytest.mark.parametrize("policy", [{}, {"on_truncation": "length"}])
def test_recovery_closes_a_loop(gateway, scripted, policy):
    service = gateway("qwen3")
    before = service.metric("burstgate_loops_total")
    answers_when_closed(scripted, "qwen3", Script(looping("qwen3"), 64))
    reply = ask(service, burstgate={"recover": 1} | policy)
    assert (reply.content, reply.verdict) == ("Dry.", "stop")
    wait_until(lambda: service.metric("burstgate_loops_total") == before + 1)


def test_a_loop_can_be_a_plain_length_and_is_let_be_under_ignore_eos(gateway, scripted):
    scripted.play(Script(looping("qwen3"), 64))
    cut = ask(gateway("qwen3"), burstgate={"on_truncation": "length"})
    assert (cut.verdict, cut.usage.completion_tokens) == ("length", first_loop(looping("qwen3")))
    assert ask(gateway("qwen3"), ignore_eos=True, max_tokens=3000).usage.completion_tokens == 3000


def test_an_answer_or_a_call_may_repeat_itself(gateway, scripted):
    call = ("write_file", {"path": "zeros", "text": "0 " * 1500})
    scripted.play(Script(turn("qwen3", "Go.", "la " * 2500 + "la.", [call]), 64))
    assert ask(gateway("qwen3")) == Reply("Go.", "la " * 2500 + "la.", [call], "tool_calls")


def test_a_loop_is_found_across_a_failover(gateway, scripted):
    tokens = looping("qwen3")[:4000]
    scripted.play(Script(tokens, 64))
    expected = ask(gateway("qwen3"))
    goes_on_with(scripted, Script(tokens[:1500], 64, "error"), tokens)
    assert ask(gateway("qwen3")) == expected


def test_a_loop_of_whole_messages_or_of_broken_characters_is_one(gateway, scripted):
    again = "Hm.<|end|><|start|>assistant<|channel|>analysis<|message|>"
    half = vocabulary("harmony").encode("🪼")[:1]
    for tokens in (looping("harmony", again), looping("harmony", "") + half * 3000):
        scripted.play(Script(tokens, 64))
        assert ask(gateway("harmony")).verdict == "reasoning_loop"


@pytest.mark.parametrize("empty", ["<|channel>thought\n<channel|>", "thought\n<channel|>"])
def test_a_loop_of_empty_thoughts_is_one(gateway, scripted, empty):
    looping = Script(vocabulary("gemma4").encode(empty * 1000), 64)
    scripted.play(looping)
    assert ask(gateway("gemma4")) == Reply(verdict="reasoning_loop")
    answers_when_closed(scripted, "gemma4", looping)
    assert ask(gateway("gemma4"), **RECOVER) == Reply("", "Dry.", [], "stop")


@pytest.mark.parametrize("policy", ["error", "length"])
def test_an_answer_is_cut_once_it_has_repeated_four_times_as_long(gateway, scripted, policy):
    scripted.play(Script(turn("qwen3", "Go.", "la " * 20_000), 64))
    reply = ask(gateway("qwen3"), burstgate={"on_truncation": policy})
    assert reply.verdict == {"error": "output_loop", "length": "length"}[policy]
    assert reply.content.count("la") == 4 * 2048 + 1


def test_a_loop_after_a_call_does_not_deliver_that_call(gateway, scripted):
    words = vocabulary("qwen3")
    tokens = words.encode(calls_text("qwen3", [WEATHER])) + looping("qwen3")
    scripted.play(Script(tokens, 64))
    reply = ask(gateway("qwen3"))
    assert (reply.verdict, reply.calls) == ("reasoning_loop", [])


def test_a_tape_ends_where_the_loop_did_and_the_inspector_marks_it(scripted, tmp_path):
    flags = ("--engine", f"vllm={scripted.url}", "--loop-tokens", 60, "--record", tmp_path)
    with Forked("serve", folder("qwen3"), *flags) as service:
        for body in ({}, RECOVER):
            answers_when_closed(scripted, "qwen3", Script(looping("qwen3"), 500))
            reply = ask(service, **body)
            [path] = wait_until(lambda: [*tmp_path.glob("*.jsonl")])
            tape = open_tape(path)
            path.unlink()
            read = play(tape).to_json()
            assert (read["reasoning"].strip(), read["verdict"]) == (
                reply.reasoning.strip(),
                reply.verdict,
            )
            view = view_of(tape, "tape")
            assert "Loop     10 tokens, 6 times, from token 6: " in printed(view)
            assert page_of(view).count(' looped"') == 50
        assert json.loads(service.log().splitlines()[-1])["legs"] == ["start", "loop"]
