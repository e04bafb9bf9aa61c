"""Writes prompts: tidy the history, render it in the format, and tokenise within a limit."""

import functools
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from parsers.conversation import EFFORTS, Conversation
from parsers.position import Position
from parsers.prompts import history, seal
from parsers.prompts.errors import PromptError, PromptTooLong
from parsers.prompts.renderer import Rendered, Renderer
from parsers.vocabulary import Vocabulary

# System prompts, tool lists and earlier turns come again and again, so short runs are remembered.
_REMEMBERED_RUNS = 512
_REMEMBERED_CHARACTERS = 8192

# A run with more characters than this for each token of room is measured before it is tokenised.
_LIKELY_TO_FIT = 5
_SLICE = 1 << 15
_TOKENS_ADDED_BY_A_CUT = 16


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    position: Position  # where the model's turn begins: START, REASONING or ANSWER


class PromptWriter:
    """Writes the prompts of one checkpoint. It is safe to share between threads."""

    def __init__(self, renderer: Renderer, vocabulary: Vocabulary) -> None:
        self._renderer, self._vocabulary = renderer, vocabulary
        self._remembered = functools.lru_cache(_REMEMBERED_RUNS)(self._pack)

    def write(self, conversation: Conversation, limit: int | None = None) -> Prompt:
        """The prompt for the next assistant turn.

        Raises `PromptTooLong` if it has more than `limit` tokens, after work that is bounded by
        the limit, and `PromptError` if the conversation cannot be written at all.
        """
        limit = sys.maxsize if limit is None else limit
        if len(conversation.messages) > limit:
            raise PromptTooLong(limit)
        conversation = _tidy(conversation)
        characters = sum(len(message.content) for message in conversation.messages)
        if characters > limit * self._vocabulary.longest:
            raise PromptTooLong(limit)
        try:
            rendered = self._renderer.render(conversation)
        except RecursionError:
            raise PromptError("A schema or a call is nested too deeply.", "tools") from None
        return Prompt(self._tokenise(rendered, limit), rendered.position)

    def _tokenise(self, rendered: Rendered, limit: int) -> list[int]:
        tokens: list[int] = []
        for part in rendered.parts:
            if not isinstance(part, str):
                tokens += part
                continue
            for place, run in enumerate(seal.split(part)):
                if place % 2:
                    tokens.append(int(run))
                elif len(run) <= _REMEMBERED_CHARACTERS:
                    tokens += self._remembered(run)
                elif self._overflows(run, limit - len(tokens)):
                    raise PromptTooLong(limit)
                else:
                    tokens += self._vocabulary.encode_text(run)
                if len(tokens) > limit:
                    raise PromptTooLong(limit)
        if len(tokens) > limit:
            raise PromptTooLong(limit)
        return tokens

    def _pack(self, run: str) -> Sequence[int]:
        return array("I", self._vocabulary.encode_text(run))

    def _overflows(self, run: str, room: int) -> bool:
        """Whether a long run surely does not fit, found by tokenising no more of it than fits."""
        if len(run) <= room * _LIKELY_TO_FIT:
            return False
        if len(run) > room * self._vocabulary.longest:
            return True
        for start in range(0, len(run), _SLICE):
            counted = len(self._vocabulary.encode_text(run[start : start + _SLICE]))
            room -= counted - _TOKENS_ADDED_BY_A_CUT
            if room < 0:
                return True
        return False


def _tidy(conversation: Conversation) -> Conversation:
    """Tidy the history, and read the switches that have a field out of the template options."""
    options = dict(conversation.template_options)
    switches = [options.pop(name, None) for name in ("enable_thinking", "thinking")]
    thinking, effort = conversation.thinking, conversation.effort
    if options.get("reasoning_effort") in ("none", *EFFORTS):
        optional_effort = options.pop("reasoning_effort")
        effort = effort or optional_effort
    if thinking is None:
        thinking = next((switch for switch in switches if isinstance(switch, bool)), None)
    if effort == "none":
        thinking, effort = bool(thinking), None
    if effort is not None and effort not in EFFORTS:
        choices = ", ".join(EFFORTS)
        raise PromptError(f"The effort has to be none, {choices}.", "reasoning_effort")
    return replace(
        conversation,
        messages=history.tidy(conversation.messages),
        tools=[history.tidy_tool(tool) for tool in conversation.tools],
        thinking=thinking,
        effort=effort,
        template_options=options,
    )
