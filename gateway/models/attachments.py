"""Puts a conversation's attachments into its prompt: each as an image, or as a note.

A client sends its whole history on every turn, so to refuse an old attachment is to end the
conversation. Only one that the user has just sent is refused, because the user can take it back.

An image is written into its message's text as a sealed id beyond the vocabulary, which identifies
the image. So the placeholders and the engine's list of images always match, however the
template orders or joins the messages.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from engine_adapter.protocol import Image
from gateway import limits
from gateway.errors import RequestError
from gateway.models.checkpoint import Checkpoint
from gateway.request.images import NewImage, NewImages, Unfit, check_image
from parsers.chat.content import note
from parsers.conversation import Attachment, Conversation, Message
from parsers.prompts import Prompt, PromptTooLong
from parsers.prompts.ids import Encoded, Ids
from parsers.prompts.seal import sealed

log = logging.getLogger("burstgate")

# Claude Code removes a refused attachment from its history only if the error has these words.
_REFUSALS = {
    "image": "Could not process image",
    "file": "Could not process PDF or other file",
    "sound": "Could not process audio",
    "video": "Could not process video",
    "part": "Could not process a part of this type",
}
_BLIND_ENGINES = {"hosted": "the hosted engine", "llamacpp": "llama.cpp"}


@dataclass(frozen=True, slots=True)
class Sight:
    """What a model can be shown, with the engines that it has now."""

    checkpoint: Checkpoint
    engine_images: int
    context_length: int
    image_tag: str = ""  # as in the engines' `Description`

    def write(
        self,
        conversation: Conversation,
        limit: int,
        salt: str | None,
        write_text: Callable[[Conversation, int], Prompt],
    ) -> tuple[Prompt, list[Image]]:
        """The prompt and its images, in `limit` tokens together. Raises what `write_text` does,
        `RequestError` and `NewImages`."""
        if not any(message.attachments for message in conversation.messages):
            return write_text(conversation, limit), []
        showing = _Showing(self, conversation, limit, salt)
        fresh = _just_sent(conversation.messages)
        messages = [
            showing.fill(message, place == fresh) if message.attachments else message
            for place, message in enumerate(conversation.messages)
        ]
        if showing.new:
            raise NewImages(showing.new)
        return showing.place(write_text(replace(conversation, messages=messages), showing.room))


class _Showing:
    """Turns one request's attachments into placeholders or notes, in order."""

    def __init__(
        self, sight: Sight, conversation: Conversation, limit: int, salt: str | None
    ) -> None:
        self.room = limit  # for the text, and one placeholder an image
        self.new: list[NewImage] = []  # those that have to be decoded first
        self._vision = sight.checkpoint.vision
        self._tag = sight.image_tag if _has_text(conversation, sight.image_tag) else ""
        self._first_id = len(sight.checkpoint.vocabulary)
        self._context_length = sight.context_length
        self._salt = salt
        self._numbered = bool(conversation.template_options.get("add_vision_id"))
        self._most = min(sight.engine_images, limits.IMAGES)
        self._images: list[Image] = []
        # Drop old images in batches, since each drop invalidates the prompt's cached prefix.
        counts = [_count_images(message) for message in conversation.messages]
        fresh = _just_sent(conversation.messages)
        excess, step = max(sum(counts) - self._most, 0), max(self._most // 2, 1)
        self._too_old = excess + -excess % step
        if fresh is not None and counts[fresh] <= self._most:
            self._too_old = min(self._too_old, sum(counts[:fresh]))

    def fill(self, message: Message, fresh: bool) -> Message:
        """The message with text for its attachments."""
        texts, done = [], 0
        for number, attachment in enumerate(message.attachments):
            texts.append(message.content[done : attachment.at])
            done = attachment.at
            try:
                texts.append(self._show(attachment, fresh))
            except Unfit as why:
                if fresh:
                    reason = f"{attachment.param}: {_REFUSALS[attachment.kind]}: {why}."
                    raise RequestError(reason, attachment.param) from None
                before, after = "\n" * bool(number or done), "\n" * (done < len(message.content))
                texts.append(before + note(attachment, str(why)) + after)
        return message._replace(content="".join(texts) + message.content[done:], attachments=())

    def place(self, prompt: Prompt) -> tuple[Prompt, list[Image]]:
        """The prompt with the model's own placeholder for each image's id."""
        if self._vision is None or not self._images:
            return prompt, []
        tokens, placed = prompt.tokens, []
        for at in [at for at, token in enumerate(tokens) if token >= self._first_id]:
            placed.append(replace(self._images[tokens[at] - self._first_id], at=at))
            tokens[at] = self._vision.placeholder
        return replace(prompt, ids=Ids.of([Encoded.of(tokens)])), placed

    def _show(self, attachment: Attachment, fresh: bool) -> str:
        vision = self._vision
        if attachment.kind != "image":
            raise Unfit("only text and images are supported")
        if vision is None:
            raise Unfit("this model is served without vision")
        if not self._most:
            raise Unfit("this model's engine takes no images")
        if self._too_old:
            self._too_old -= 1
            raise Unfit(f"no more than {self._most} images are shown at once")
        if self._tag:
            raise Unfit(
                f"the conversation has the text {self._tag[1:-1]!r} in angle brackets, which "
                "SGLang takes for one more image unless it has --mm-preprocess-cache-size-mb"
            )
        try:
            sound = check_image(attachment.url, self._salt)
        except NewImages as new:
            self.new += new.images
            return ""
        tokens = vision.tokens(sound.width, sound.height)
        if tokens >= self._context_length and not fresh:  # no shorter history would make room
            raise Unfit("it takes more tokens than the context has")
        self.room -= tokens - 1
        if self.room <= 0:
            raise PromptTooLong(self._context_length)
        ids = (vision.start, self._first_id + len(self._images), vision.end)
        self._images.append(Image(sound.url, sound.digest, tokens))
        label = f"Picture {len(self._images)}: " if self._numbered else ""
        return label + "".join(map(sealed, ids))


def _has_text(conversation: Conversation, text: str) -> bool:
    if not text:
        return False
    said = ((each.content, each.reasoning, each.calls) for each in conversation.messages)
    return any(
        text in str(each) for each in (*said, conversation.tools, conversation.answer_schema)
    )


def _count_images(message: Message) -> int:
    return sum(attachment.kind == "image" for attachment in message.attachments)


def _just_sent(messages: Sequence[Message]) -> int | None:
    """The index of the last user message, or None if it is part of a tool loop.

    A message that follows a result is in the loop too: Chat Completions has no images in
    results, so that is where agents put them, and some make a message of each.
    """
    spoken = [at for at, each in enumerate(messages) if each.role not in ("system", "developer")]
    while messages[-1].role == "assistant" and spoken and messages[spoken[-1]].role == "assistant":
        spoken.pop()  # a prefill
    if not spoken or messages[spoken[-1]].role != "user":
        return None
    earlier = (messages[at] for at in reversed(spoken[:-1]))
    roles = (each.role for each in earlier if not (each.role == "user" and each.attachments))
    return None if next(roles, None) == "tool" else spoken[-1]


def warn_if_blind(checkpoint: Checkpoint, engines: Sequence[str], engine_images: int) -> None:
    """Warn the operator if a model has vision, but will be shown no images."""
    kinds = {spec.partition("=")[0] for spec in engines}
    why = checkpoint.blindness
    if checkpoint.vision and (blind := sorted(kinds & _BLIND_ENGINES.keys())):
        why = f"{_BLIND_ENGINES[blind[0]]} is blind. Use vLLM or SGLang for them"
    elif checkpoint.vision and not engine_images:
        why = "its engine takes none"
    if why:
        log.warning("%s has vision, but it will be shown no images: %s.", checkpoint.name, why)
