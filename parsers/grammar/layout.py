"""How a format with a think block lays its calls out."""

from collections.abc import Callable
from dataclasses import dataclass

from parsers.grammar.arguments import json_arguments
from parsers.grammar.ebnf import Ebnf
from parsers.grammar.elements import Alphabet
from parsers.markers import THINK_TAGS, ThinkBlock
from parsers.schemas.tool import ToolSchema


@dataclass(frozen=True, slots=True)
class Layout:
    """The one spelling that grammars ask for. Readers accept many more."""

    call: tuple[str, str, str]  # before the name, between it and the arguments, and after them
    arguments: Callable[[Ebnf, Alphabet, ToolSchema], str] = json_arguments
    section: tuple[str, str] = ("", "")  # around all the calls
    name_suffix: str = ""  # in EBNF: what follows a name, and differs from call to call
    block: ThinkBlock = THINK_TAGS
