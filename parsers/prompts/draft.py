"""A prompt that is written but not yet tokenised."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from parsers.conversation import Conversation
from parsers.position import Position


@dataclass(frozen=True, slots=True)
class Draft:
    parts: Sequence[str | Sequence[int]]  # sealed text, or tokens that are already known
    position: Position


class Renderer(Protocol):
    def render(self, conversation: Conversation) -> Draft:
        """Write a tidy conversation, up to where the model's turn begins."""
