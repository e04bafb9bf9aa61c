"""DeepSeek, from R1 to V4.1."""
