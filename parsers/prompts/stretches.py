"""Lets a chat template's loop over the messages skip the stretches that it has written before.

A template is a program, and may write an old message differently today. So a stretch is remembered
under all that its part of the loop can read: its place, every variable that the loop or its macros
name, and the messages that it reached. What it did to namespaces is done again. A loop for which
that cannot be told is left as it is, and a value that is not plain data turns this off.
"""

import marshal
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import pairwise
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.runtime import Macro
from jinja2.utils import Namespace

from parsers.caches import DigestCache, digest_of
from parsers.prompts.loop_reads import PURE, LoopReads, Variable

STRETCH = 16  # messages
# Its text, what it did to namespaces, and the bounds and spelling of the messages it reached.
STRETCH_CACHE = DigestCache[tuple[str, bytes, int, int, bytes]](
    "templates", 128 << 20, lambda kept: sum(map(sys.getsizeof, (kept, *kept)))
)

_PLACE, _STRETCH, _REACH = "burstgate_place", "burstgate_stretch", "burstgate_reach"


class Fields(dict[str, Any]):
    """A message as a template sees it, with a digest to stand for it in a key. Never change one."""

    __slots__ = ("_digest",)  # the sandbox hides such a name

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        spelling = _spelt(fields)
        self._digest = digest_of(spelling) if spelling else None


def remember_loops(template: nodes.Template) -> dict[str, object]:
    """Rewrite the loops that allow it, and return the globals that the template then needs."""
    macros = [*template.find_all(nodes.Macro)]
    stored = Counter(each.name for each in template.find_all(nodes.Name) if each.ctx != "load")
    stored.update(macro.name for macro in macros)
    if any(stored[macro.name] > 1 for macro in macros):
        return {}
    pure = {name for name in PURE if not stored[name]}
    runners: dict[str, object] = {}
    for body in _top_level(template.body):
        for at, loop in enumerate(body):
            if not isinstance(loop, nodes.For):
                continue
            reads = LoopReads(loop, {macro.name: macro for macro in macros}, pure)
            if reads.are_known:
                name = f"burstgate_loop_{len(runners)}"
                runners[name], body[at] = _Runner(reads), _in_stretches(loop, reads, name)
    return runners


def _top_level(body: list[nodes.Node]) -> Iterator[list[nodes.Node]]:
    yield body
    for node in body:
        if isinstance(node, nodes.If):
            for branch in (node.body, *(each.body for each in node.elif_), node.else_):
                yield from _top_level(branch)


def _in_stretches(loop: nodes.For, reads: LoopReads, runner: str) -> nodes.Node:
    """`{% call(stretch, reach) runner(items, variables) %}{% for item, place in stretch %}`"""
    for name in reads.own:
        name.name = _PLACE
    reach = nodes.Name(_REACH, "load")
    for lookup in reads.lookups:
        lookup.arg = _call(nodes.Getattr(reach, "note", "load"), lookup.arg)
    for search, start in reads.searches:
        search.iter = _call(nodes.Getattr(reach, "onward", "load"), start)
    names = dict.fromkeys(name for name, _ in reads.paths)
    variables = nodes.Dict([nodes.Pair(nodes.Const(n), nodes.Name(n, "load")) for n in names])
    call = _call(nodes.Name(runner, "load"), loop.iter, variables)
    loop.target = nodes.Tuple([loop.target, nodes.Name(_PLACE, "store")], "store")
    loop.iter = nodes.Name(_STRETCH, "load")
    parameters = [nodes.Name(_STRETCH, "param"), nodes.Name(_REACH, "param")]
    return nodes.CallBlock(call, parameters, [], [loop]).set_lineno(loop.lineno)


def _call(function: nodes.Expr, *arguments: nodes.Node) -> nodes.Call:
    return nodes.Call(function, [*arguments], [], None, None)


class _Reach:
    """The items that a stretch has looked at: its own, one more on each side, and any by index."""

    def __init__(self, start: int, end: int, length: int) -> None:
        self.start, self.end = start - 1, end + 1
        self.met_an_end = False  # so what it wrote depends on how many there are
        self._length = length

    def note(self, index: object) -> object:
        if type(index) is int and 0 <= index < self._length:
            self.start, self.end = min(self.start, index), max(self.end, index + 1)
        else:
            self.met_an_end = True
        return index

    def onward(self, start: int) -> Iterator[object]:
        yield from map(self.note, range(start, self._length))
        self.met_an_end = True


