"""The chaos benchmark's turns: what each asks, what its model writes, and what is right."""

import functools
import json
import random
import re
from dataclasses import dataclass, field

from tests.parsers.slips import damaged_turns, outcome
from tests.support.checkpoints import vocabulary
from tests.support.turns import TOOLS, answer, closer, opener, stops_in_reasoning, turn

# Each model is named after its format. This is how its prompts end.
MODELS = {"qwen3_xml": "<|im_start|>assistant\n<think>\n", "harmony": "<|start|>assistant"}
KINDS = {"plain": 50, "JSON answer": 15, "slipped call": 15, "loop": 10, "no answer": 10}
LOOP_TOKENS = 48
SLIP_ERRORS = {"malformed_tool_call", "unknown_tool", "reasoning_without_output"}

_SCHEMA = {
    "type": "object",
    "properties": {"turn": {"type": "integer"}, "sky": {"type": "string"}},
    "required": ["turn", "sky"],
    "additionalProperties": False,
}


@dataclass
class Case:
    """Each is different, so that tokens which reach the wrong client are caught."""

    number: int
    model: str
    kind: str
    reasoning: str
    content: str
    calls: list = field(default_factory=list)
    fields: dict = field(default_factory=dict)  # of its request
    tokens: list = field(default_factory=list)  # what the model writes, if it is left alone
    errors: set = field(default_factory=set)  # if there are any, it has to end in one of them

    def body(self):
        messages = [{"role": "user", "content": f"#{self.number}#"}]
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        return {"model": self.model, "messages": messages, **thinking, **self.fields}

    def after(self, written):
        """What the model goes on with, after the tokens that the gateway kept or put in."""
        if written == self.tokens[: len(written)]:
            return self.tokens[len(written) :]
        words = vocabulary(self.model)
        closing = words.encode(closer(self.model))
        begun = len(written) - _end_of(closing, written)
        return words.encode(answer(self.model, self.content, self.calls))[begun:]

    def is_so_far(self, reasoning, content):
        if self.kind == "slipped call":  # its debris may be content until the error
            return self.reasoning.startswith(reasoning)
        return self.reasoning.startswith(reasoning) and self.content.startswith(content)

    def is_whole(self, reasoning, content, calls):
        if self.errors or json.dumps(calls) != json.dumps(self.calls):
            return False
        if self.kind == "loop":
            cut_short = LOOP_TOKENS < len(reasoning) < len(self.reasoning) // 2
            return cut_short and self.reasoning.startswith(reasoning) and content == self.content
        if self.kind == "slipped call":  # its whitespace may have slipped into the content
            return (reasoning, content.split()) == (self.reasoning, self.content.split())
        return (reasoning, content) == (self.reasoning, self.content)


@functools.lru_cache(1024)
def case_numbered(number):
    chance = random.Random(number)
    model, (kind,) = chance.choice([*MODELS]), chance.choices([*KINDS], [*KINDS.values()])
    case = Case(number, model, kind, f"Turn {number} 🦦 asks <why>.", f"Answer {number} 🌨️.")
    words = vocabulary(model)
    if kind == "slipped call":
        rest, tools, case.content, case.calls, is_read = chance.choice(_slips(model))
        case.tokens = words.encode(opener(model) + case.reasoning + closer(model)) + rest
        case.fields, case.errors = {"tools": tools}, set() if is_read else SLIP_ERRORS
        return case
    if kind == "JSON answer":
        broken = chance.random() < 0.2
        case.content = json.dumps({"turn": str(number) if broken else number, "sky": "a < b"})
        schema = {"name": "sky", "schema": _SCHEMA, "strict": True}
        case.fields = {"response_format": {"type": "json_schema", "json_schema": schema}}
        case.errors = {"invalid_output"} if broken else set()
    else:
        count = chance.randint(0, 1 if model == "harmony" else 2)
        case.calls = [("write_file", {"path": f"{number}.txt", "text": "a < b\n"})] * count
        case.fields = {"tools": TOOLS}
    if kind in ("plain", "JSON answer"):
        case.tokens = turn(model, case.reasoning, case.content, case.calls)
        return case
    if kind == "loop":
        case.reasoning += " Let me look again." * 40
    case.tokens = stops_in_reasoning(model, case.reasoning)
    if chance.random() < 0.5:
        case.fields |= {"burstgate": {"recover": 1}}
    else:
        case.errors = {"reasoning_loop" if kind == "loop" else "reasoning_without_output"}
    return case


def case_in(model, prompt):
    """The case that a leg's prompt is for, and the tokens of its turn so far."""
    words = vocabulary(model)
    end = _end_of(words.encode(MODELS[model]), prompt)
    # The answer's schema, if it has one, comes after the question.
    number = re.search(r"#(\d+)#", words.decode(prompt[:end][-150:]))[1]
    return case_numbered(int(number)), prompt[end:]


@functools.cache
def _slips(model):
    """Slipped answers, each with whether it is read right when it comes whole and unharmed."""
    head = len(vocabulary(model).encode(opener(model) + "Go." + closer(model)))
    turns = (each for seed in range(50) for each in damaged_turns(model, seed, 20))
    return [
        (each.tokens[head:], each.tools, each.content, each.calls, result == "right")
        for each in turns
        if each.damage == "slip" and (result := outcome(each)) != "other"
    ]


def _end_of(part, tokens):
    starts = (at for at, token in enumerate(tokens) if token == part[0])
    return next(at for at in starts if tokens[at : at + len(part)] == part) + len(part)
