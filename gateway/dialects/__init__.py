"""The client APIs. Each one is a translation to and from the one turn."""
