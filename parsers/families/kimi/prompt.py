"""Kimi's prompts: the checkpoint's template, with the call ids that the model was taught.

The template prints a client's id as it is. The model would imitate that id and name no tool, since
in this format the tool's name is a part of the id.
"""

from collections.abc import Sequence

from parsers.conversation import Message, PastCall
from parsers.description import FormatDescription
from parsers.prompts import history
from parsers.prompts.renderer import Templates
from parsers.prompts.templated import TemplateRenderer
from parsers.vocabulary import Vocabulary

_ROUND = Message("assistant", calls=(PastCall("sample-id", "sample_call", "{}"),))


class KimiRenderer(TemplateRenderer):
    def __init__(
        self, vocabulary: Vocabulary, templates: Templates, format: FormatDescription
    ) -> None:
        super().__init__(vocabulary, templates, format)
        # K2's first template numbers the calls itself, from 0 in each turn, but not their results.
        self._counts_on = "sample_call:0" not in self._try([Message("user"), _ROUND]) or (
            "sample_call:1" in self._try([Message("user"), _ROUND, _ROUND])
        )

    def _arrange(self, tidy: Sequence[Message]) -> list[Message]:
        return super()._arrange(history.renumbered(tidy, "functions.{}:{}", self._counts_on))
