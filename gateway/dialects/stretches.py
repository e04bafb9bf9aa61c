"""Reads a long history in stretches, of which all but the last were read on an earlier turn."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from gateway import limits
from gateway.errors import prompt_too_long
from gateway.json_text import json_bytes
from parsers.caches import DigestCache, salted
from parsers.conversation import Message

_STRETCH = 32  # items, and then as many more as it takes to reach a cut
_LARGEST = 1 << 20  # bytes; reading costs by the item, so there is little to gain from large ones
_OBJECT_BYTES = 256  # of a message, a call or an attachment, beside its texts


def _size_of(message: Message) -> int:
    texts = [message.content, message.reasoning, message.call_id]
    texts += (text for call in message.calls for text in (call.id, call.name, call.arguments))
    texts += (text for each in message.attachments for text in (each.url, each.param))
    objects = 1 + len(message.calls) + len(message.attachments)
    return sum(map(sys.getsizeof, texts)) + _OBJECT_BYTES * objects


HISTORY_CACHE = DigestCache[list[Message]](
    "histories", 64 << 20, lambda kept: sum(map(_size_of, kept))
)


def read_in_stretches(
    items: Sequence[Any],
    salt: str | None,
    read: Callable[[Sequence[Any], int], tuple[list[Message], bool]],
    is_cut: Callable[[Any, Any], bool],
) -> list[Message]:
    """`is_cut` says that nothing carries over from one item to the next. `read` is given a stretch
    and the index of its first item, and says beside its messages whether they are all it gives."""
    if len(items) > limits.MESSAGES:
        raise prompt_too_long(f"it has more than {limits.MESSAGES:,} messages.")
    messages: list[Message] = []
    start, end = 0, _STRETCH
    with salted(salt):
        while end < len(items):
            if is_cut(items[end - 1], items[end]):
                messages += _remembered(items[start:end], start, read)
                start, end = end, end + _STRETCH
            else:
                end += 1
    return messages + read(items[start:], start)[0]


def _remembered(
    items: Sequence[Any],
    start: int,
    read: Callable[[Sequence[Any], int], tuple[list[Message], bool]],
) -> list[Message]:
    source = json_bytes(items)
    if len(source) > _LARGEST:
        return read(items, start)[0]
    key = HISTORY_CACHE.key(f"{read.__module__} {start}", source)
    if kept := HISTORY_CACHE.find([key])[0]:
        return kept
    messages, is_all = read(items, start)
    if is_all:
        HISTORY_CACHE.keep(key, messages)
    return messages
