"""Reading a tape as the gateway would read the engine that it came from."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine_adapter.protocol import Sampling
from gateway.errors import RequestError
from gateway.request.request import Policy, TurnRequest
from gateway.request.tools import check_names
from gateway.settings import Settings
from gateway.tapes.replay import DESCRIPTION, ReplayEngine
from gateway.tapes.tape import Tape, TapeError, read_tape
from gateway.turn.legs import Cause
from gateway.turn.plain import Plain
from gateway.turn.plan import Plan
from gateway.turn.planner import Source, plan_turn
from gateway.turn.release import Release
from gateway.turn.transcript import Transcript
from gateway.turn.verdict import Rules, Verdict, judge
from parsers import Vocabulary
from parsers.conversation import Conversation, Requirements
from parsers.events import Event
from parsers.position import Position
from parsers.prompts import Begun

NO_FLAGS = Settings.model_construct()  # the defaults, whatever the variables say


@dataclass(frozen=True, slots=True)
class Playback:
    events: list[Event]
    transcript: Transcript
    verdict: Verdict

    def to_json(self) -> dict[str, Any]:
        return {
            "reasoning": self.transcript.reasoning,
            "content": self.transcript.content,
            "tool_calls": [
                {"name": call.name, "arguments": call.arguments} for call in self.verdict.calls
            ],
            "verdict": self.verdict.code,
        }


def open_tape(path: Path) -> Tape:
    tape = read_tape(path)
    check_tape(tape, path)
    return tape


def check_tape(tape: Tape, path: Path, vocabulary: Vocabulary | None = None) -> None:
    """Make sure that its header describes a turn that can be played."""
    try:
        # No more is checked than a turn needs, so that no later check can shut an old tape.
        requirements = request_of(tape).requirements
        check_names(requirements.tools, requirements)
        plan_of(tape, vocabulary).parser()
    except (RequestError, ValueError) as error:
        raise TapeError(f"{path}, line 1: {error}") from None
    except (KeyError, TypeError):
        raise TapeError(f"{path}, line 1: the tools are not Chat Completions tools") from None


def request_of(tape: Tape) -> TurnRequest:
    """A request that asks for what the tape's own did. It has no messages."""
    header = tape.header
    requirements = Requirements(
        [tool for tool in header.tools if _allowed(tool, header.allowed_tools)],
        header.tool_choice,
        header.tool_name,
        header.parallel_tool_calls,
        header.strict_tools,
        header.answer_schema,
        header.answer_pattern,
    )
    return TurnRequest(
        Conversation((), header.tools),
        requirements,
        stream=True,
        sampling={"ignore_eos": header.ignore_eos, "min_tokens": header.min_tokens},
        stop=header.stop,
        policy=Policy(**header.model_dump(include=set(Policy.model_fields))),
        probe=header.probe,
    )


def source_of(tape: Tape, vocabulary: Vocabulary | None = None) -> Source:
    header = tape.header
    if vocabulary is None:
        vocabulary = Vocabulary.from_pieces(tape.pieces, tape.markers, header.hidden_tokens)
    return Source(
        engine=ReplayEngine(tape),
        unsupported=DESCRIPTION.unsupported,
        format=header.format,
        vocabulary=vocabulary,
        stop_tokens=header.stop_tokens,
        sampling=Sampling(),
        prompt=header.prompt or (),
        position=Position.REASONING if header.in_reasoning else Position.START,
        room=header.max_tokens or sys.maxsize,
        steerable=False,
        past_calls=header.past_calls,
        begun=Begun(header.prefill),
    )


def plan_of(tape: Tape, vocabulary: Vocabulary | None = None) -> Plan:
    return plan_again(tape, request_of(tape), source_of(tape, vocabulary))


def plan_again(tape: Tape, request: TurnRequest, source: Source) -> Plan:
    header, plan = tape.header, plan_turn(request, source, NO_FLAGS)
    if header.plain:
        return replace(plan, plain=Plain(frozenset(header.hidden_tokens)), rules=Rules(plain=True))
    tried = any(leg.cause in (Cause.RECOVERY, Cause.LOOP) for leg in tape.legs)
    return replace(plan, rules=replace(plan.rules, recovering=tried))


def play(tape: Tape, burst: int | None = None, vocabulary: Vocabulary | None = None) -> Playback:
    """Parse and judge a tape, in its own bursts or in bursts of one size.

    A `vocabulary` is one that agrees with the tape's own.
    """
    plan, tokens = plan_of(tape, vocabulary), tape.tokens()
    if plan.stop and plan.sampling.min_tokens:
        burst = 1  # as a turn reads them, to tell on which side of that count a stop string ends
    if burst is None:
        bursts = [tokens for _, tokens in tape.bursts()]
    else:
        bursts = [tokens[at : at + burst] for at in range(0, len(tokens), burst)]
    parser, release = plan.parser(), Release(plan.stop, plan.eager, plan.sampling.min_tokens)
    events = [event for each in bursts for event in parser.feed(each)]
    if tape.finish is not None:
        events += release.end(parser, tape.finish)
    release.take(events)
    if release.transcript.finish is None:
        verdict = Verdict(tape.verdict or "engine_failed", cause="The turn was never finished.")
    else:
        verdict = judge(release.transcript, plan.rules)
    return Playback(events, release.transcript, verdict)


def _allowed(tool: dict[str, Any], names: list[str] | None) -> bool:
    return names is None or tool["function"]["name"] in names
