"""Works out, from a chat template's syntax, what one pass through a loop's body can depend on."""

from collections.abc import Iterable
from typing import TypeAlias

from jinja2 import nodes

Variable: TypeAlias = tuple[str, str | None]  # a name, and perhaps one of its attributes

PURE = ("namespace", "range", "dict", "raise_exception")
_NEARBY = ("index", "index0", "first", "last", "previtem", "nextitem")
_ORDERINGS = ("eq", "ne", "lt", "lteq", "gt", "gteq")


class LoopReads:
    """`pure` are those of `PURE` that the template has not replaced."""

    def __init__(self, loop: nodes.For, macros: dict[str, nodes.Macro], pure: set[str]) -> None:
        self.paths: dict[Variable, bool] = {}  # true if it is only ever compared with the index
        self.written: set[tuple[str, str]] = set()
        self.own: list[nodes.Name] = []  # each `loop` that means this one
        self.lookups: list[nodes.Getitem] = []  # each `items[index]`
        self.searches: list[tuple[nodes.For, nodes.Expr]] = []  # `range(start, items | length)`
        self.followed: set[str] = set()  # the macros whose own reads are among the paths
        self._macros, self._pure = macros, pure
        self._called: list[nodes.Macro] = []
        self._items = loop.iter.name if isinstance(loop.iter, nodes.Name) else None
        self.are_known = bool(self._items) and not (loop.recursive or loop.test or loop.else_)
        self._visit_all([loop.target, *loop.body], own=True)
        # A macro can be called from anywhere, so nothing in it may be rewritten for this loop.
        rewritten = len(self.lookups), len(self.searches)
        while self._called:
            self._visit_all(self._called.pop().iter_child_nodes(), own=False)
        self.are_known &= rewritten == (len(self.lookups), len(self.searches))
        self.are_known &= all(name != self._items for name, _ in self.paths)

    def _visit_all(self, children: Iterable[nodes.Node], own: bool) -> None:
        for child in children:
            self._visit(child, own)

    def _visit(self, node: nodes.Node, own: bool) -> None:
        match node:
            case nodes.Getattr(node=nodes.Name(name="loop") as name, attr=attribute) if own:
                self.own.append(name)
                self.are_known &= attribute in _NEARBY
            case nodes.Getitem(node=nodes.Name(name=self._items), arg=index):
                self.lookups.append(node)
                self.are_known &= not isinstance(index, nodes.Slice)
                self._visit(index, own)
            case nodes.Compare(expr=index, ops=[nodes.Operand(op=op, expr=other)]) if (
                own and _is_index(index) and op in _ORDERINGS and (path := _path(other))
            ):
                self._visit(index, own)
                self._read(path, compared=True)
            case nodes.Name(name="loop") if own:
                self.are_known = False
            case nodes.Name(name="caller" | "varargs" | "kwargs"):  # the loop becomes a macro
                self.are_known = False
            case nodes.Name(ctx="store" | "param", name=name):
                self.are_known &= name != self._items
            case nodes.Name() | nodes.Getattr() if path := _path(node):
                self._read(path)
            case nodes.NSRef(name=name, attr=attribute):
                self.written.add((name, attribute))
                self._read((name, attribute))
            case nodes.For():
                if start := self._start_of_search(node.iter):
                    self.searches.append((node, start))
                self._visit(start or node.iter, own)
                self._visit_all(node.iter_child_nodes(exclude=("iter", "body")), own)
                self._visit_all(node.body, own=False)
            case nodes.Macro() | nodes.CallBlock() | nodes.Block() | nodes.Filter(name="random"):
                self.are_known = False
            case nodes.Break() if own:
                self.are_known = False
            case _:
                self._visit_all(node.iter_child_nodes(), own)

    def _start_of_search(self, node: nodes.Node) -> nodes.Expr | None:
        match node:
            case nodes.Call(
                node=nodes.Name(name="range"),
                args=[start, nodes.Filter(node=nodes.Name(name=self._items), name="length")],
                kwargs=[],
                dyn_args=None,
                dyn_kwargs=None,
            ) if "range" in self._pure:
                return start
        return None

    def _read(self, path: Variable, compared: bool = False) -> None:
        if path[0] not in self._pure:
            self.paths[path] = compared and self.paths.get(path, True)
        if macro := self._macros.pop(path[0], None):
            self.followed.add(macro.name)
            self._called.append(macro)


def _path(node: nodes.Node) -> Variable | None:
    match node:
        case nodes.Name(name=name) if name != "loop":
            return name, None
        case nodes.Getattr(node=nodes.Name(name=name), attr=attribute) if name != "loop":
            return name, attribute
    return None


def _is_index(node: nodes.Node) -> bool:
    match node:
        case nodes.Getattr(node=nodes.Name(name="loop"), attr="index" | "index0"):
            return True
    return False
