"""Google's Gemma 4."""
