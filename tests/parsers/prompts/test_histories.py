"""Every history that agents send, in every format and with every maker's template."""

import itertools
import random
import re
from collections import Counter

import pytest

from parsers.conversation import Conversation, Message
from parsers.position import Position
from parsers.prompts.seal import BOOKMARK
from tests.parsers.folding import JSON_FORMATS
from tests.parsers.prompts.samples import (
    CHAT,
    KINDS,
    LONG_LOOP,
    ONE_ROUND,
    QUESTION,
    assistant,
    call,
    format_of,
    result,
    system,
    text,
    user,
    vocabulary_of,
    writer,
)
from tests.support.turns import TOOLS, tool

A, B, C = (call(name, "get_weather", {"city": f"word_{name}"}) for name in "abc")
SHAPES = {
    "developer": [Message("developer", "word_1"), system("word_2"), user("word_3")],
    "late system": [system("word_1"), user("word_2"), assistant("word_3"), system("word_4")],
    "late developer": [user("word_1"), Message("developer", "word_2"), user("word_3")],
    "no user": [system("word_1")],
    "greeting first": [system("word_1"), assistant("word_2"), user("word_3")],
    "calls and no user": [assistant(calls=[A]), result("a", "word_1")],
    "empty messages": [system(""), user(""), assistant(), user("word_1")],
    "ends in an answer": [user("word_1"), assistant("word_2"), assistant("word_3")],
    "content beside calls": [user("word_1"), assistant("word_2", calls=[A]), result("a", "word_3")],
    "unanswered calls": [user("word_1"), assistant(calls=[A, B]), user("word_2")],
    "orphan result": [result("gone", "word_1"), user("word_2"), result("lost", "word_3")],
    "answered twice": [
        user(""),
        assistant(calls=[A]),
        result("a", "word_1"),
        result("a", "word_2"),
    ],
    "odd arguments": [
        user("word_1"),
        assistant(
            calls=[
                call("a", "f", ""),
                call("b", "f", '{"word_2": '),
                call("c", "f", '["word_3"]'),
                call("d", "f", '{"word_4": "\\ud83d"}'),
                call("e", "f", "[" * 5000 + "word_5"),
            ]
        ),
        *(result(name, "") for name in "abcde"),
    ],
}

pytestmark = pytest.mark.parametrize("kind", KINDS)


def words(value):
    return re.findall(r"word_\w", str(value))


def assert_ready_for_a_turn(kind, conversation):
    """The prompt ends as that of a plain question does, or that of a plain round of calls."""
    usual = [
        writer(kind).write(Conversation(messages, TOOLS, True))
        for messages in (QUESTION, ONE_ROUND)
    ]
    prompt = writer(kind).write(conversation)
    endings = [(each.tokens[-1], each.position) for each in usual]
    assert (prompt.tokens[-1], prompt.position) in endings


@pytest.mark.parametrize("shape", SHAPES)
def test_nothing_is_lost_and_the_model_has_the_turn(kind, shape):
    conversation = Conversation(SHAPES[shape], TOOLS, True)
    written = text(kind, conversation)
    assert sorted(words(written)) == sorted(words(SHAPES[shape]))
    assert "write_file" in written and "fahrenheit" in written
    assert_ready_for_a_turn(kind, conversation)


def test_random_histories_lose_nothing(kind):
    chance = random.Random(kind)
    roles = ["system", "developer", "user", "assistant", "assistant", "tool", "tool", "tool"]
    for _ in range(60):
        letters = iter("abcdefghijklmnopqrstuvwxyzABCDEFGHIJ")
        messages = []
        for role in chance.choices(roles, k=chance.randint(1, 8)):
            count = chance.choice([0, 1, 3]) if role == "assistant" else 0
            calls = [
                call(chance.choice(["", "x", "y"]), "f", {"k": f"word_{next(letters)}"})
                for _ in range(count)
            ]
            call_id = chance.choice(["", "x", "y", "z"])
            messages.append(Message(role, f"word_{next(letters)}", "", tuple(calls), call_id))
        conversation = Conversation(messages, TOOLS, True)
        assert sorted(words(text(kind, conversation))) == sorted(words(messages)), messages
        assert_ready_for_a_turn(kind, conversation)


def test_results_are_matched_to_calls_whatever_their_order(kind):
    head = [user("Go"), assistant(calls=[A, B, C])]
    a, b, c = (result(name, f"result {name}") for name in "abc")
    note = system("A note.")
    expected = text(kind, Conversation([*head, a, b, c, note]))
    assert text(kind, Conversation([*head, c, a, b, note])) == expected
    assert text(kind, Conversation([*head, b, note, c, a])) == expected
    assert text(kind, Conversation([*head, c, result("", "result b"), a, note])) == expected


def test_a_missing_result_does_not_shift_the_others(kind):
    head = [user("Go"), assistant(calls=[A, B])]
    filled = [*head, result("a", "(no result)"), result("b", "sunny")]
    assert text(kind, Conversation([*head, result("b", "sunny")])) == text(
        kind, Conversation(filled)
    )


def test_call_ids_may_be_used_again_in_a_later_round(kind):
    def loop(first, second):
        calls = call(first, "get_weather", {}), call(second, "write_file", {})
        rounds = [[assistant(calls=[each]), result(each.id, f"{each.name} ran")] for each in calls]
        return Conversation([user("Go"), *rounds[0], *rounds[1]])

    assert text(kind, loop("0", "0")) == text(kind, loop("a", "b"))


