"""Sums up a folder of tapes, in a terminal or as one page."""
