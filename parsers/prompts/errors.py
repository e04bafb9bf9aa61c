"""Why a conversation has no prompt. Sending it again does not help."""


class PromptError(Exception):
    """The conversation cannot be written. `param` names the request field to change."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class PromptTooLong(PromptError):
    """The prompt has more tokens than the limit. It was not counted to its end."""

    def __init__(self, limit: int) -> None:
        # Coding agents know these first four words, and compact their history on them.
        super().__init__(
            f"prompt is too long: it has more than {limit} tokens. Shorten the messages or tools.",
            "messages",
        )
        self.limit = limit
