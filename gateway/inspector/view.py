"""Turns a tape into the data that the terminal and the page show.

Every string in a view has been through `visible`.
"""

import codecs
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from gateway.inspector.diagnosis import changes_of, why_of
from gateway.inspector.faults import Fault, breaches, fault_of
from gateway.inspector.repairs import explain
from gateway.inspector.story import CANCELLED, EDITED, Episode, before, elsewhere, story_of
from gateway.inspector.words import Sentence, clipped, counted, visible
from gateway.tapes.outline import GOOD
from gateway.tapes.playback import Playback, play
from gateway.tapes.tape import Tape
from gateway.turn.legs import Cause, LegRecord
from gateway.turn.loops import last_repetition
from parsers.events import CallEnd, CallStart, Content, Reasoning

PART_OF_A_CHARACTER = "◌"
CONTEXT = 10  # tokens that are quoted on each side of a fault
LONGEST_EXCERPT = 160  # characters


class Phase(StrEnum):
    """What became of a token."""

    REASONING = "reasoning"
    CONTENT = "content"
    CALL = "call"
    MARKUP = "markup"  # markers, headers and the newlines around them
    DROPPED = "dropped"  # it came after the end of the turn
    REWOUND = "rewound"  # a later leg took it back


SPOKEN = (Phase.REASONING, Phase.CONTENT, Phase.CALL)


@dataclass(slots=True)
class TokenView:
    id: int
    number: int  # among all the tape's tokens, even those that were rewound
    text: str
    phase: Phase
    marker: bool
    index: int | None  # its place in the turn, unless it was rewound
    repaired: bool = False
    repairs: tuple[int, ...] = ()  # the repairs that begin at this token, numbered from 1
    looped: bool = False  # part of a loop's repeats
    at_fault: bool = False
    begins_fault: bool = False


@dataclass(frozen=True, slots=True)
class BurstView:
    ms: float
    tokens: list[TokenView]
    injected: bool = False  # the gateway wrote these tokens, and no engine sent them

    @property
    def crosses(self) -> bool:
        """Whether the burst has more than one of reasoning, content and call."""
        return len({token.phase for token in self.tokens}.intersection(SPOKEN)) > 1


@dataclass(frozen=True, slots=True)
class LegView:
    cause: str
    summary: str
    bursts: list[BurstView]


@dataclass(frozen=True, slots=True)
class RepairView:
    kind: str
    index: int  # of its first token
    told: Sentence


@dataclass(frozen=True, slots=True)
class LoopView:
    summary: str
    first: TokenView
    excerpt: str  # of the tokens that repeat


@dataclass(frozen=True, slots=True)
class FaultView:
    first: int = field(compare=False)  # its first token's `number`
    place: str  # such as "tokens 3 to 5"
    what: str
    before: str
    text: str
    after: str


@dataclass(frozen=True, slots=True)
class Diagnosis:
    why: list[Sentence]
    where: FaultView | None  # None if the turn has no tokens
    changes: list[Sentence]


@dataclass(frozen=True, slots=True)
class BreachView:
    """A call that was delivered, though it breaks its tool's schema."""

    told: Sentence
    where: FaultView | None


@dataclass(frozen=True, slots=True)
class CallView:
    name: str
    arguments: str
    remark: str  # why the call is not delivered, or empty if it is


@dataclass(frozen=True, slots=True)
class TapeView:
    name: str
    facts: dict[str, str]
    note: str
    diagnosis: Diagnosis | None  # of a turn that has failed by its own fault
    story: list[tuple[Episode, FaultView | None]]
    breaches: list[BreachView]
    legs: list[LegView]
    repairs: list[RepairView]
    loops: list[LoopView]
    reasoning: list[str]  # in lines, as is the content
    content: list[str]
    calls: list[CallView]
    verdict: str
    failed: bool
    remarks: list[str]  # on the verdict
    sizes: Counter[int]  # how many of the engine's bursts had each size
    duration: float  # in ms, up to the last burst


