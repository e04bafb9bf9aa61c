"""Grammars for a whole turn, or for what remains of one, as xgrammar structural tags.

One grammar covers reasoning, answer and calls, so an engine never switches grammars within a leg
and a burst that crosses `</think>` is nothing special. A grammar never names a stop token: engines
allow one where the grammar ends, and vLLM fails a request whose grammar asks for one.
"""
