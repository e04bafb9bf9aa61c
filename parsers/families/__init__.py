"""A folder for each model family, with all that is particular to it."""
