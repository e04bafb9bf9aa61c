"""What there is to see on tapes, in a terminal or as a page."""
