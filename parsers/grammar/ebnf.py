"""Rules in xgrammar's EBNF, for what a structural tag cannot say: sharing and recursion.

xgrammar works out a mask for every state of every rule. Where nearly any token may follow, as
within a string, one such mask takes about 50 ms. So equal rules are written once, and rules that
add such states are charged to a compile budget. When that budget is spent, emit a looser rule.
"""

import json
from collections.abc import Callable, Hashable, Iterable

from parsers.grammar.elements import Element

NOTHING = '""'
OPEN_STATE = 50.0  # the unit of cost is a millisecond of compiling, with 250,000 tokens
_BUDGET = 1600.0
_MOST_STEPS = 200_000  # far more than real tools take, and a bound on the time for any schema


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(characters: Iterable[str], *, negated: bool = False) -> str:
    codes = "".join(c if c.isalnum() else f"\\U{ord(c):08x}" for c in sorted(characters))
    return f"[{'^' * negated}{codes}]"


def expression(element: Element | None) -> str:
    """A format's markup as an expression."""
    match element:
        case None:
            return NOTHING
        case {"type": "const_string", "value": text}:
            return literal(text)
        case {"type": "token", "token": token}:
            return f"Token({token})"
        case {"type": "optional", "content": content}:
            return f"({expression(content)})?"
    joint = {"sequence": " ", "or": " | "}[element["type"]]
    return f"({joint.join(map(expression, element['elements']))})"


class Ebnf:
    """A grammar that is being built. Expressions and the names of rules are plain strings."""

    def __init__(self, *, tracks_keys: bool = True) -> None:
        self.tracks_keys = tracks_keys  # if not, an object may lack a key, or have one twice
        self._bodies: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._budget = _BUDGET
        self._steps = 0

    @property
    def exhausted(self) -> bool:
        """Whether the grammar is so large that any further limits should be left to the verdict."""
        return self._steps > _MOST_STEPS

    def spend(self, steps: int) -> None:
        """Count work that writes no rule."""
        self._steps += steps

    def rule(self, *choices: str) -> str:
        body = " | ".join(dict.fromkeys(choices))
        return body if body.isidentifier() else self.recursive(body, lambda _: [body])

    def recursive(self, key: Hashable, choices: Callable[[str], Iterable[str]]) -> str:
        """The rule for `key`, defined on first use. `choices` gets its name, so it can recurse."""
        self._steps += 1
        if key not in self._names:
            name = self._names[key] = self.reserve()
            self.define(name, choices(name))
        return self._names[key]

    def reserve(self) -> str:
        self._bodies.append(NOTHING)
        return f"r{len(self._bodies) - 1}"

    def define(self, name: str, choices: Iterable[str]) -> None:
        self._bodies[int(name[1:])] = " | ".join(dict.fromkeys(choices))

    def text_without(self, *excluded: str) -> str:
        listed = ", ".join(map(literal, excluded))
        return self.rule(f"TagDispatch(loop_after_dispatch=false, excludes=({listed}))")

    def tokens_but(self, excluded: Iterable[int]) -> str:
        """A rule for any tokens but these. Use it only where both its ends are token boundaries."""
        return self.rule(f"ExcludeToken({', '.join(map(str, excluded))})*")

    def afford(self, cost: float, what: Hashable) -> bool:
        """Charge `cost` to the budget, or return False if it is over. Each `what` is paid once."""
        if ("paid", what) not in self._names:
            if cost > self._budget:
                return False
            self._budget -= cost
            self._names["paid", what] = ""
        return True

    def element(self, *choices: str) -> Element:
        rules = "".join(f"r{number} ::= {body}\n" for number, body in enumerate(self._bodies))
        return {"type": "grammar", "grammar": f"root ::= {' | '.join(choices)}\n{rules}"}
