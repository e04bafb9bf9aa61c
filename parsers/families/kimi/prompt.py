"""Kimi's prompts: the checkpoint's template, with the call ids that the model was taught.

The template prints a client's id as it is. The model imitates it, and so names no tool.
"""

from collections.abc import Sequence

from parsers.conversation import Message, PastCall
from parsers.prompts import history
from parsers.prompts.renderer import Templates
from parsers.prompts.templated import TemplateRenderer
from parsers.vocabulary import Vocabulary

_ROUND = Message("assistant", calls=(PastCall("probe-id", "probe_call", "{}"),))


class KimiRenderer(TemplateRenderer):
    def __init__(self, vocabulary: Vocabulary, templates: Templates) -> None:
        super().__init__(vocabulary, templates)
        # K2's first template numbers the calls itself, anew in each turn, and not their results.
        self._counts_on = "probe_call:0" not in self._try([Message("user"), _ROUND]) or (
            "probe_call:1" in self._try([Message("user"), _ROUND, _ROUND])
        )

    def _arrange(self, tidy: Sequence[Message]) -> list[Message]:
        return super()._arrange(history.renumbered(tidy, "functions.{}:{}", self._counts_on))
