"""From a request to a running sequence, and its results back from the step thread."""

import asyncio
import logging
import secrets

from engine_adapter.hosted.grammar.bans import Bans, word_tokens
from engine_adapter.hosted.grammar.compiler import CompilersBusy
from engine_adapter.hosted.grammar.constraint import Constraint, GrammarError
from engine_adapter.hosted.scheduling.sequence import Listener, Sequence
from engine_adapter.hosted.server import wire
from engine_adapter.hosted.startup import Hosted
from engine_adapter.protocol import Burst

log = logging.getLogger("burstgate.engine")

_Delivery = tuple[Listener, Burst | Exception]


class Intake:
    """Listeners are called on the event loop, which wakes once for all the results of a step."""

    def __init__(self, hosted: Hosted) -> None:
        self.hosted = hosted
        self._loop: asyncio.AbstractEventLoop
        self._results: list[_Delivery] = []  # used by the step thread alone
        hosted.engine.after_step = self._hand_over

    def read(self, body: bytes) -> wire.GenerateRequest:
        engine = self.hosted.engine
        return wire.read_request(body, engine.model.vocabulary_size, engine.max_length)

    async def submit(self, request: wire.GenerateRequest, listener: Listener) -> Sequence:
        """Raises `Refusal`. The caller cancels the sequence once it no longer listens."""
        hosted, self._loop = self.hosted, asyncio.get_running_loop()
        name = f"generate-tokens-{request.request_id or secrets.token_hex(8)}"
        prompt, params = request.token_ids, request.sampling_params
        stops, constraint = frozenset(params.stop_token_ids), None
        if outputs := params.structured_outputs:
            compiling = hosted.compiler.compile(outputs.structural_tag)
            try:
                grammar = await asyncio.wrap_future(compiling)  # cancelled if the client leaves
                constraint = Constraint(grammar, stops | hosted.eos)
                if outputs.already_written:
                    await asyncio.to_thread(constraint.resume, prompt[-outputs.already_written :])
            except Exception as error:
                if not isinstance(error, GrammarError | CompilersBusy):
                    log.error("the request %r failed: %s", name, type(error).__name__)
                raise refusal_of(error) from error
        stops, bans = stops if params.ignore_eos else stops | hosted.eos, None
        if params.min_tokens or params.bad_words:
            words = await asyncio.to_thread(word_tokens, hosted.tokenizer, params.bad_words)
            size = hosted.engine.model.vocabulary_size
            bans = Bans(size, len(prompt), params.min_tokens, stops, words)
        longest = hosted.engine.max_length
        sequence = Sequence(
            prompt,
            limit=min(longest, len(prompt) + (params.max_tokens or longest)),
            sampling=request.sampling(),
            stops=stops,
            listener=lambda result: self._results.append((listener, result)),
            constraint=constraint,
            bans=bans,
            request_id=name,
        )
        hosted.engine.submit(sequence)
        return sequence

    def _hand_over(self) -> None:
        if self._results:
            results, self._results = self._results, []
            self._loop.call_soon_threadsafe(_deliver, results)


def _deliver(results: list[_Delivery]) -> None:
    for listener, result in results:
        listener(result)


def refusal_of(error: Exception) -> wire.Refusal:
    match error:
        case wire.Refusal():
            return error
        case GrammarError():
            return wire.Refusal(str(error), "structured_outputs")
        case CompilersBusy():
            return wire.Refusal(str(error), status=503)
    return wire.Refusal(f"the engine failed on this request ({type(error).__name__})", status=500)
