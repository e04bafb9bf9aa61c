"""Tools, calls and results as ordinary messages, for a template that leaves some of them out.

SmolLM3's template lists the tools, but writes an empty turn for a call and gives its result as the
user's next question. The model then calls again and again. So the format spells out what is
missing, and the template lays out the messages.

A template that does not list the tools cannot be trusted with calls either: R1's loses its place
in a second round, the distills' drops calls that have content, and SmolLM2's drops them all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import ClassVar, TypeAlias

from parsers.conversation import Conversation
from parsers.prompts.renderer import Omission
from parsers.prompts.seal import Seal

ApplyTemplate: TypeAlias = Callable[[Conversation], str]


class ToolText(ABC):
    template: ClassVar[str]  # for a checkpoint that has none

    def __init__(self, seal: Seal, sample: str, omissions: Collection[Omission]) -> None:
        """`sample` is what the template itself makes of two calls and their results."""
        self._seal = seal
        self._sample = sample
        self._omissions = omissions

    @abstractmethod
    def write(self, conversation: Conversation, apply_template: ApplyTemplate) -> str:
        """The sealed prompt."""
