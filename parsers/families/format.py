"""What a family supplies for each of its formats. Shared code uses these, and never a name."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from parsers.conversation import Requirements
from parsers.grammar.elements import Alphabet, Element
from parsers.markers import THINK
from parsers.position import Position
from parsers.prompts.renderer import Renderer, Templates
from parsers.reading.lexer import Step
from parsers.reading.state import ReadState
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


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    detect: Callable[[Evidence], bool]  # whether a checkpoint may use this format
    markers: str  # one character for each; see `parsers.markers`
    stops: tuple[str, ...]  # the usual one first
    closer: str  # what the model writes to close its reasoning
    reader: Callable[[ReadState], Step[None]]
    grammar: Callable[[Alphabet, Requirements], TurnGrammar]
    # A renderer is imported only when this is called, so reading needs no Jinja or Harmony.
    renderer: Callable[[Vocabulary, Templates], Renderer]
    opener: str = f"{THINK}\n"  # what the model writes to open its reasoning, if the prompt has not
    answer_opener: str = ""  # what the model writes before the text of an answer
    # For checkpoints with a table of ranks and no `tokenizer.json`: the pattern of their words.
    words: str | None = None
