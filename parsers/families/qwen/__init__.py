"""Qwen3, Qwen3-Coder and Qwen3.5."""
