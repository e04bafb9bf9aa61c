"""The interface of a renderer, which writes a conversation as text in one format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

from parsers.conversation import Conversation
from parsers.position import Position


@dataclass(frozen=True, slots=True)
class Templates:
    """The chat templates that there are for a checkpoint."""

    own: str | None = None
    override: str | None = None  # the operator's, to use in its place
    variables: Mapping[str, Any] = field(default_factory=dict)  # such as `bos_token`

    @property
    def source(self) -> str | None:
        return self.own if self.override is None else self.override


class TemplateRefusal(Exception):
    """The template failed on these variables."""


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str  # sealed
    position: Position
    skips_reasoning: bool = False  # thinking is off, and the template has no switch for it


class Omission(Enum):
    """A part of a tool loop that a chat template leaves out. Its value names it in a message."""

    TOOLS = "the tools"
    CALLS = "past calls"
    RESULTS = "the tags around results"
    ESCAPES = "the escapes in past calls' strings"


class Renderer(Protocol):
    omissions: tuple[Omission, ...]  # what the template leaves out, and the renderer writes instead

    def render(self, conversation: Conversation) -> Rendered:
        """Write a tidy conversation, up to where the model's turn begins."""
