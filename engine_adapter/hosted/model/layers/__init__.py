"""Faster replacements for transformers' layers, and the portable form of each kernel."""
