"""Chooses the sequences of each step, and allocates their cache."""
