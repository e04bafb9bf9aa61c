"""One reply, from its plan to its verdict, with no HTTP."""