def view_of(tape: Tape, name: str) -> TapeView:
    # Play one token at a time, so that each event's span is exact.
    playback, header = play(tape, burst=1), tape.header
    transcript, verdict = playback.transcript, playback.verdict
    legs = list(_legs(tape, _phases(playback, len(tape.tokens()))))
    standing = _standing(tape, legs)
    repairs = []
    for number, repair in enumerate(transcript.repairs, 1):
        # A repair that adds missing markup has an empty span, so mark the next token.
        start = max(0, min(repair.start, len(standing) - 1))
        span = standing[start : max(repair.end, start + 1)]
        for token in span:
            token.repaired = True
        if span:
            span[0].repairs += (number,)
        repairs.append(RepairView(repair.kind, start, explain(repair)))
    facts = {
        "format": header.format,
        "origin": header.origin,
        "engine": header.engine,
        "model": header.model,
        "request": header.request_id,
    }
    diagnosis = _diagnosis(tape, playback, legs)
    passed = {call.id for call in verdict.calls}
    bursts = [burst for leg in tape.legs for burst in leg.bursts]
    return TapeView(
        name=visible(name),
        facts={key: visible(value) for key, value in facts.items() if value},
        note=visible(header.note or ""),
        diagnosis=diagnosis,
        story=[
            (episode, _taken_back(tape, episode, legs, diagnosis))
            for episode in story_of(tape, tape.verdict or verdict.code)
        ],
        breaches=[
            BreachView(_breach(transcript.calls[index].name, how), _mark(fault, standing))
            for index, how, fault in breaches(tape, playback)
        ],
        legs=legs,
        repairs=repairs,
        loops=list(_loops(tape, legs)),
        reasoning=_lines(transcript.reasoning),
        content=_lines(transcript.content),
        calls=[
            CallView(
                visible(call.name) or "(unnamed)",
                visible(call.arguments),
                ": ".join(filter(None, (call.problem, call.reason)))
                or ("" if call.id in passed else "withheld"),
            )
            for call in transcript.calls
        ],
        verdict=visible(verdict.code),
        failed=verdict.cause is not None,
        remarks=[visible(remark) for remark in _remarks(tape, playback)],
        sizes=Counter(len(tokens) for _, tokens in bursts if tokens),
        duration=max((ms for ms, _ in bursts), default=0.0),
    )


def _diagnosis(tape: Tape, playback: Playback, legs: Sequence[LegView]) -> Diagnosis | None:
    code = playback.verdict.code
    is_elsewhere = tape.finish is None and (code in (*GOOD, CANCELLED) or elsewhere(tape))
    if playback.verdict.cause is None or is_elsewhere:
        return None
    failed = tape
    if tape.finish is None and len(legs) > 1:
        # If an engine refuses a recovery's request, the client gets the error from before it.
        earlier = before(tape, len(legs))
        if (again := play(earlier, burst=1)).verdict.code == code:
            failed, playback = earlier, again
    where = _mark(fault_of(failed, playback), _standing(failed, legs))
    return Diagnosis(why_of(tape, playback), where, changes_of(tape, playback))


def _taken_back(
    tape: Tape, episode: Episode, legs: Sequence[LegView], diagnosis: Diagnosis | None
) -> FaultView | None:
    """What was wrong with a call that the gateway took back, unless the diagnosis says the same."""
    if episode.spoiled is None:
        return None
    earlier = before(tape, episode.leg)
    where = _mark(fault_of(earlier, play(earlier, burst=1)), _standing(earlier, legs))
    return None if diagnosis and where == diagnosis.where else where


def _breach(tool: str, how: str) -> Sentence:
    rest = ". It was delivered, since the tool is not strict."
    return Sentence(("The call to ", visible(tool), f" breaks its schema: {visible(how)}{rest}"))


def _standing(tape: Tape, legs: Sequence[LegView]) -> list[TokenView]:
    """The turn's tokens after the tape's last leg. `legs` may go on beyond that."""
    tokens: list[TokenView] = []
    for record, leg in zip(tape.legs, legs, strict=False):
        tokens[record.keep :] = (token for burst in leg.bursts for token in burst.tokens)
    return tokens


def _mark(fault: Fault | None, tokens: Sequence[TokenView]) -> FaultView | None:
    """Mark the tokens at fault, and quote them with their neighbours."""
    if fault is None:
        return None
    start = max(0, min(fault.start, len(tokens) - 1))
    end = min(max(fault.end, start + 1), len(tokens))
    for token in tokens[start:end]:
        token.at_fault = True
    tokens[start].begins_fault = True
    return FaultView(
        tokens[start].number,
        f"token {start}" if end == start + 1 else f"tokens {start} to {end - 1}",
        fault.what,
        "…" * (start > CONTEXT) + _text(tokens[max(start - CONTEXT, 0) : start]),
        _excerpt(tokens[start:end], 3 * CONTEXT),
        _excerpt(tokens[end:], CONTEXT),
    )