class _Runner:
    def __init__(self, reads: LoopReads) -> None:
        self._paths, self._written = reads.paths, sorted(reads.written)
        self._followed = reads.followed
        self._scope = secrets.token_bytes(16)

    def __call__(
        self, given: Iterable[Any], variables: dict[str, Any], caller: Callable[..., str]
    ) -> str:
        items = list(given)
        # The two ends are written afresh, since the loop can tell that they are the ends.
        bounds = [0, *range(1, len(items), STRETCH), len(items)]
        varying = self._varying(variables)
        is_long = type(given) is list and len(bounds) > 3
        fixed = self._fixed(variables, varying) if is_long else None
        texts = []
        for start, end in pairwise(bounds):
            if fixed is None or not start or end == len(items):
                texts.append(caller(_places(items, start, end), _Reach(start, end, len(items))))
            else:
                texts.append(self._stretch(items, start, end, fixed, varying, variables, caller))
        return "".join(texts)

    def _varying(self, variables: dict[str, Any]) -> list[Variable]:
        """What may differ from one stretch to the next: namespaces' attributes, and bounds."""
        return [
            (name, attribute)
            for (name, attribute), compared in self._paths.items()
            if (attribute if type(variables[name]) is Namespace else compared and not attribute)
        ]

    def _fixed(self, variables: dict[str, Any], varying: list[Variable]) -> bytes | None:
        """A digest of all that is the same for each stretch."""
        spaces = [id(value) for value in variables.values() if type(value) is Namespace]
        values = {
            name: self._plain(name, variables[name])
            for name, attribute in self._paths
            if (name, attribute) not in varying
        }
        data = _spelt([self._scope, values])
        return sha256(data).digest() if data and len(spaces) == len(set(spaces)) else None

    def _plain(self, name: str, value: object) -> object:
        """A macro under another name stays what it is, since nobody knows what it reads."""
        return {name} if type(value) is Macro and name in self._followed else _as_data(value)

    def _stretch(
        self,
        items: list[Any],
        start: int,
        end: int,
        fixed: bytes,
        varying: list[Variable],
        variables: dict[str, Any],
        caller: Callable[..., str],
    ) -> str:
        state = {}
        for name, attribute in varying:
            value = variables[name]
            value = getattr(value, attribute, ...) if attribute else _as_data(value)
            # A bound that lies beyond the stretch is the same to it, however far beyond.
            if self._paths[name, attribute] and type(value) is int:
                value = min(max(value, start - 1), end + 1)
            state[name, attribute] = value
        reach = _Reach(start, end, len(items))
        source = _spelt([fixed, start, state, _seen(items[reach.start : reach.end])])
        if source is None:
            return caller(_places(items, start, end), reach)
        key = STRETCH_CACHE.key("", source)
        written = [path for path in self._written if path in state]
        kept = STRETCH_CACHE.find([key])[0]
        if kept and kept[4] == _beyond(items, start, end, *kept[2:4]):
            for (name, attribute), value in zip(written, marshal.loads(kept[1]), strict=True):
                if value is not ...:
                    variables[name][attribute] = value
            return kept[0]
        text = caller(_places(items, start, end), reach)
        effects = _spelt([getattr(variables[name], attribute, ...) for name, attribute in written])
        beyond = _beyond(items, start, end, reach.start, reach.end)
        if effects and beyond and not reach.met_an_end:
            STRETCH_CACHE.keep(key, (text, effects, reach.start, reach.end, beyond))
        return text


def _seen(items: list[Any]) -> list[object]:
    return [(type(item) is Fields and item._digest) or [item] for item in items]


def _beyond(items: list[Any], start: int, end: int, first: int, last: int) -> bytes | None:
    """What a stretch has reached beyond those in its key."""
    return _spelt(_seen(items[first : start - 1] + items[end + 1 : last]))


def _places(items: list[Any], start: int, end: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each item, with what stands in for `loop`."""
    for at in range(start, end):
        place = {"index0": at, "index": at + 1, "first": not at, "last": at + 1 == len(items)}
        if at:
            place["previtem"] = items[at - 1]
        if at + 1 < len(items):
            place["nextitem"] = items[at + 1]
        yield items[at], place


def _as_data(value: object) -> object:
    if type(value) is Fields:
        return frozenset([value._digest]) if value._digest else value  # no template can make a set
    return ... if isinstance(value, Undefined) else value


def _spelt(value: Any) -> bytes | None:
    """Bytes that tell any two values apart, if it is plain data. JSON would not: 1.0, NaN, ()."""
    try:
        return marshal.dumps(value, 2)  # later versions spell equal values in more than one way
    except ValueError:
        return None
