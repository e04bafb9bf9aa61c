"""Reads the output of reasoning models from token ids, the same way for any bursts."""

from parsers.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Content,
    Event,
    Finish,
    Reasoning,
    Repair,
)
from parsers.stream import StreamParser
from parsers.vocabulary import Vocabulary

__all__ = [
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Content",
    "Event",
    "Finish",
    "Reasoning",
    "Repair",
    "StreamParser",
    "Vocabulary",
]
