"""Kimi's prompts: the checkpoint's template, with the call ids that the model was taught.

The template prints a client's id as it is. The model would imitate that id and name no tool, since
in this format the tool's name is a part of the id.
"""

from collections.abc import Sequence

from parsers.conversation import Message
from parsers.prompts import history
from parsers.prompts.conventions import CALL, USER
from parsers.prompts.templated import TemplateRenderer
from parsers.vocabulary import Vocabulary


class KimiRenderer(TemplateRenderer):
    def _find_family_faults(self, vocabulary: Vocabulary) -> None:
        # K2's first template numbers the calls itself, from 0 in each turn, but not their results.
        turn = Message("assistant", calls=(CALL,))
        one, two = self._try([USER, turn]), self._try([USER, turn, turn])
        self._counts_on = f"{CALL.name}:0" not in one or f"{CALL.name}:1" in two

    def _arrange(self, tidy: Sequence[Message]) -> list[Message]:
        return super()._arrange(history.renumbered(tidy, "functions.{}:{}", self._counts_on))