def test_a_leading_think_block_is_the_same_as_reasoning(kind):
    def loop(content, reasoning):
        messages = [user("Go"), assistant(content, reasoning, [A]), result("a", "done")]
        return text(kind, Conversation(messages, TOOLS, True))

    assert loop("<think>\nHm.\n</think>\n\nWait.", "") == loop("Wait.", "Hm.")
    assert loop("Hm\n</think>\n\nWait.", "") == loop("Wait.", "Hm")
    assert loop("Try `a`.</think>Wait.", "") == loop("Wait.", "Try `a`.")
    for quoted in ("A </think> ends it.", "So:\n```\n</think>\n```", "Write `a.</think>`."):
        assert quoted in loop(quoted, "")


def test_blank_arguments_are_an_empty_object(kind):
    def loop(arguments):
        return Conversation([user("Go"), assistant(calls=[call("a", "f", arguments)])])

    assert text(kind, loop(" ")) == text(kind, loop("{}"))


def test_argument_bytes_are_kept_where_the_format_holds_json(kind):
    arguments = '{"n":1.50,   "s":"\\u00e9"}'
    messages = [user("Go"), assistant(calls=[call("a", "f", arguments)]), result("a", "")]
    written = text(kind, Conversation(messages, TOOLS))
    # Two templates serialise the arguments themselves.
    if format_of(kind) in JSON_FORMATS and kind not in ("qwen2_5", "kimi_k2"):
        assert arguments in written
    else:
        assert "1.5" in written and "é" in written


def test_a_loop_only_ever_extends_its_prompt(kind):
    """So an engine's prefix cache serves all of one round's prompt in the next."""
    before, after = (writer(kind).write(Conversation(LONG_LOOP[:n], TOOLS)) for n in (8, 10))
    kept = len(before.tokens) - (4 if before.position is not Position.START else 0)
    assert after.tokens[:kept] == before.tokens[:kept]


def growing_loop(chance):
    """What an agent adds to its history from one request to the next. No two texts are alike."""
    texts = (f"text_{n}_end" for n in itertools.count())

    def reminders():
        roles = chance.choices(["system", "developer"], k=chance.choice([0, 1, 1, 2]))
        return [Message(role, next(texts)) for role in roles]

    yield [*chance.choice([[], [system("Be brief.")], CHAT]), user(next(texts))]
    for step in range(4):
        ids = [f"{step}-{n}" for n in range(chance.randint(1, 3))]
        calls = [call(each, "get_weather", {"city": next(texts)}) for each in ids]
        turn = assistant(chance.choice(["", next(texts)]), f"thought_{step}", calls)
        results = [result(each, next(texts)) for each in chance.sample(ids, len(ids))]
        yield [*reminders(), turn, *results, *reminders()]
        if more := reminders():
            yield more


@pytest.mark.parametrize("thinking", [True, False])
def test_appending_to_a_tool_loop_keeps_its_prefix_and_its_reasoning(kind, thinking):
    chance, decode = random.Random(kind), vocabulary_of(kind).decode
    thinks = "Look." in text(
        kind,
        Conversation([*QUESTION, assistant("", "Look.", [A]), result("a", "")], TOOLS, thinking),
    )
    for _ in range(4):
        messages, history = [], []
        for more in growing_loop(chance):
            messages += more
            tokens = writer(kind).write(Conversation(messages, TOOLS, thinking)).tokens
            assert tokens[: len(history)] == history, messages
            written = decode(tokens)
            assert sorted(re.findall(r"text_\d+", written)) == sorted(
                re.findall(r"text_\d+", str(messages))
            )
            if thinks:
                assert re.findall(r"thought_\d", written) == re.findall(
                    r"thought_\d", str(messages)
                )
            # All but what ends the last message and opens the model's turn, which has no text.
            history = list(tokens)
            while not decode(history[-3:]).endswith("_end"):
                history.pop()


def test_a_later_system_message_stands_where_it_was_sent(kind):
    messages = [system("word_1"), user("word_2"), system("word_3"), assistant(calls=[A])]
    messages += [result("a", "word_4"), Message("developer", "word_5"), assistant("word_6")]
    written = text(kind, Conversation([*messages, system("word_7")], TOOLS))
    assert words(written) == [f"word_{n}" for n in "123a4567"]
    assert BOOKMARK not in written


@pytest.mark.parametrize(
    "left", [assistant(), assistant(" \n", "Hm."), assistant("<think>a</think>")]
)
def test_a_turn_that_said_nothing_is_left_out(kind, left):
    again = user("Well?")
    assert text(kind, Conversation([*QUESTION, left, again])) == text(
        kind, Conversation([*QUESTION, again])
    )


def test_client_text_never_becomes_a_marker(kind):
    vocabulary = vocabulary_of(kind)
    markers = [marker for marker in vocabulary.markers if "place▁holder" not in marker][:60]
    marker_ids = set(vocabulary.markers.values())

    def markers_in_prompt(words):
        calls = [call("a", words[:900], {words: words}), call("b", "f", words)]
        messages = [system(words), user(words), assistant(f"x{words}", words, calls)]
        messages += [result("a", words), result("b", words), system(words), user(words)]
        tools = [tool(words, **{words: {"type": "string", "description": words, words: words}})]
        options = {"bos_token": words, "messages": [], "model_identity": words, "eos_token": words}
        conversation = Conversation(messages, tools, True, None, {words: words}, options)
        tokens = writer(kind).write(conversation).tokens
        assert vocabulary.decode(tokens).count(words) >= 9
        return Counter(token for token in tokens if token in marker_ids)

    expected = markers_in_prompt("harmless")
    assert markers_in_prompt(" ".join(markers)) == expected
    # Qwen3-Coder's template puts angle brackets round a schema's keys, completing the marker.
    for half in ("think", "/tool_call", "|im_end|", "<tool_response>a</tool_response>"):
        assert markers_in_prompt(half) == expected
