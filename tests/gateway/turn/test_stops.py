import random

from gateway.turn.output import StopStrings
from gateway.turn.parts import CallOpened, merged
from parsers import CallArguments, Content, Reasoning


def before_first_stop(text, strings):
    for end in range(len(text) + 1):
        if ended := [string for string in strings if text[:end].endswith(string)]:
            return text[: end - max(map(len, ended))]
    return text


def test_stop_strings_cut_at_the_same_place_however_the_text_is_split():
    chance = random.Random(7)
    for _ in range(2000):
        text = "".join(chance.choices("abc", k=20))
        strings = ["".join(chance.choices("abc", k=chance.randint(2, 6))) for _ in range(2)]
        stops, sent, at = StopStrings(strings), "", 0
        while at < len(text) and stops.matched is None:
            step = chance.randint(1, 7)
            sent += stops.feed(text[at : at + step])
            at += step
        assert sent + stops.flush() == before_first_stop(text, strings)


def test_text_is_held_only_while_it_could_become_a_stop_string():
    stops = StopStrings(["STOP"])
    assert [stops.feed(text) for text in ("go ST", "O", "NE S", "!")] == ["go ", "", "STONE ", "S!"]


def test_deltas_that_wait_are_merged_and_their_order_is_kept():
    calls = [CallOpened(0, "a", "f", ""), CallArguments(0, "{}", 4, 5), CallOpened(1, "b", "f", "")]
    parts = [Reasoning("a", 0, 1), Reasoning("b", 1, 2), Content("c", 2, 3), *calls]
    parts += [CallArguments(1, "{", 6, 7), CallArguments(1, "}", 7, 8)]
    expected = [Reasoning("ab", 0, 2), Content("c", 2, 3), *calls, CallArguments(1, "{}", 6, 8)]
    assert merged(parts) == expected
