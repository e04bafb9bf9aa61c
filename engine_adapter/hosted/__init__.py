"""The hosted engine: torch and xgrammar behind vLLM's token endpoint.

docs/reference/hosted-engine.md describes it.
This module and `options` import no torch, so the command line can load without it.
"""
