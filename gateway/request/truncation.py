"""The Responses API's `truncation: "auto"`: drop the oldest messages until the prompt fits."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from gateway.errors import RequestError
from gateway.request.request import TurnRequest
from parsers.prompts.history import last_index

_REPLY_SHARE = 8  # the reply is left an eighth of the context, or its token limit if that is less


def truncated(
    request: TurnRequest, context: int, write: Callable[[TurnRequest, int], object]
) -> TurnRequest:
    """`write` writes a request's prompt within a token limit, or raises `RequestError`.

    The opening system messages and the user's newest message always stay, and a result goes
    together with its call.
    """
    messages = request.conversation.messages
    limit = context - min(request.max_tokens or context, context // _REPLY_SHARE)
    latest = last_index(messages, "user")  # which may be another agent's message, or a note
    asked = (at for at, message in enumerate(messages) if message == request.question)
    question = max(asked, default=latest)
    roles = [message.role for message in messages]
    opening = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), 0)
    # The places where the history may begin: a question, or a step since the newest question.
    starts = [
        at
        for at, role in enumerate(roles)
        if role == "user" or (role == "assistant" and at > question)
    ]
    staying = {*range(opening), question, latest}

    def starting_at(start: int) -> TurnRequest:
        kept = [m for at, m in enumerate(messages) if at in staying or at >= start]
        return replace(request, conversation=replace(request.conversation, messages=kept))

    def fits(start: int) -> bool:
        try:
            write(starting_at(start), limit)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False
        return True

    if not starts or fits(0):
        return request
    return starting_at(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
