"""Checks a whole tool loop, through the same code that serves requests."""

import asyncio
import contextlib
from dataclasses import replace

from engine_adapter.pool.pool import Pool
from gateway.commands.doctor.findings import Finding, Status
from gateway.errors import GatewayError
from gateway.models.checkpoint import Checkpoint
from gateway.models.defaults import FIELDS
from gateway.models.served import ModelBackend
from gateway.request.request import TurnRequest
from gateway.settings import BackendSettings, Settings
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
        cause = error.message.removesuffix(" Please retry your request.")
        return Finding(Status.FAIL, f"{saw}the turn ended in {error.code}: {cause}", _advice(error))
    if second.verdict.calls:
        advice = "Check that the chat template shows tool results to the model."
        return Finding(Status.NOTE, f"{saw}it called again instead of answering.", advice)
    return Finding(Status.OK, f"{saw}it answered {second.transcript.content.strip()[:100]!r}.")


def _advice(error: GatewayError) -> str:
    if error.code.startswith("engine_"):
        return "Read the engine's log."
    if error.param in FIELDS:
        return f"Give --request-defaults a value of {error.param} that the engine takes."
    return (
        "Fix any failure above. Then check --format, and that the model was tuned to call tools. "
        "To see such a turn, use serve --record DIR and burstgate inspect."
    )