def _remarks(tape: Tape, playback: Playback) -> Iterator[str]:
    verdict, stop_string = playback.verdict, playback.transcript.stop_string
    if verdict.code == CANCELLED:
        yield "The client left before the turn was finished."
    elif verdict.code == "length":
        yield "The turn was cut short before the model had finished."
    if stop_string is not None:
        yield f'The stop string "{stop_string}" ended the turn.'
    if why := elsewhere(tape):
        yield why
    elif tape.verdict not in (None, verdict.code):
        yield f"When the tape was made, the verdict was {tape.verdict}."
    if tape.edited:
        yield EDITED


def _lines(text: str) -> list[str]:
    return [visible(line.expandtabs(4)) for line in text.split("\n")] if text else []


def _text(tokens: Sequence[TokenView]) -> str:
    return clipped("".join(token.text for token in tokens), LONGEST_EXCERPT)


def _excerpt(tokens: Sequence[TokenView], most: int = 16) -> str:
    return _text(tokens[:most]) + "…" * (len(tokens) > most)


def _loops(tape: Tape, legs: Sequence[LegView]) -> Iterator[LoopView]:
    """Find and mark the repeats at the end of each leg that was ended for them."""
    looped = [*(leg.cause == Cause.LOOP for leg in tape.legs[1:]), tape.finish == "repetition"]
    tokens: list[TokenView] = []
    for record, leg, has_loop in zip(tape.legs, legs, looped, strict=True):
        tokens[record.keep :] = (token for burst in leg.bursts for token in burst.tokens)
        if has_loop and (loop := last_repetition([token.id for token in tokens])):
            start, times = len(tokens) - loop.length, loop.length // loop.block
            for token in tokens[start + loop.block :]:
                token.looped = True
            summary = f"{counted(loop.block, 'token')}, {times:,} times, from token {start}"
            yield LoopView(summary, tokens[start], _excerpt(tokens[start : start + loop.block]))


def _phases(playback: Playback, count: int) -> list[Phase]:
    """The phase of each token of the turn as it finally stood."""
    phases = [Phase.MARKUP] * count

    def paint(start: int, end: int, phase: Phase) -> None:
        phases[start:end] = [phase] * len(phases[start:end])

    opened = None
    for event in playback.events:
        match event:
            case Reasoning():
                paint(event.start, event.end, Phase.REASONING)
            case Content():
                paint(event.start, event.end, Phase.CONTENT)
            case CallStart():
                opened = event.start
            case CallEnd() if opened is not None:
                paint(opened, event.end, Phase.CALL)
                opened = None
    if opened is not None:  # the engine was lost inside a call
        paint(opened, count, Phase.CALL)
    if finish := playback.transcript.finish:
        paint(finish.end, count, Phase.DROPPED)
    return phases


def _legs(tape: Tape, phases: Sequence[Phase]) -> Iterator[LegView]:
    marker_texts = {token: text for text, token in tape.markers.items()}
    # A token is in the final turn if it lies before every later leg's resume point.
    keeps = [len(phases), *(leg.keep for leg in tape.legs[:0:-1])]
    limits = reversed(list(itertools.accumulate(keeps, min)))
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    index, ms, numbers = 0, 0.0, itertools.count()
    for leg, limit in zip(tape.legs, limits, strict=True):
        summary = _summary(leg, rewound=index - leg.keep)
        if index != leg.keep:
            decoder.reset()
        index, bursts = leg.keep, []
        for sent, ids in [(ms, leg.injected), *leg.bursts]:
            tokens, ms = [], sent
            for token in ids:
                if marker := token in marker_texts:
                    decoder.reset()
                    text = marker_texts[token]
                else:
                    text = decoder.decode(tape.pieces[token]) or PART_OF_A_CHARACTER
                phase, place = (phases[index], index) if index < limit else (Phase.REWOUND, None)
                tokens.append(TokenView(token, next(numbers), visible(text), phase, marker, place))
                index += 1
            if tokens:
                bursts.append(BurstView(ms, tokens, injected=ids is leg.injected))
        yield LegView(visible(leg.cause), summary, bursts)


def _summary(leg: LegRecord, rewound: int) -> str:
    counts = {"keeps": leg.keep, "rewinds": rewound, "injects": len(leg.injected)}
    parts = [f"on {visible(leg.replica)}"] if leg.replica else []
    parts += (f"{verb} {counted(count, 'token')}" for verb, count in counts.items() if count)
    return ", ".join(parts)
