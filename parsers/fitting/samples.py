"""Has a chat template write turns, as a model that was tuned on it would write them.

All text here is marked: each of the vocabulary's markers is one character (`parsers.markers`).
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from parsers.conversation import Message, PastCall
from parsers.description import Block, Call, looks_like_markup
from parsers.markers import as_text, marker
from parsers.prompts import seal
from parsers.prompts.conventions import USER, TemplateCaller
from parsers.prompts.history import to_json
from parsers.vocabulary import Vocabulary

# Names and values share no word with any markup, and have no digits.
SAVE, LIST = "save_memo", "list_memos"
IDS = ("idofcalla", "idofcallb", "idofcallc")
_PARAMETERS = {
    SAVE: {"heading": "string", "wording": "string", "rank": "integer", "pinned": "boolean"}
    | {"labels": "array", "extras": "object"},
    LIST: {},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {
                    key: {"type": kind, "description": "A value."}
                    | ({"items": {"type": "string"}} if kind == "array" else {})
                    for key, kind in kinds.items()
                },
                "required": [*kinds][:1],
            },
        },
    }
    for name, kinds in _PARAMETERS.items()
]

UNIT = re.compile(r"<[^<>\s\ud800-\udfff]*>|\w+|.", re.DOTALL)
"""What no literal of a format begins or ends within: a tag, a word, a marker or one character."""


@dataclass(frozen=True, slots=True)
class Sample:
    prompt: str  # from the user's question to where the turn begins
    skipped: str  # the rest of the prompt for a new turn, where a past turn does not have that
    text: str  # up to its stop token
    stop: str  # empty if the template writes none

    def begins_in_reasoning(self, block: Block, reasoning: str) -> bool:
        """Whether the prompt has opened the reasoning. Apriel's past turns leave its opener out."""
        is_bare = reasoning and self.text.startswith(reasoning)
        prompt = self.prompt + self.skipped if is_bare else self.prompt
        return as_text(prompt).rstrip().endswith(block.open.strip())


class Samples(TemplateCaller):
    def __init__(self, vocabulary: Vocabulary, source: str, variables: Mapping[str, Any]) -> None:
        super().__init__(vocabulary, source, variables, is_json=False)
        self.source, self._vocabulary = source, vocabulary
        self._prompt = self.after_question([], opens_turn=True)
        self._id_form = ""
        # Nemotron Nano's template takes a last answer for a prefill, so there a question follows.
        continued = self.after_question([Message("assistant", "sample-answer")], opens_turn=True)
        self._sequel = [Message("user", "Next.")] * (continued == self._prompt + "sample-answer")
        if (sample := self._first_call()) and SAVE not in sample.text:
            self._id_form = "functions.{}:{}"  # in Kimi's templates only the id names the tool

    @cached_property
    def shows_calls(self) -> bool:
        return bool((sample := self._first_call()) and "heading" in sample.text)

    def turn(
        self,
        reasoning: str = "",
        content: str = "",
        calls: Sequence[Call] = (),
        stops: Collection[str] = (),
    ) -> Sample | None:
        """The turn after one question, with thinking on. None if the template refuses it."""
        made = tuple(
            PastCall(self._id_form.format(name, at) or IDS[at], name, to_json(arguments))
            for at, (name, arguments) in enumerate(calls)
        )
        turn = Message("assistant", content, reasoning, made)
        if not (whole := self.after_question([turn, *self._sequel], opens_turn=False)):
            return None
        prompt = common_start(self._prompt, whole)
        ends = "".join(map(marker, stops))
        text, stop, *_ = [*re.split(f"([{ends}])" if ends else "(?!)", whole[len(prompt) :]), ""]
        return Sample(prompt, self._prompt[len(prompt) :], text, stop)

    def after_question(self, turns: list[Message], opens_turn: bool) -> str:
        """What the template writes after one question. Empty if it refuses these turns."""
        text = self._try([USER, *turns], opens_turn, tools=TOOLS, thinking=True)
        marked: list[str] = []
        for tokens, run in seal.runs(text.rpartition(USER.content)[2]):
            spelled = self._vocabulary.decode(tokens)
            marked += marker(spelled) if looks_like_markup(spelled) else spelled, run
        return "".join(marked)

    def _first_call(self) -> Sample | None:
        return self.turn(calls=[(SAVE, {"heading": "x"})])


def common_start(first: str, second: str) -> str:
    return "".join(_common(UNIT.findall(first), UNIT.findall(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_common(UNIT.findall(first)[::-1], UNIT.findall(second)[::-1])[::-1])


def _common(first: list[str], second: list[str]) -> list[str]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((at for at, (a, b) in pairs if a != b), len(second))]
