"""Plays a tape through the gateway's own planner, parser and verdict, with no model."""

import asyncio
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine_adapter.errors import EngineFailed
from engine_adapter.protocol import Burst, Leg, Listener, Sampling, always_wake
from gateway.errors import REQUEST_STATUS, RETRYABLE_STATUS, RequestError, TurnError
from gateway.request.request import Policy, TurnRequest
from gateway.settings import Settings
from gateway.tapes.tape import Header, Tape, TapeError, read_tape
from gateway.turn.legs import Cause
from gateway.turn.output import OutputBuffer
from gateway.turn.plain import Plain
from gateway.turn.plan import Plan
from gateway.turn.planner import Source, plan_turn, with_recovery
from parsers import Vocabulary
from parsers.chat.tools import check_names
from parsers.conversation import Conversation, Requirements
from parsers.description import FormatDescription
from parsers.events import Event
from parsers.position import Position
from parsers.prompts import Begun, PromptError
from parsers.registry import format_of
from parsers.turn.transcript import Transcript
from parsers.turn.verdict import Rules, Verdict, judge

NO_FLAGS = Settings.model_construct()  # the defaults, ignoring the environment


LONGEST_PAUSE = 0.1  # seconds; a replay shortens longer waits between bursts to this


@dataclass(frozen=True, slots=True)
class Playback:
    events: list[Event]
    transcript: Transcript
    verdict: Verdict
    rules: Rules

    def to_json(self) -> dict[str, Any]:
        return {
            "reasoning": self.transcript.reasoning,
            "content": self.transcript.content,
            "tool_calls": [
                {"name": call.name, "arguments": call.arguments} for call in self.verdict.calls
            ],
            "verdict": self.verdict.code,
        }


def open_tape(path: Path, data: bytes | None = None) -> Tape:
    """Read a tape, and check that its header describes a turn that can be played."""
    tape = read_tape(path, data)
    try:
        # Check only what playing needs, so that stricter request checks never reject an old tape.
        requirements = request_of(tape).requirements
        check_names(requirements.tools, requirements)
        plan_of(tape).parser()
    except (RequestError, PromptError, ValueError) as error:
        raise TapeError(f"{path}, line 1: {error}") from None
    except (KeyError, TypeError):
        raise TapeError(f"{path}, line 1: the tools are not Chat Completions tools") from None
    return tape


def request_of(tape: Tape) -> TurnRequest:
    """Rebuild the tape's request from its header, without the messages."""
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
        unsupported={"logprobs": "a replay of tapes"},
        format=_format(header),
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


def _format(header: Header) -> FormatDescription:
    if header.description is None:
        return format_of(header.format).description
    try:
        return FormatDescription.from_data(header.description)
    except ValueError as error:
        raise ValueError(f"description.{error}") from None


def plan_of(tape: Tape, vocabulary: Vocabulary | None = None) -> Plan:
    return plan_again(tape, request_of(tape), source_of(tape, vocabulary))


def plan_again(tape: Tape, request: TurnRequest, source: Source) -> Plan:
    header, plan = tape.header, plan_turn(request, source, NO_FLAGS)
    if header.plain:
        return replace(plan, plain=Plain(frozenset(header.hidden_tokens)), rules=Rules(plain=True))
    tried = any(leg.cause in (Cause.RECOVERY, Cause.LOOP) for leg in tape.legs)
    return replace(plan, rules=with_recovery(plan.rules)) if tried else plan


def play(tape: Tape, burst: int | None = None, vocabulary: Vocabulary | None = None) -> Playback:
    """Parse and judge a tape, in its own bursts or in bursts of one size.

    Give the model's `vocabulary` to save building one from the tape.
    """
    plan, tokens = plan_of(tape, vocabulary), tape.tokens()
    if plan.stop and plan.sampling.min_tokens:
        burst = 1  # as a live turn does, to tell whether a stop string is within min_tokens
    if burst is None:
        bursts = [tokens for _, tokens in tape.bursts()]
    else:
        bursts = [tokens[at : at + burst] for at in range(0, len(tokens), burst)]
    parser, output = plan.parser(), OutputBuffer(plan.stop, plan.eager, plan.sampling.min_tokens)
    events = [event for each in bursts for event in parser.feed(each)]
    if tape.finish is not None:
        events += output.end(parser, tape.finish)
    output.take(events)
    if output.transcript.finish is None:
        verdict = Verdict(tape.verdict or "engine_failed", cause="The turn was never finished.")
    else:
        verdict = judge(output.transcript, plan.rules)
    return Playback(events, output.transcript, verdict, plan.rules)


def _allowed(tool: dict[str, Any], names: list[str] | None) -> bool:
    return names is None or tool["function"]["name"] in names


class ReplayEngine:
    """An engine that sends one tape's final tokens in one leg, whatever the prompt."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    async def generate(
        self, leg: Leg, listener: Listener = always_wake
    ) -> AsyncGenerator[list[Burst], None]:
        async with aclosing(self._play(leg)) as bursts:
            async for burst in bursts:
                listener([burst])
                yield [burst]

    async def _play(self, leg: Leg) -> AsyncGenerator[Burst, None]:
        before, left = 0.0, leg.max_tokens
        for ms, tokens in self.tape.bursts():
            await asyncio.sleep(min((ms - before) / 1000, LONGEST_PAUSE))
            if len(tokens) > left:
                yield Burst(tokens[:left], "length")
                return
            yield Burst(tokens)
            before, left = ms, left - len(tokens)
        if self.tape.finish is None:
            raise _broken_off(self.tape.verdict)
        yield Burst([], self.tape.finish)


def _broken_off(verdict: str | None) -> Exception:
    """The error that an unfinished tape was recorded with, since it cannot be judged again."""
    cause = "The tape ends before its turn did, with this error."
    if verdict in REQUEST_STATUS:
        return RequestError(cause, None, verdict)
    if verdict in RETRYABLE_STATUS and verdict != "engine_failed":
        return TurnError(verdict, cause)
    return EngineFailed("the tape ends before its turn did")
