"""Runs and talks to engines, in token ids. It knows no model's format, and is not public API."""
