"""Logprobs are written once, and then put into each frame that has them."""

import json

import pytest

from gateway.apis.replies import JsonList, dumps, logprob_entries
from gateway.turn.parts import TokenLogprob

AWKWARD = "\0[\u2028\u0085é%b"


def test_written_lists_go_into_their_own_places_on_one_line():
    scored = logprob_entries([TokenLogprob(AWKWARD.encode(), -1.0, [b"\0"], [-2.0])] * 2)
    text = dumps({AWKWARD: scored, "b": [JsonList(), JsonList([b"1", b"2"])], "c": AWKWARD})
    top = [{"token": "\0", "logprob": -2.0, "bytes": [0]}]
    entry = {"token": AWKWARD, "logprob": -1.0, "bytes": [*AWKWARD.encode()], "top_logprobs": top}
    assert json.loads(text) == {AWKWARD: [entry] * 2, "b": [[], [1, 2]], "c": AWKWARD}
    assert len(text.decode().splitlines()) == 1


def test_what_has_no_json_is_still_refused():
    with pytest.raises(TypeError):
        dumps([JsonList(), object()])
