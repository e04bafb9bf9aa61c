"""What holds for every turn in every format, as seeded property tests."""

import json
import random

import pytest

from parsers import CallArguments, CallEnd, CallStart, Finish, StreamParser, Vocabulary
from parsers.conversation import Requirements
from parsers.registry import marker_tokens, stop_tokens
from tests.parsers.chance import CHANCE_TOOLS, SCALE, damaged, random_turn, soup
from tests.parsers.folding import (
    PLAIN,
    Result,
    events_of,
    fold,
    merged,
    parser_for,
    result_of,
    syntax,
    vocabulary,
)
from tests.support.checkpoints import FORMATS
from tests.support.turns import opens_reasoning

pytestmark = pytest.mark.parametrize("format", [*FORMATS, PLAIN])


def options(format):
    return {"tools": CHANCE_TOOLS, "in_reasoning": opens_reasoning(syntax(format))}


def hostile_turns(format, count):
    """Turns with tokens lost, doubled and swapped, and turns of no sense at all."""
    for seed in range(count):
        chance = random.Random(seed)
        tokens = (damaged if seed % 3 else soup)(format, chance)
        settings = {"tools": CHANCE_TOOLS if seed % 7 else (), "in_reasoning": seed % 4 == 0}
        yield tokens, chance.choice(["stop", "length"]), settings


def assert_orderly(events, tokens):
    """Calls open and close in order, a sound one is a JSON object, and spans never go back."""
    assert [type(event) for event in events].index(Finish) == len(events) - 1
    opened, is_open = 0, False
    for event in events:
        assert 0 <= event.start <= event.end <= len(tokens), event
        assert getattr(event, "text", "some").encode()
        if isinstance(event, CallStart):
            assert (event.index, is_open) == (opened, False)
            opened, is_open = opened + 1, True
        elif isinstance(event, CallArguments | CallEnd):
            assert (event.index, is_open) == (opened - 1, True)
            is_open = isinstance(event, CallArguments)
    assert not is_open
    ends = [event.end for event in events if hasattr(event, "text")]
    assert ends == sorted(ends)
    for call in fold(events).calls:
        call.name.encode()
        assert call.problem or isinstance(json.loads(call.arguments), dict)


def test_a_random_turn_reads_back_as_it_was_written(format):
    for seed in range(60 * SCALE):
        tokens, written = random_turn(format, random.Random(seed))
        events = events_of(format, tokens, str(seed), **options(format))
        result = result_of(events, Requirements(CHANCE_TOOLS))
        assert (result, result.repairs) == (written, []), seed
        assert_orderly(events, tokens)


def test_any_bursts_give_the_same_events_and_counts(format):
    for tokens, finish, settings in hostile_turns(format, 60 * SCALE):
        outcomes = []
        for size in (1, 2, 5, len(tokens) + 1):
            parser = parser_for(format, **settings)
            steps = range(0, len(tokens), size)
            events = [event for at in steps for event in parser.feed(tokens[at : at + size])]
            counts = parser.tokens, parser.reasoning_tokens, parser.in_reasoning, parser.stopped
            outcomes.append((counts, parser.resume_point(), merged(events + parser.finish(finish))))
        assert outcomes[1:] == outcomes[:-1]


def test_the_fast_path_gives_what_the_lexer_would(format):
    for tokens, finish, settings in hostile_turns(format, 60 * SCALE):
        parser, events = parser_for(format, **settings), []
        for token in tokens:
            parser.resume_point()  # asking takes the next token off the fast path
            events += parser.feed([token])
        slow = merged(events + parser.finish(finish))
        assert slow == events_of(format, tokens, 4, finish, **settings)


def test_damage_and_soup_never_raise_and_always_get_a_verdict(format):
    for tokens, finish, settings in hostile_turns(format, 250 * SCALE):
        events = events_of(format, tokens, 7, finish, **settings)
        assert_orderly(events, tokens)
        result = result_of(events, Requirements(settings["tools"]))
        assert result.content.strip() or result.verdict != "stop"


def test_a_cut_at_any_token_gives_a_verdict_and_never_a_broken_call(format):
    for seed in range(3 * SCALE):
        tokens, written = random_turn(format, random.Random(seed))
        for cut in range(len(tokens)):
            for finish in ("length", "stop"):
                events = events_of(format, tokens[:cut], 1000, finish, **options(format))
                assert_orderly(events, tokens[:cut])
                result = result_of(events, Requirements(CHANCE_TOOLS))
                assert finish == "stop" or result.verdict not in ("stop", "tool_calls")
                assert finish == "stop" or not result.calls
                if vocabulary(format).decode(tokens[:cut]).rstrip().endswith(">"):
                    continue  # a stop right after a quoted closer makes it a real one
                for (name, got), (meant, whole) in zip(result.calls, written.calls, strict=False):
                    assert name == meant and got.items() <= whole.items(), (seed, cut)


def test_the_tokens_used_and_the_markers_are_vocabulary_enough(format):
    full = vocabulary(format)
    for tokens, finish, settings in hostile_turns(format, 20 * SCALE):
        pieces = {token: full.piece(token) for token in tokens}
        sparse = Vocabulary.from_pieces(pieces, marker_tokens(syntax(format), full))
        parser = StreamParser(syntax(format), sparse, **settings)
        events = merged(parser.feed(tokens) + parser.finish(finish))
        assert events == events_of(format, tokens, 1, finish, **settings)


def test_what_follows_a_stop_token_is_dropped(format):
    tokens, written = random_turn(format, random.Random(1))
    for stop in stop_tokens(syntax(format), vocabulary(format)):
        parser = parser_for(format, **options(format))
        events = parser.feed([*tokens[:-1], stop, *tokens]) + parser.feed(tokens)
        assert (parser.stopped, parser.tokens) == (True, len(tokens))
        events += parser.finish("length")
        assert result_of(events, Requirements(CHANCE_TOOLS)) == written


def test_a_checkpoint_may_add_a_stop_token_and_ignore_eos_skips_them_all(format):
    one, two, three = vocabulary(format).encode("Red green blue")
    stop = stop_tokens(syntax(format), vocabulary(format))[0]
    tokens = [one, two, stop, three]
    assert result_of(events_of(format, tokens), Requirements()) == Result(content="Red green")
    assert result_of(events_of(format, tokens, stop_tokens=[two]), Requirements()).content == "Red"
    skipped = events_of(format, tokens, finish="length", stop_tokens=[two], ignore_eos=True)
    assert result_of(skipped, Requirements()) == Result(content="Red blue", verdict="length")
