"""How a turn's tokens are drawn: what the request asks, as far as the engine can do it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from engine_adapter.errors import not_supported
from engine_adapter.protocol import Sampling
from gateway.errors import RequestError
from gateway.request.request import TurnRequest

_NEUTRAL = Sampling()


def refuse_what_is_lacking(request: TurnRequest, unsupported: Mapping[str, str]) -> None:
    for name, value in request.sampling.items():
        if name in unsupported and value != getattr(_NEUTRAL, name):
            raise RequestError(not_supported(name, unsupported[name]), name)
    if request.constraint and (engine := unsupported.get("structured_outputs")):
        raise RequestError(not_supported(request.constraint, engine), request.constraint)


def settle_sampling(request: TurnRequest, defaults: Sampling, stops: Sequence[int]) -> Sampling:
    """`stops` are the tokens that end a turn whatever the request says."""
    sampling = replace(defaults, **request.sampling)
    if sampling.ignore_eos and sampling.stop_token_ids:
        raise RequestError("stop_token_ids cannot be used with ignore_eos.", "stop_token_ids")
    if request.max_tokens and sampling.min_tokens > request.max_tokens:
        raise RequestError("min_tokens is above the request's token limit.", "min_tokens")
    return replace(sampling, stop_token_ids=tuple(sorted({*sampling.stop_token_ids} - {*stops})))


def check_tokens(sampling: Sampling, vocabulary_size: int) -> None:
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        if any(token >= vocabulary_size for token in getattr(sampling, name)):
            raise RequestError(f"{name} names a token outside the vocabulary.", name)


def for_leg(sampling: Sampling, written: int, room: int) -> Sampling:
    """An engine counts `min_tokens` from the start of its leg, and the client from the turn's."""
    if not sampling.min_tokens:
        return sampling
    return replace(sampling, min_tokens=min(max(sampling.min_tokens - written, 0), room))
