"""Checks a whole tool loop, through the same code that serves requests."""

import asyncio
import contextlib
import shlex
import tempfile
from dataclasses import replace

from engine_adapter.pool.pool import Pool
from gateway.commands.doctor.findings import SEE_LOG, Finding, Status
from gateway.errors import GatewayError
from gateway.models.checkpoint import Checkpoint
from gateway.models.defaults import FIELDS
from gateway.models.served import ModelBackend
from gateway.request.request import TurnRequest
from gateway.settings import BackendSettings, Settings
from gateway.tapes.recorder import tape_of
from gateway.tapes.tape import tape_bytes
from gateway.turn.exchange import Exchange
from gateway.turn.parts import Outcome
from parsers.conversation import Conversation, Message, PastCall, Requirements

THINKING_BUDGET = 64
MAX_TOKENS = 192  # room for a whole call after the reasoning, in the wordiest format

# With no free text in its arguments, even a weak model reaches the end of the call.
_CITY = {"type": "string", "enum": ["Oslo", "Paris"]}
_FUNCTION = {
    "name": "get_weather",
    "description": "The weather in a city now.",
    "parameters": {
        "type": "object",
        "properties": {"city": _CITY},
        "required": ["city"],
        "additionalProperties": False,
    },
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = Message("user", "What is the weather like in Paris?")


async def round_trip(checkpoint: Checkpoint, pool: Pool, settings: BackendSettings) -> Finding:
    # Use the operator's request defaults, since an engine may refuse one of them.
    serving = Settings.model_construct(request_defaults=settings.request_defaults)
    backend, patience = ModelBackend(checkpoint, pool, serving), settings.stall_timeout
    exchanges: list[Exchange] = []

    async def ask(requirements: Requirements, *messages: Message) -> Outcome:
        request = TurnRequest(
            Conversation(messages, _TOOLS),
            requirements,
            sampling={"temperature": 0.0},
            max_tokens=MAX_TOKENS,
            thinking_budget=THINKING_BUDGET,
        )
        plan = replace(backend.plan(request), failovers=0)  # a failover would hide a failing engine
        exchange = Exchange([plan], 1, stream=True, client_timeout=patience)
        exchanges.append(exchange)
        async with contextlib.aclosing(exchange):
            while not exchange.done:
                await asyncio.wait_for(exchange.news(), patience)
                exchange.take()
        if exchange.error is not None:
            raise exchange.error
        return exchange.outcomes[0]

    saw = "Asked for a call, "
    try:
        one_call = Requirements(_TOOLS, "required", parallel=False, strict=True)
        first = await ask(one_call, _QUESTION)
        [call], said = first.verdict.calls, first.transcript
        saw = f"It called {call.name} with {call.arguments}. Given the result, "
        past = PastCall(call.id, call.name, call.arguments)
        second = await ask(
            Requirements(_TOOLS),
            _QUESTION,
            Message("assistant", said.content, said.reasoning, (past,)),
            Message("tool", '{"celsius": 21, "sky": "clear"}', call_id=call.id),
        )
    except GatewayError as error:
        cause, advice = _explain(error, settings)
        saw += f"the turn ended in {error.code}: {cause}"
        return Finding(Status.FAIL, saw, f"{advice} {_keep_tape(exchanges[-1])}".strip())
    if second.verdict.calls:
        saw += "it called again instead of answering."
        return Finding(Status.NOTE, saw, _keep_tape(exchanges[-1]))
    return Finding(Status.OK, f"{saw}it answered {second.transcript.content.strip()[:100]!r}.")


def _explain(error: GatewayError, settings: BackendSettings) -> tuple[str, str]:
    """An error's cause, without what it tells a client to do, and the advice for the operator."""
    cause = error.message.removesuffix(" Please retry your request.")
    if error.code.startswith("engine_"):
        return cause, SEE_LOG
    if error.code in ("reasoning_truncated", "truncated_tool_call"):
        cause = f"The model did not finish in the {MAX_TOKENS} tokens that this check allows."
    if error.param in FIELDS:
        return cause, f"Give --request-defaults a value of {error.param} that the engine takes."
    if error.code == "context_length_exceeded":
        return cause, "Give the engine a longer context."
    # The checkpoint's own format and template were proved against each other when it was loaded.
    given = {"--format": settings.format, "--chat-template": settings.chat_template}
    flags = " and ".join(flag for flag, value in given.items() if value)
    return cause, f"Try it without {flags}." if flags and error.retryable else ""


def _keep_tape(exchange: Exchange) -> str:
    """Write the turn's tape, if the model wrote anything. Returns a sentence on how to open it."""
    [turn] = exchange.turns
    if turn.first_token is None:
        return ""
    tape = tape_of(turn, exchange.verdict(turn), "doctor", with_prompt=True)
    try:
        with tempfile.NamedTemporaryFile(
            prefix="burstgate-doctor-", suffix=".jsonl", delete=False
        ) as file:
            file.write(tape_bytes(tape))
    except OSError as error:
        return f"The turn's tape could not be kept ({error.strerror}). Set TMPDIR to a folder."
    return f"See what the model wrote: burstgate inspect {shlex.quote(file.name)}"
