"""Lets a chat template's loop over the messages skip the stretches that it has written before.

A template is a program, and may write an old message differently today. So a stretch is remembered
under all that its part of the loop can read: its messages, one more on each side, its place, and
every variable that the loop or its macros name. What it did to namespaces is done again. A loop
for which that cannot be told is left as it is, and a value that is not plain data turns this off.
"""

import marshal
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import pairwise
from typing import Any, TypeAlias

from jinja2 import Undefined, nodes
from jinja2.runtime import Macro
from jinja2.utils import Namespace

from parsers.caches import DigestCache, digest_of

STRETCH = 16  # messages
STRETCH_CACHE = DigestCache[tuple[str, bytes]]("templates", 128 << 20, lambda kept: _size_of(*kept))

_Path: TypeAlias = tuple[str, str | None]  # a variable, and perhaps one of its attributes

_PLACE, _STRETCH = "burstgate_place", "burstgate_stretch"
_NEARBY = ("index", "index0", "first", "last", "previtem", "nextitem")
_PURE = ("namespace", "range", "dict", "raise_exception")
_ORDERINGS = ("eq", "ne", "lt", "lteq", "gt", "gteq")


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
    pure = {name for name in _PURE if not stored[name]}
    runners: dict[str, object] = {}
    for body in _top_level(template.body):
        for at, loop in enumerate(body):
            if not isinstance(loop, nodes.For):
                continue
            reads = _Reads(loop, {macro.name: macro for macro in macros}, pure)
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


class _Reads:
    """What one pass through a loop's body can depend on."""

    def __init__(self, loop: nodes.For, macros: dict[str, nodes.Macro], pure: set[str]) -> None:
        self.paths: dict[_Path, bool] = {}  # true if it is only ever compared with the index
        self.written: set[tuple[str, str]] = set()
        self.own: list[nodes.Name] = []  # each `loop` that means this one
        self.followed: set[str] = set()  # the macros whose own reads are among the paths
        self._macros, self._pure = macros, pure
        self._items = loop.iter.name if isinstance(loop.iter, nodes.Name) else None
        self.are_known = bool(self._items) and not (loop.recursive or loop.test or loop.else_)
        self._visit_all(loop.body, own=True)
        self.are_known &= all(name != self._items for name, _ in self.paths)

    def _visit_all(self, children: Iterable[nodes.Node], own: bool) -> None:
        for child in children:
            self._visit(child, own)

    def _visit(self, node: nodes.Node, own: bool) -> None:
        match node:
            case nodes.Getattr(node=nodes.Name(name="loop") as name, attr=attribute) if own:
                self.own.append(name)
                self.are_known &= attribute in _NEARBY
            case nodes.Getitem(node=nodes.Name(name=name), arg=index) if (
                own and name == self._items and _is_neighbour(index)
            ):
                self._visit(index, own)
            case nodes.Compare(expr=index, ops=[nodes.Operand(op=op, expr=other)]) if (
                own and _is_index(index) and op in _ORDERINGS and (path := _path(other))
            ):
                self._visit(index, own)
                self._read(path, compared=True)
            case nodes.Name(name="loop" | "caller" | "varargs" | "kwargs") if own:
                self.are_known = False
            case nodes.Name() | nodes.Getattr() if path := _path(node):
                self._read(path)
            case nodes.NSRef(name=name, attr=attribute):
                self.written.add((name, attribute))
                self._read((name, attribute))
            case nodes.For():
                self._visit_all(node.iter_child_nodes(exclude=("body",)), own)
                self._visit_all(node.body, own=False)
            case nodes.Macro() | nodes.CallBlock() | nodes.Block() | nodes.Filter(name="random"):
                self.are_known = False
            case nodes.Break() if own:
                self.are_known = False
            case _:
                self._visit_all(node.iter_child_nodes(), own)

    def _read(self, path: _Path, compared: bool = False) -> None:
        if path[0] not in self._pure:
            self.paths[path] = compared and self.paths.get(path, True)
        if macro := self._macros.pop(path[0], None):
            self.followed.add(macro.name)
            self._visit_all(macro.iter_child_nodes(), own=False)


def _path(node: nodes.Node) -> _Path | None:
    match node:
        case nodes.Name(name=name) if name != "loop":
            return name, None
        case nodes.Getattr(node=nodes.Name(name=name), attr=attribute) if name != "loop":
            return name, attribute
    return None


