"""The format `glm`."""

from functools import partial

from parsers.description import Block, Calls, FormatDescription
from parsers.families.format import Format
from parsers.families.glm.grammar import glm_arguments
from parsers.families.glm.prompt import GlmRenderer
from parsers.grammar.described import DescribedGrammar

_DESCRIPTION = FormatDescription(
    "glm",
    Calls(
        "<tool_call>{name}{arguments}</tool_call>",
        "tagged",
        "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    ),
    # There is no end of a turn: the model begins that of whoever is to speak next.
    stops=("<|user|>", "<|observation|>", "<|endoftext|>"),
    awaits="<|observation|>",
    markers=(
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>"),
        *("<arg_value>", "</arg_value>", "<tool_response>"),
    ),
    reasoning=Block("<think>", "</think>"),
)

GLM = (
    Format(
        _DESCRIPTION,
        lambda evidence: evidence.uses("<arg_key>") and evidence.uses("<|observation|>"),
        results=("<tool_response>",),
        grammar=partial(DescribedGrammar, arguments=glm_arguments),
        renderer=GlmRenderer,
    ),
)
