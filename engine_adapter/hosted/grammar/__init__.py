"""Compiling grammars, and holding sequences to them."""
