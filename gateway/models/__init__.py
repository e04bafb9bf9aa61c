"""A model, and the engines that serve it."""
