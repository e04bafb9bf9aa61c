"""Writes prompts: tidy the history, render it in the format, and tokenise within a limit."""

import functools
import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parsers.conversation import Conversation
from parsers.families.deepseek.dsml_prompt import DSML_RENDERERS
from parsers.families.harmony.prompt import HarmonyRenderer
from parsers.position import Position
from parsers.prompts import history, seal
from parsers.prompts.draft import Draft, Renderer
from parsers.prompts.errors import PromptError, PromptTooLong
from parsers.prompts.templated import EFFORTS, TemplateRenderer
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
    """Writes the prompts of one checkpoint. It is safe to share between threads.

    `template` is the checkpoint's chat template, `override` is one to use in its place, and
    `variables` are what templates expect to find, such as `bos_token`. Raises `ValueError` if the
    template or the vocabulary cannot serve the format.
    """

    def __init__(
        self,
        format: str,
        vocabulary: Vocabulary,
        *,
        template: str | None = None,
        override: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._remembered = functools.lru_cache(_REMEMBERED_RUNS)(self._pack)
        self._renderer: Renderer
        if format == "harmony" and override is None:
            self._renderer = HarmonyRenderer(vocabulary)
        elif format in DSML_RENDERERS and override is None and template is None:
            self._renderer = DSML_RENDERERS[format](vocabulary)
        else:
            self._renderer = TemplateRenderer(
                format, vocabulary, template, override, variables or {}
            )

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
            draft = self._renderer.render(conversation)
        except RecursionError:
            raise PromptError("A schema or a call is nested too deeply.", "tools") from None
        return Prompt(self._tokenise(draft, limit), draft.position)

    def _tokenise(self, draft: Draft, limit: int) -> list[int]:
        tokens: list[int] = []
        for part in draft.parts:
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
