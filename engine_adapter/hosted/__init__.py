"""The hosted engine: torch and xgrammar behind vLLM's token endpoint.

docs/reference/hosted-engine.md describes it.
This module, `options` and `support` import no torch, so the command line can load without it.
"""
