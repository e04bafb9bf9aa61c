"""The server that clients call. Only the `burstgate` command and the HTTP routes are public."""
