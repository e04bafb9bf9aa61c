"""Moonshot's Kimi K2."""
