"""Log lines, metrics and traces. None of them holds a prompt's or a reply's text."""
