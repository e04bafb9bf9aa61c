"""A GGUF's header holds all that the gateway needs of a checkpoint. Its weights are never read."""
