"""Harmony's markers."""

from parsers.markers import marker

START = marker("<|start|>")
CHANNEL = marker("<|channel|>")
CONSTRAIN = marker("<|constrain|>")
MESSAGE = marker("<|message|>")
END = marker("<|end|>")
