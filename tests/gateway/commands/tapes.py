"""Constructed tapes, in the real vocabularies."""

from gateway.tapes.tape import Header, Tape
from gateway.turn.legs import LegRecord
from parsers.registry import marker_tokens, stop_tokens
from tests.support import turns
from tests.support.checkpoints import vocabulary


def timed(bursts, start=0.0, step=20.0):
    return [(start + step * number, burst) for number, burst in enumerate(bursts, 1)]


def construct(format, legs, finish="stop", verdict=None, **header):
    """A tape of these legs. In their place, a list of tokens makes one leg of mixed bursts."""
    if not (legs and isinstance(legs[0], LegRecord)):
        legs = [LegRecord(bursts=timed(turns.bursts(legs, "mixed")))]
    words = vocabulary(format)
    used = {
        token for leg in legs for _, burst in [(0, leg.injected), *leg.bursts] for token in burst
    }
    markers = marker_tokens(format, words)
    markers |= {text: token for text, token in words.markers.items() if token in used}
    defaults = {
        "in_reasoning": turns.opens_reasoning(format),
        "tools": turns.TOOLS,
        "stop_tokens": stop_tokens(format, words),
    }
    return Tape(
        Header(origin="constructed", format=format, **defaults | header),
        markers,
        {token: words.piece(token) for token in used},
        legs,
        finish,
        verdict,
    )
