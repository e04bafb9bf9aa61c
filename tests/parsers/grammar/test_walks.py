"""Whatever a grammar allows parses to a good verdict, from a turn's start or from any resume point.

`resume` does to a turn what the gateway does for a failover, a thinking budget and a recovery.
"""

import random
import re
from dataclasses import replace

import pytest

from parsers.conversation import Requirements
from parsers.position import Position
from parsers.reading.repairs import is_json, keys
from parsers.registry import close_reasoning
from parsers.turn.verdict import Rules, judge
from tests.parsers.chance import CHANCE_TOOLS, SCALE, damaged, random_turn
from tests.parsers.folding import PLAIN, events_of, fold, parser_for, syntax, vocabulary
from tests.parsers.grammar.matching import DEGREES, FREE, RING, SURVEY, allows, start, walk
from tests.support.checkpoints import FORMATS
from tests.support.turns import TOOLS

pytestmark = pytest.mark.parametrize("format", [*FORMATS, PLAIN])

REQUIREMENTS = {
    "auto": Requirements(TOOLS, strict=True),
    "none": Requirements(TOOLS, "none"),
    "single": Requirements(TOOLS, "required", parallel=False, strict=True),
    "schema": Requirements(TOOLS, answer_schema=DEGREES, strict=True),
    "unusual": Requirements([SURVEY, RING, FREE], "required", strict=True),
}
# A grammar leaves text free, and noise in that can look like a call that has gone wrong. Each such
# refusal is forgiven only if the turn's text shows its cause.
CAUSES_IN_FREE_TEXT = {
    "it is not written in the model's format": r"[<\[].*(?:get_weather|write_file|note|ring)",
    "set off as a quotation or an example": r"""[>"'\t]|    """,
    "no call follows its opener": r"<tool_call>|<function=|｜DSML｜",
    "pieces of its markup are left over": r"[<>/|(){}\[\]\"`:=,_]",
}


def options(format, requirements):
    return {
        "tools": requirements.tools,
        "in_reasoning": start(format) is Position.REASONING,
        "json_answer": requirements.answer_schema is not None,
        "bare_calls": requirements.takes_bare_calls,
    }


def has_key_left_to_verdict(transcript, verdict):
    """`survey` has too many keys for a grammar to forbid a repeat, and `free` lists none."""
    if verdict.code != "malformed_tool_call":
        return False
    call = transcript.calls[verdict.bad_call]
    if (found := keys(call.arguments)) is None:
        return call.name in ("survey", "free") and is_json(call.arguments)  # so a key is repeated
    return call.name == "free" and not all(re.fullmatch(r"[\w.-]+", key) for key in found)


def is_refused_as_text(transcript, verdict):
    if verdict.code != "malformed_tool_call":
        return False
    call = transcript.calls[verdict.bad_call]
    if "a value may" in call.reason:
        return bool(re.search("parameter|｜DSML｜", call.arguments))
    causes = (cause for reason, cause in CAUSES_IN_FREE_TEXT.items() if reason in call.reason)
    text = transcript.content + call.arguments
    return not call.name and any(re.search(cause, text, re.DOTALL) for cause in causes)


def judged(format, requirements, tokens):
    """The transcript, and whether the turn is a success. A refusal has to have a known cause."""
    transcript = fold(events_of(format, tokens, 3, **options(format, requirements)))
    verdict = judge(transcript, Rules(requirements))
    # A grammar stops counting a string at its first escape.
    too_long = "longer than 4 characters at $.mark" in (verdict.cause or "")
    excused = too_long or has_key_left_to_verdict(transcript, verdict)
    good = verdict.code in ("stop", "tool_calls")
    assert good or excused or is_refused_as_text(transcript, verdict), (
        verdict.cause,
        vocabulary(format).decode(tokens),
    )
    return transcript, good


def resume(format, tokens, point, close):
    """The tokens that the next leg starts from, and the position of its grammar."""
    position = start(format) if point.position is Position.START else point.position
    injected = []
    if close:
        injected, position = close_reasoning(syntax(format), vocabulary(format), position)
    return tokens[: point.keep] + injected, position


def shown(format, kept, position, rest):
    return f"{vocabulary(format).decode(kept)!r} {position} {vocabulary(format).decode(rest)!r}"


def walks(format, requirements, count):
    for seed in range(count * SCALE):
        chance = random.Random(seed)
        if tokens := walk(format, requirements, start(format), chance):
            yield tokens, chance


