"""A long history is read in stretches, which makes no difference to what is read."""

import json
import random
import tracemalloc

import pytest

from benchmarks.histories import SHAPES
from gateway.dialects import chat, messages, responses, stretches
from gateway.dialects.stretches import HISTORY_CACHE
from gateway.errors import RequestError
from gateway.tapes.playback import NO_FLAGS

pytestmark = pytest.mark.parametrize("shape", SHAPES[1:], ids=lambda shape: shape.name)


def read(shape, items, **more):
    dialect = {"messages": messages, "responses": responses}.get(shape.dialect, chat)
    return dialect.read(shape.body(items) | more, "any", NO_FLAGS)[0].conversation


def odd_items(shape):
    """Those that join a turn, end one, or do more than give a message."""
    said = [{"role": role, "content": role} for role in ("user", "assistant", "system")]
    if shape.dialect == "responses":
        return [*said, {"type": "additional_tools", "tools": [{"type": "function", "name": "f"}]}]
    if shape.dialect == "messages":
        return [*said, {"role": "user", "content": []}]
    old = {"role": "assistant", "function_call": {"name": "f"}}
    return [*said, old, {"role": "function", "name": "get_weather", "content": "1"}]


def test_stretches_give_what_one_reading_does(shape, monkeypatch):
    chance, hits = random.Random(1), HISTORY_CACHE.hits
    for _ in range(10):
        items = [each for n in range(12) for each in shape.step(str(n))]
        for odd in odd_items(shape) * 3:
            items.insert(chance.randrange(len(items)), odd)
        monkeypatch.setattr(stretches, "_STRETCH", len(items))
        whole = read(shape, items)
        monkeypatch.setattr(stretches, "_STRETCH", 1)
        assert read(shape, items) == read(shape, items) == whole
    assert HISTORY_CACHE.hits > hits


def test_a_salt_has_stretches_of_its_own_and_a_refusal_names_its_place(shape):
    items = [each for n in range(40) for each in shape.step(str(n))]
    read(shape, items)
    hits = HISTORY_CACHE.hits
    read(shape, items, cache_salt=shape.name)
    assert HISTORY_CACHE.hits == hits
    items[50] = {"role": "wizard", "content": ""}
    with pytest.raises(RequestError, match=r"\[50\]\.role"):
        read(shape, items)


def test_many_attachments_take_no_more_memory_than_is_counted(shape):
    part = {
        "messages": {"type": "image", "source": {"type": "url", "url": "https://example.com/a"}},
        "responses": {"type": "input_image", "image_url": "https://example.com/a"},
    }.get(shape.dialect, {"type": "image_url", "image_url": {"url": "https://example.com/a"}})
    exchange = [{"role": "user", "content": [part] * 50}, {"role": "assistant", "content": "So."}]
    text = json.dumps([*exchange * 40, {"role": "user", "content": "Well?"}])
    read(shape, json.loads(text)[:1])
    HISTORY_CACHE.resize(64 << 20)
    tracemalloc.start()
    try:
        read(shape, json.loads(text))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.3 * HISTORY_CACHE.size < held < 1.2 * HISTORY_CACHE.size
