"""Which sequences run in a step, and whose memory they use."""
