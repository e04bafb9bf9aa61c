"""Compiles grammars, and masks the tokens that a sequence may not write."""
