"""Turns in files: recording, reading and replaying them."""
