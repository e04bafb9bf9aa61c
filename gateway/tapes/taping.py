"""From a finished turn to its tape. That takes a while for a long one, so do it in a thread."""

import logging
from dataclasses import replace

from gateway.tapes.replay import ReplayEngine
from gateway.tapes.tape import Header, Tape, TapeError
from gateway.turn.turn import Turn
from parsers.position import Position
from parsers.registry import marker_tokens

log = logging.getLogger("burstgate")


def tape_of(turn: Turn, verdict: str, request_id: str, *, with_prompt: bool = False) -> Tape:
    plan, requirements = turn.plan, turn.plan.rules.requirements
    allowed = [tool["function"]["name"] for tool in requirements.tools]
    header = Header(
        origin="recorded",
        format=plan.format,
        in_reasoning=plan.position is Position.REASONING,
        model=plan.model,
        engine=plan.engine_kind,
        request_id=request_id,
        tools=[dict(tool) for tool in plan.tools],
        past_calls=plan.past_calls,
        prefill=plan.prefill,
        tool_choice=requirements.choice,
        tool_name=requirements.name,
        allowed_tools=allowed if len(allowed) < len(plan.tools) else None,
        parallel_tool_calls=requirements.parallel,
        strict_tools=requirements.strict,
        answer_schema=None
        if requirements.answer_schema is None
        else dict(requirements.answer_schema),
        answer_pattern=dict(requirements.answer_pattern or {}) or None,
        on_truncation=plan.rules.on_truncation,
        invalid_calls=plan.rules.invalid_calls,
        tool_deltas="eager" if plan.eager else "held",
        probe=plan.rules.probe,
        max_tokens=plan.max_tokens,
        min_tokens=plan.sampling.min_tokens,
        ignore_eos=plan.sampling.ignore_eos,
        stop=list(plan.stop),
        stop_tokens=list(plan.stop_tokens),
        prompt=list(plan.prompt) if with_prompt else None,
    )
    if isinstance(plan.engine, ReplayEngine):  # a replay makes no tokens a model's
        source = plan.engine.tape.header
        header.origin, header.note = source.origin, f"A replay. {source.note or ''}".strip()
    bursts = turn.bursts.by_leg(turn.started)
    legs = [replace(leg, bursts=its) for leg, its in zip(turn.legs, bursts, strict=True)]
    used = {*turn.bursts.tokens, *(token for leg in legs for token in leg.injected)}
    markers = marker_tokens(plan.format, plan.vocabulary)
    if plan.plain:
        header.plain, header.hidden_tokens = True, sorted(used.intersection(plan.plain.hidden))
    else:
        known = {*markers.values(), *plan.stop_tokens}
        header.hidden_tokens = sorted(used.intersection(plan.vocabulary.controls) - known)
    pieces = {token: plan.vocabulary.piece(token) for token in used}
    markers |= {text: token for text, token in plan.vocabulary.markers.items() if token in used}
    return Tape(header, markers, pieces, legs, turn.transcript.ending, verdict)


def warn_of_no_tape(request_id: str, error: Exception) -> None:
    """Any other error's message might quote the turn."""
    why = error if isinstance(error, TapeError) else getattr(error, "strerror", None)
    log.warning("no tape for %s: %s", request_id, why or type(error).__name__)
