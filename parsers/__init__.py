"""What a format looks like."""
