"""A format: its description, and the reader, grammar and renderer that come from that.

A family supplies code only for what is its own: how to detect it, and the faults of its prompts.
Shared code uses these, and never a name.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from parsers.conversation import Requirements
from parsers.description import FormatDescription
from parsers.grammar.described import DescribedGrammar
from parsers.grammar.elements import Alphabet, Element
from parsers.markers import marker
from parsers.position import Position
from parsers.prompts.renderer import Renderer, Templates
from parsers.prompts.templated import TemplateRenderer
from parsers.reading.lexer import Step
from parsers.reading.messages import MessageReader
from parsers.reading.state import ReadState
from parsers.reading.think import ThinkReader
from parsers.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Evidence:
    """What a checkpoint's files show of its format.

    The template counts most, because it shows what a model was tuned to write. A vocabulary or an
    architecture may be borrowed: the R1 distills are Qwen2 and Llama models that speak as R1 does.
    """

    template: str | None
    markers: Collection[str]  # the vocabulary's added tokens
    model_type: str

    def uses(self, marker: str) -> bool:
        """Whether the marker has a token, and is in the template if there is one."""
        return marker in self.markers and (self.template is None or marker in self.template)


class TurnGrammar(Protocol):
    def rest(self, position: Position) -> Element:
        """Every way to finish a turn from `position`."""


@dataclass(frozen=True)
class Format:
    description: FormatDescription
    detect: Callable[[Evidence], bool] = lambda _: False  # whether a checkpoint may use it
    results: tuple[str, ...] = ()  # what a tool's result begins with, if a model makes one up
    is_derived: bool = False
    turn: Callable[[ReadState], Step[None]] | None = None  # a family's own reader of a turn
    grammar: Callable[[Alphabet, Requirements, FormatDescription], TurnGrammar] = DescribedGrammar
    renderer: Callable[[Vocabulary, Templates, FormatDescription], Renderer] = TemplateRenderer

    @property
    def name(self) -> str:
        return self.description.name

    @cached_property
    def markers(self) -> str:
        """One character for each. See `parsers.markers`."""
        return "".join(map(marker, self.description.markers))

    @cached_property
    def marked(self) -> FormatDescription:
        return self.description.marked()

    @cached_property
    def reader(self) -> Callable[[ReadState], Step[None]]:
        if self.turn:
            return self.turn
        if self.description.has_messages:
            return MessageReader(self.marked)
        return ThinkReader(self.marked, self.results, self.is_derived)

    def rest_of_turn(self, alphabet: Alphabet, requirements: Requirements, at: Position) -> Element:
        """The grammar of every way to finish a turn that meets the requirements."""
        return self.grammar(alphabet, requirements, self.marked).rest(at)
