"""The format `kimi_k2`, of K2 to K2.7."""

from parsers.description import Block, Calls, FormatDescription
from parsers.families.format import Format
from parsers.families.kimi.prompt import KimiRenderer

_DESCRIPTION = FormatDescription(
    "kimi_k2",
    Calls(
        "<|tool_call_begin|>functions.{name}:{index}"
        "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        open="<|tool_calls_section_begin|>",
        close="<|tool_calls_section_end|>",
    ),
    stops=("<|im_end|>", "[EOS]"),
    markers=(
        *("<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        "<|im_system|>",
    ),
    reasoning=Block("<think>", "</think>"),
)

KIMI = (
    Format(
        _DESCRIPTION,
        lambda evidence: evidence.uses("<|tool_call_argument_begin|>"),
        results=("<|im_system|>",),
        renderer=KimiRenderer,
    ),
)