def one_cut_for_each_position(format, requirements, tokens, chance):
    parser, cuts = parser_for(format, **options(format, requirements)), {}
    for token in tokens[:-1]:
        parser.feed([token])
        cuts.setdefault(parser.resume_point().position, []).append(parser.tokens)
    return [chance.choice(among) for among in cuts.values()]


@pytest.mark.parametrize("requirements", REQUIREMENTS.values(), ids=REQUIREMENTS)
def test_any_walk_through_a_grammar_gets_a_good_verdict(format, requirements):
    # About half of the walks through `survey` repeat a key, so a small sample could have no others.
    sample = walks(format, requirements, 24 if SURVEY in requirements.tools else 6)
    ended = [judged(format, requirements, tokens) for tokens, _ in sample]
    assert sum(good for _, good in ended) >= max(len(ended) / 3, 1)


def test_any_walk_from_a_resume_point_goes_on_from_what_was_sent(format):
    positions = set()
    for requirements in (REQUIREMENTS["auto"], REQUIREMENTS["single"]):
        for tokens, chance in walks(format, requirements, 6):
            for cut in one_cut_for_each_position(format, requirements, tokens, chance):
                parser = parser_for(format, **options(format, requirements))
                sent = fold(parser.feed(tokens[:cut]))
                close = parser.in_reasoning and chance.random() < 0.5
                kept, position = resume(format, tokens, parser.resume_point(), close)
                if rest := walk(format, requirements, position, chance):
                    whole, good = judged(format, requirements, kept + rest)
                    assert whole.reasoning.startswith(sent.reasoning)
                    assert whole.content.startswith(sent.content)
                    positions.update([position] * good)
    assert len(positions) >= 2


def test_a_sound_turn_can_go_on_as_it_would_have_from_any_resume_point(format):
    requirements, checked = Requirements(CHANCE_TOOLS), 0
    for seed in range(4 * SCALE):
        tokens, _ = random_turn(format, random.Random(seed))
        if not allows(format, requirements, start(format), tokens):
            continue  # its keys are in another order than the schema's, or a value quotes a tag
        parser, points = parser_for(format, **options(format, requirements)), set()
        for token in tokens[:-1]:
            parser.feed([token])
            points.add(parser.resume_point())
        for point in points:
            kept, position = resume(format, tokens, point, close=False)
            rest = tokens[point.keep :]
            assert allows(format, requirements, position, rest), shown(format, kept, position, rest)
        checked += 1
    assert checked


def test_any_walk_recovers_a_turn_that_ended_silent_or_in_a_bad_call(format):
    requirements, recovered = Requirements(CHANCE_TOOLS), set()
    for seed in range(60 * SCALE):
        chance = random.Random(seed)
        tokens = damaged(format, chance)
        parser = parser_for(format, **options(format, requirements))
        events = parser.feed(tokens)
        point, wanted = parser.resume_point(), requirements
        transcript = fold(events + parser.finish("stop"))
        verdict = judge(transcript, Rules(requirements))
        if verdict.bad_call is not None:
            point = parser.resume_point(verdict.bad_call)
            if point.keep >= transcript.calls[verdict.bad_call].named:
                continue  # text before the call went out only once the call had been seen
            if point.position is Position.OPENED and not transcript.calls[verdict.bad_call].name:
                continue  # the gateway forces no call on a model that has named no tool
            wanted = replace(requirements, choice="required")
        elif verdict.code not in ("reasoning_without_output", "empty_output"):
            continue
        kept, position = resume(format, tokens, point, close=True)
        if rest := walk(format, wanted, position, chance):
            events = events_of(format, kept + rest, **options(format, requirements))
            again = judge(transcript := fold(events), Rules(wanted))
            # An earlier call may be at fault too, and gets a recovery of its own.
            earlier = again.bad_call is not None and again.bad_call < point.calls
            # The schemas of `ring` and of the parameter `cover` list no keys, so any may come.
            has_free_keys = re.search(
                "'ring' .*(key|tag)|'plan.v2-b' .*key is repeated", again.cause or ""
            )
            # Where the reasoning leaves a fence open, a `</think>` in a value may be its real end.
            decode = vocabulary(format).decode
            has_two_ends = "```" in decode(kept) and "</think>" in decode(rest)
            is_good = earlier or has_free_keys or has_two_ends or not again.cause
            is_good = is_good or is_refused_as_text(transcript, again)
            assert is_good, (again.cause, shown(format, kept, position, rest))
            recovered.update([] if again.cause else [verdict.code])
    assert len(recovered) >= 2
