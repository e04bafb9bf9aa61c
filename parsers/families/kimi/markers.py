"""Kimi's markers, besides the think block's."""

from parsers.markers import marker

SECTION = marker("<|tool_calls_section_begin|>")
SECTION_END = marker("<|tool_calls_section_end|>")
CALL = marker("<|tool_call_begin|>")
ARGUMENTS = marker("<|tool_call_argument_begin|>")
CALL_END = marker("<|tool_call_end|>")
RESULT = marker("<|im_system|>")

# Models also spell the section's markers in the singular, for which there are no tokens.
MISSPELT_SECTION = marker("<|tool_call_section_begin|>")
MISSPELT_SECTION_END = marker("<|tool_call_section_end|>")
