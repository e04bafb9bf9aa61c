"""What all families share in reading a model's output."""
