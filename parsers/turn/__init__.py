"""A turn as a whole: the fold of its events, and the verdict on it."""
