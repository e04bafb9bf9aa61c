"""What clients see. Its public surface is the `burstgate` command and the HTTP routes."""
