"""Tools, calls and results for a template that knows only system, user and assistant text.

A template that does not list the tools cannot be trusted with calls either: R1's loses its place
in a second round, the distills' drops calls that have content, and SmolLM2's drops them all. So the
format spells all three into ordinary messages, and the template lays those out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeAlias

from parsers.conversation import Conversation
from parsers.prompts.seal import Seal

ApplyTemplate: TypeAlias = Callable[[Conversation], str]


class ToolText(ABC):
    template: ClassVar[str]  # for a checkpoint that has none

    def __init__(self, seal: Seal, sample: str) -> None:
        """`sample` is what the template itself makes of two calls and their results."""
        self._seal = seal
        self._sample = sample

    @abstractmethod
    def write(self, conversation: Conversation, apply_template: ApplyTemplate) -> str:
        """The sealed prompt."""
