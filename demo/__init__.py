"""`make demo`: three turns through the real gateway and the OpenAI SDK, with no model."""
