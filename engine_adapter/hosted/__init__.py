"""The hosted engine: torch and xgrammar behind vLLM's token endpoint. See docs/engine.md.

This module and `options` import no torch, so the command line can load without it.
"""
