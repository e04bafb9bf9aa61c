"""Clients' JSON Schemas, as the reader, the grammar, the prompt and the verdict need them."""
