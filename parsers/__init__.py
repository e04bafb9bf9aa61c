"""Chat models' prompts and output as token ids, with no server and no torch.

`ChatCodec` works on whole turns, and `StreamParser` reads one turn while it streams.
"""

from typing import TYPE_CHECKING, Any

from parsers.conversation import PromptError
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

if TYPE_CHECKING:
    from parsers.checkpoint import CheckpointError
    from parsers.codec import ChatCodec, FailedTurn, Reply, Rollout

__all__ = [
    "CallArguments",
    "CallEnd",
    "CallStart",
    "ChatCodec",
    "CheckpointError",
    "Content",
    "Event",
    "FailedTurn",
    "Finish",
    "PromptError",
    "Reasoning",
    "Repair",
    "Reply",
    "Rollout",
    "StreamParser",
    "Vocabulary",
]


def __getattr__(name: str) -> Any:
    """Import the codec on first use, so that `StreamParser` needs only tokenizers and orjson."""
    if name not in __all__:
        raise AttributeError(f"module 'parsers' has no attribute {name!r}")
    from parsers import checkpoint, codec

    return getattr(checkpoint if name == "CheckpointError" else codec, name)
