"""Loads a model, runs it over a paged cache, and samples its tokens."""
