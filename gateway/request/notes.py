"""What a model is told in place of an attachment that it cannot be shown."""

import functools
import logging

from parsers.conversation import Attachment

log = logging.getLogger("burstgate")


def note(attachment: Attachment, why: str) -> str:
    """`why` is in the gateway's own words, and has nothing of the request in it."""
    return _note(attachment.kind, why)


@functools.cache  # so that the log has it once, and not on every turn of a conversation
def _note(kind: str, why: str) -> str:
    log.warning("The model gets a note in place of a %s: %s.", kind, why)
    return f"[A {kind} was here, but you cannot be shown it: {why}.]"
