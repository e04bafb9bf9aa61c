"""The format `gemma4`."""

from functools import partial

from parsers.description import Block, Calls, FormatDescription
from parsers.families.format import Format
from parsers.families.gemma.grammar import gemma_arguments
from parsers.families.gemma.prompt import GemmaRenderer
from parsers.grammar.described import DescribedGrammar

_DESCRIPTION = FormatDescription(
    "gemma4",
    Calls("<|tool_call>call:{name}{arguments}<tool_call|>", "braces"),
    # Results stand inside the model's turn, so after its calls it stops by opening the first.
    stops=("<turn|>", "<|tool_response>", "<eos>"),
    awaits="<|tool_response>",
    markers=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    reasoning=Block("<|channel>thought\n", "\n<channel|>"),
)

GEMMA = (
    Format(
        _DESCRIPTION,
        lambda evidence: evidence.uses("<|turn>") and evidence.uses("<|tool_call>"),
        grammar=partial(DescribedGrammar, arguments=gemma_arguments),
        renderer=GemmaRenderer,
    ),
)
