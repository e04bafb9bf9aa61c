"""What a task is, and when it is finished.

Only results count: what the answer says, and the state in which the calls leave the world. A model
may take any route there, with its calls in any order, together or one at a time.
"""

import json
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from gateway.verify.tools import Json, World

SPARE_TURNS = 2


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    tools: tuple[Json, ...]
    question: str
    solution: tuple[tuple[str, Json], ...] = ()  # one sequence of calls that does the task
    says: tuple[str, ...] = ()  # words and numbers that the answer has to hold
    value: Json | None = None  # the answer, if it has to be JSON
    fields: Json = field(default_factory=dict)  # the rest of the request

    @property
    def most_turns(self) -> int:
        return len(self.solution) + 1 + SPARE_TURNS

    def request(self) -> Json:
        tools = {"tools": list(self.tools)} if self.tools else {}
        return {"messages": [{"role": "user", "content": self.question}], **tools, **self.fields}

    def shortfall(self, answer: str, world: World) -> str:
        """Why the task is not finished, or nothing if it is."""
        solved = World()
        for name, arguments in self.solution:
            solved.run(name, arguments)
        if world.state() != solved.state():
            untouched = world.state() == World().state()
            return "the change was not made" if untouched else "the calls made a wrong change"
        if self.value is not None and _caseless(json.loads(answer)) != _caseless(self.value):
            return "the JSON has a wrong value"
        missing = [word for word in self.says if not holds(answer, word)]
        return f"the answer lacks {' and '.join(missing)}" if missing else ""


def holds(answer: str, word: str) -> bool:
    """Whether the answer has this word or whole number, however it is typeset."""
    answer = unicodedata.normalize("NFKC", answer)
    answer = re.sub(r"\\?[-\u2010-\u2015\u2212]", "-", answer)
    if word.isdigit():
        answer = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", answer)  # between thousands
        return bool(re.search(rf"(?<!\d)(?<!\d\.){word}(?!\d|\.\d*[1-9])", answer))
    return bool(re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", answer, re.IGNORECASE))


def _caseless(value: Any) -> object:
    match value:
        case str():
            return value.casefold()
        case bool():
            return (value,)  # or true would equal 1
        case list():
            return [_caseless(each) for each in value]
        case dict():
            return {key: _caseless(each) for key, each in value.items()}
    return value
