"""The client APIs. Each reads its requests into a `TurnRequest`, and writes its own replies."""