def _is_index(node: nodes.Node, names: tuple[str, ...] = ("index", "index0")) -> bool:
    match node:
        case nodes.Getattr(node=nodes.Name(name="loop"), attr=attribute):
            return attribute in names
    return False


def _is_neighbour(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Add | nodes.Sub):
        return _is_index(node.left, ("index0",)) and node.right == nodes.Const(1)
    return _is_index(node)


def _in_stretches(loop: nodes.For, reads: _Reads, runner: str) -> nodes.Node:
    """`{% call(stretch) runner(items, variables) %}{% for item, place in stretch %}` and so on."""
    for name in reads.own:
        name.name = _PLACE
    names = dict.fromkeys(name for name, _ in reads.paths)
    variables = nodes.Dict([nodes.Pair(nodes.Const(n), nodes.Name(n, "load")) for n in names])
    call = nodes.Call(nodes.Name(runner, "load"), [loop.iter, variables], [], None, None)
    loop.target = nodes.Tuple([loop.target, nodes.Name(_PLACE, "store")], "store")
    loop.iter = nodes.Name(_STRETCH, "load")
    return nodes.CallBlock(call, [nodes.Name(_STRETCH, "param")], [], [loop]).set_lineno(
        loop.lineno
    )


class _Runner:
    def __init__(self, reads: _Reads) -> None:
        self._paths, self._written = reads.paths, sorted(reads.written)
        self._followed = reads.followed
        self._scope = secrets.token_bytes(16)

    def __call__(
        self, given: Iterable[Any], variables: dict[str, Any], caller: Callable[[object], str]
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
                texts.append(caller(_places(items, start, end)))
            else:
                texts.append(self._stretch(items, start, end, fixed, varying, variables, caller))
        return "".join(texts)

    def _varying(self, variables: dict[str, Any]) -> list[_Path]:
        """What may differ from one stretch to the next: namespaces' attributes, and bounds."""
        return [
            (name, attribute)
            for (name, attribute), compared in self._paths.items()
            if (attribute if type(variables[name]) is Namespace else compared and not attribute)
        ]

    def _fixed(self, variables: dict[str, Any], varying: list[_Path]) -> bytes | None:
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
        return {name} if type(value) is Macro and name in self._followed else _defined(value)

    def _stretch(
        self,
        items: list[Any],
        start: int,
        end: int,
        fixed: bytes,
        varying: list[_Path],
        variables: dict[str, Any],
        caller: Callable[[object], str],
    ) -> str:
        state = {}
        for name, attribute in varying:
            value = variables[name]
            value = getattr(value, attribute, ...) if attribute else _defined(value)
            # A bound that lies beyond the stretch is the same to it, however far beyond.
            if self._paths[name, attribute] and type(value) is int:
                value = min(max(value, start - 1), end + 1)
            state[name, attribute] = value
        seen = [getattr(item, "_digest", None) or [item] for item in items[start - 1 : end + 1]]
        source = _spelt([fixed, start, state, seen])
        if source is None:
            return caller(_places(items, start, end))
        key = STRETCH_CACHE.key("", source)
        written = [path for path in self._written if path in state]
        if kept := STRETCH_CACHE.find([key])[0]:
            for (name, attribute), value in zip(written, marshal.loads(kept[1]), strict=True):
                if value is not ...:
                    variables[name][attribute] = value
            return kept[0]
        text = caller(_places(items, start, end))
        after = [getattr(variables[name], attribute, ...) for name, attribute in written]
        if effects := _spelt(after):
            STRETCH_CACHE.keep(key, (text, effects))
        return text


def _places(items: list[Any], start: int, end: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each item, with what stands in for `loop`."""
    for at in range(start, end):
        place = {"index0": at, "index": at + 1, "first": not at, "last": at + 1 == len(items)}
        if at:
            place["previtem"] = items[at - 1]
        if at + 1 < len(items):
            place["nextitem"] = items[at + 1]
        yield items[at], place


def _defined(value: object) -> object:
    return ... if isinstance(value, Undefined) else value


def _spelt(value: Any) -> bytes | None:
    """Bytes that tell any two values apart, if it is plain data. JSON would not: 1.0, NaN, ()."""
    try:
        return marshal.dumps(value, 2)  # later versions spell equal values in more than one way
    except ValueError:
        return None


def _size_of(text: str, effects: bytes) -> int:
    return sys.getsizeof(text) + sys.getsizeof(effects)
