"""Gemma's markers."""

from parsers.markers import marker

CALL, CALL_END = marker("<|tool_call>"), marker("<tool_call|>")
QUOTE = marker('<|"|>')
PREFIX = "call:"  # before a name, in plain text
