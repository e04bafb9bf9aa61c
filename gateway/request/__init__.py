"""What a client asked for, checked once."""
