"""A message's content, from the parts that a client sends: text, and attachments among it."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from parsers.chat.fields import field_path, refusal
from parsers.conversation import Attachment, AttachmentKind, Message, Role

log = logging.getLogger("burstgate")

Passage: TypeAlias = str | Attachment

_TEXT_KEYS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    "refusal": "refusal",
    "encrypted_content": "encrypted_content",  # between Codex's agents this is plain text
}
# Proxies pass one API's parts on in another, so every API takes all of these.
_ATTACHMENTS: Mapping[str, AttachmentKind] = {
    **dict.fromkeys(("image_url", "input_image", "image"), "image"),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), "file"),
    **dict.fromkeys(("input_audio", "audio_url"), "sound"),
    **dict.fromkeys(("video_url", "input_video_reference"), "video"),
}


def read_content(content: object, *at: str | int) -> list[Passage]:
    """A string, null, or a list of parts. `at` is where it stands."""
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list):
        raise refusal(field_path(*at), "Input should be a valid string, or a list of parts")
    passages: list[Passage] = []
    for place, part in enumerate(content):
        if isinstance(part, dict):
            kind = str(part.get("type", "text"))
            if kind not in _TEXT_KEYS:
                passages.append(attachment(part, *at, place))
                continue
            part = part.get(_TEXT_KEYS[kind])
        if not isinstance(part, str):
            raise refusal(field_path(*at), "a text part has no text")
        passages.append(part)
    return passages


def attachment(part: Any, *at: str | int) -> Attachment:
    """Any part that is not text, even of an unknown type. Nothing is refused here, because only
    an attachment in the user's newest message may fail a request."""
    match part:
        case {"source": {"type": "base64", "data": str(data)}}:
            url = f"data:;base64,{data}"  # its type is read from the data
        case (
            {"image_url": str(url)}
            | {"image_url": {"url": str(url)}}
            | {"source": {"url": str(url)}}
        ):
            pass
        case _:
            url = ""
    return Attachment(_ATTACHMENTS.get(str(part["type"]), "part"), url, field_path(*at))


def message_of(role: Role, passages: Sequence[Passage], call_id: str = "") -> Message:
    """Texts are joined by a newline. An image needs none, as in the makers' templates."""
    if len(passages) == 1 and isinstance(passages[0], str):
        return Message(role, passages[0], "", (), call_id)
    if role not in ("user", "tool"):
        return Message(role, plain_text(passages), call_id=call_id)
    texts, attachments, length, gap = [], [], 0, ""
    for passage in passages:
        if isinstance(passage, str):
            texts.append(gap + passage)
            length, gap = length + len(texts[-1]), "\n"
        else:
            attachments.append(replace(passage, at=length))
            gap = ""
    return Message(role, "".join(texts), call_id=call_id, attachments=tuple(attachments))


def plain_text(passages: Iterable[Passage]) -> str:
    """For a system or assistant message, in which no model was taught to find an attachment."""
    why = "only a user or a tool can send one"
    return "\n".join([each if isinstance(each, str) else note(each, why) for each in passages])


def note(attachment: Attachment, why: str) -> str:
    """What a model is told in place of an attachment. `why` is logged, so it quotes no request."""
    return _note(attachment.kind, why)


@functools.cache  # so that the log has it once, and not on every turn of a conversation
def _note(kind: str, why: str) -> str:
    what = "an image" if kind == "image" else f"a {kind}"
    log.warning("The model gets a note in place of %s: %s.", what, why)
    return f"[{what.capitalize()} was here, but you cannot be shown it: {why}.]"
