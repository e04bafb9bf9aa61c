"""From a checkpoint to logits, and from logits to tokens."""
