"""Qwen's markers, besides the think block's."""

from parsers.markers import marker

TOOL_CALL = marker("<tool_call>")
TOOL_CALL_END = marker("</tool_call>")
TOOL_RESPONSE = marker("<tool_response>")
