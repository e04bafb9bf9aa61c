"""The engines' wire protocols."""
