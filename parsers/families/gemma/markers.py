"""Gemma's markers."""

from parsers.markers import ThinkBlock, marker

THOUGHT = ThinkBlock(marker("<|channel>"), marker("<channel|>"), label="thought\n")
CALL, CALL_END = marker("<|tool_call>"), marker("<tool_call|>")
QUOTE = marker('<|"|>')
PREFIX = "call:"  # before a name, in plain text
