"""Faster layers that take the place of transformers' own, and the portable form of each kernel."""
