"""Shows tapes, in a terminal or as an HTML page."""
