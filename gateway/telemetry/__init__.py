"""What an operator is told of each request: log lines, metrics and traces. None holds its text."""
