"""`--request-defaults`: the operator's values for the fields that a request leaves out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine_adapter.errors import StartupError
from gateway.apis.chat.request import ChatRequest
from gateway.errors import RequestError
from gateway.request.request import TurnRequest
from parsers.chat.fields import validated
from parsers.prompts import PromptError

FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("max_tokens", "max_completion_tokens"),
    *("reasoning_effort", "thinking_token_budget", "chat_template_kwargs"),
)


class RequestDefaults:
    """Defaults have the names and bounds of Chat Completions, and apply in every API."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        """Raises `StartupError`."""
        for name in fields:
            if name not in FIELDS:
                raise StartupError(
                    f"--request-defaults cannot set {name!r}. It takes {', '.join(FIELDS)}."
                )
        body = {**fields, "messages": [{"role": "user"}]}
        try:
            self._given = validated(ChatRequest, body).turn_request()
        except (RequestError, PromptError) as error:
            raise StartupError(f"--request-defaults: {error.message}") from None
        self.sampling = self._given.sampling

    def fill(self, request: TurnRequest) -> TurnRequest:
        ours, theirs = self._given.conversation, request.conversation
        # A request's effort overrides the default switch, and its `thinking: false` the effort.
        asked = theirs.thinking is not None or theirs.effort is not None
        conversation = replace(
            theirs,
            thinking=theirs.thinking if asked else ours.thinking,
            effort=theirs.effort or (None if theirs.thinking is False else ours.effort),
            template_options={**ours.template_options, **theirs.template_options},
        )
        budget = request.thinking_budget
        return replace(
            request,
            conversation=conversation,
            sampling={**self.sampling, **request.sampling},
            max_tokens=request.max_tokens or self._given.max_tokens,
            thinking_budget=self._given.thinking_budget if budget is None else budget,
        )
