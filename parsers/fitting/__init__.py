"""Finds the format that fits a checkpoint, and proves that it does."""
