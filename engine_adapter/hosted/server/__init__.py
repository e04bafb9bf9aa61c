"""The engine's process, and its HTTP routes."""
