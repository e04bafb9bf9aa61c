"""Replicas: their health, and the choice among them."""
