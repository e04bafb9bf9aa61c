"""Reasoning in a field that every client sends back: `encrypted_content`, or a `signature`.

Despite those names this is only an encoding, and keeps nothing from the client.
"""

import base64

_PREFIX = "burstgate.1."


def encode(reasoning: str) -> str:
    return _PREFIX + base64.urlsafe_b64encode(reasoning.encode()).decode()


def decode(carried: str | None) -> str:
    """The reasoning, or nothing if another server wrote the field."""
    if carried is None or not carried.startswith(_PREFIX):
        return ""
    try:
        return base64.urlsafe_b64decode(carried.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
