"""Reading a tape as the gateway would read the engine that it came from."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine_adapter.protocol import Sampling
from gateway.errors import RequestError
from gateway.request.tools import check_demand
from gateway.tapes.replay import ReplayEngine
from gateway.tapes.tape import Tape, TapeError, read_tape
from gateway.turn.plan import Plan
from gateway.turn.release import Release
from gateway.turn.transcript import Transcript
from gateway.turn.verdict import Rules, Verdict, judge
from parsers import Vocabulary
from parsers.conversation import Requirements
from parsers.events import Event
from parsers.position import Position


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
    """Read a tape, and make sure that its header describes a turn that can be played."""
    tape = read_tape(path)
    try:
        plan = plan_of(tape)
        check_demand(plan.rules.demand)
        plan.parser()
    except (RequestError, ValueError) as error:
        raise TapeError(f"{path}, line 1: {error}") from None
    except (KeyError, TypeError):
        raise TapeError(f"{path}, line 1: the tools are not Chat Completions tools") from None
    return tape


def plan_of(tape: Tape) -> Plan:
    header = tape.header
    demand = Requirements(
        [tool for tool in header.tools if _allowed(tool, header.allowed_tools)],
        header.tool_choice,
        header.tool_name,
        header.parallel_tool_calls,
        header.strict_tools,
        header.answer_schema,
    )
    probe = header.max_tokens == 1 or header.ignore_eos
    return Plan(
        engine=ReplayEngine(tape),
        format=header.format,
        vocabulary=Vocabulary.from_pieces(tape.pieces, tape.markers),
        tools=header.tools,
        prompt=header.prompt or (),
        position=Position.REASONING if header.in_reasoning else Position.START,
        stop_tokens=header.stop_tokens,
        sampling=Sampling(ignore_eos=header.ignore_eos),
        max_tokens=header.max_tokens or sys.maxsize,
        rules=Rules(demand, header.on_truncation, header.invalid_calls, probe),
        stop=header.stop,
    )


def play(tape: Tape, burst: int | None = None) -> Playback:
    """Parse and judge a tape, in its own bursts or in bursts of one size."""
    plan, tokens = plan_of(tape), tape.tokens()
    if burst is None:
        bursts = [tokens for _, tokens in tape.bursts()]
    else:
        bursts = [tokens[at : at + burst] for at in range(0, len(tokens), burst)]
    parser, release = plan.parser(), Release(plan.stop)
    events = [event for each in bursts for event in parser.feed(each)]
    if tape.finish is not None:
        events += parser.finish(tape.finish)
    release.take(events)
    if release.transcript.finish is None:
        verdict = Verdict(tape.verdict or "engine_failed", cause="The turn was never finished.")
    else:
        verdict = judge(release.transcript, plan.rules)
    return Playback(events, release.transcript, verdict)


def _allowed(tool: dict[str, Any], names: list[str] | None) -> bool:
    return names is None or tool["function"]["name"] in names
