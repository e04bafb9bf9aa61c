"""The routes, and the bounds in front of them."""
