"""Engines that run as child processes, and their supervision."""
