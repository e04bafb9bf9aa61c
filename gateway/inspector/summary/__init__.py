"""What many tapes add up to, in a terminal or as one page."""
