"""Reads the messages and tools of OpenAI's Chat Completions, and refuses bad ones by field."""
