"""The JSON values of a schema. The rules may be looser than the schema, and are never tighter."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from parsers.grammar.ebnf import Ebnf, literal
from parsers.grammar.elements import Element
from parsers.grammar.members import members
from parsers.grammar.numbers import integer, number
from parsers.grammar.strings import Quoting, json_quoting, name_other_than, text
from parsers.schemas.shapes import ANY_SHAPE, Shape, shapes_of
from parsers.schemas.tool import ToolSchema

# Every run of whitespace has a bound, because a small model that may write spaces for ever does.
_INDENT = 32
_DEEPEST = 24  # below this, a value is any JSON
_MOST_LISTED, _MOST_KEYS, _MOST_ITEMS = 1000, 500, 50


def json_value(schema: Any) -> Element:
    ebnf = Ebnf()
    values = JsonValues(ebnf, root := ToolSchema(schema))
    return ebnf.element(values.of([root.schema]) or values.anything())


class JsonValues:
    """Rules for the values of one schema and its subschemas. None means that no value fits.

    A syntax that differs from JSON only in its strings and keys gives their `quoting`, which has
    the same quote at both ends, and overrides `_string` and `_key`.
    """

    def __init__(self, ebnf: Ebnf, root: ToolSchema, quoting: Quoting | None = None) -> None:
        self._ebnf, self._root = ebnf, root
        self._quoting = quoting or json_quoting(ebnf)
        self._space = ebnf.rule(rf"[ \t\r\n]{{0,{_INDENT}}}")
        self._known: dict[tuple[int, ...], str | None] = {}
        self._open: dict[
            tuple[int, ...], str | None
        ] = {}  # being built; named once found recursive

    def arguments(self) -> str:
        """An object that fits the whole schema, or any object if none does."""
        shapes = self.shapes([self._root.schema])
        choices = [each for shape in shapes for each in self.objects(shape)]
        return self._ebnf.rule(*choices or self.objects(ANY_SHAPE))

    def shapes(self, schemas: Iterable[Any]) -> list[Shape]:
        ebnf = self._ebnf
        return (
            [ANY_SHAPE] if ebnf.exhausted else shapes_of([*schemas], self._root.schema, ebnf.spend)
        )

    def of(self, schemas: Iterable[Any]) -> str | None:
        """A value that fits all these schemas."""
        limits = [each for each in schemas if each is False or (each and isinstance(each, dict))]
        key = tuple(map(id, limits))
        if key in self._open:
            self._open[key] = self._open[key] or self._ebnf.reserve()
            return self._open[key]
        if key not in self._known:
            if not limits or len(self._open) > _DEEPEST or self._ebnf.exhausted:
                return self.anything()
            self._open[key] = None
            choices = [each for shape in self.shapes(limits) for each in self.choices(shape)]
            if name := self._open.pop(key):
                self._ebnf.define(name, choices or [self.anything()])
            self._known[key] = name or (self._ebnf.rule(*choices) if choices else None)
        return self._known[key]

    def anything(self) -> str:
        return self._ebnf.recursive("any", lambda _: self.choices(ANY_SHAPE))

    def choices(self, shape: Shape, *, strings: bool = True) -> Iterator[str]:
        if (values := listed(shape)) is not None:
            yield from (self._exactly(each) for each in values if strings or type(each) is not str)
            return
        ebnf, types = self._ebnf, shape.types()
        if "string" in types and strings:
            yield f"{self._quoting.end} {text(ebnf, shape, self._quoting)}"
        if "number" in types:
            yield from number(ebnf, shape)
        elif "integer" in types:
            yield from integer(ebnf, shape)
        if "boolean" in types:
            yield from ('"true"', '"false"')
        if "null" in types:
            yield '"null"'
        if "array" in types:
            yield from self._array(shape)
        if "object" in types:
            yield from self.objects(shape)

    def objects(self, shape: Shape) -> Iterator[str]:
        ebnf, space = self._ebnf, self._space

        def member(key: str | None, declared: list[str], schemas: Iterable[Any]) -> str | None:
            if (value := self.of(schemas)) is None:
                return None
            return ebnf.rule(f"{self._key(key, declared)} {space} {value} {space}")

        if rest := members_of(ebnf, shape, member, ebnf.rule(f'"," {space}'), ebnf.rule('"}"')):
            yield f'"{{" {space} {rest}'

    def _array(self, shape: Shape) -> Iterator[str]:
        ebnf, space = self._ebnf, self._space
        least, most = shape.counts("Items")
        if (leading := shape.leading_items()) > _MOST_ITEMS:
            shape, leading = ANY_SHAPE, 0
        least, bounded = min(least, _MOST_ITEMS), most <= _MOST_ITEMS
        counted = int(most) if bounded else max(least, leading, 1)
        comma, rest = ebnf.rule(f'"," {space}'), ['"]"'] * (counted >= least)
        if not bounded and (item := self.of(shape.of_item(leading))):
            step = f"{comma} {item} {space}"
            rest = [ebnf.recursive((step,), lambda more: ['"]"', f"{step} {more}"])]
        for index in reversed(range(counted)):
            item = self.of(shape.of_item(index)) if rest else None
            more = [f"{comma if index else ''} {item} {space} {ebnf.rule(*rest)}"] if item else []
            rest = more + ['"]"'] * (index >= least)
        if rest:
            yield f'"[" {space} {ebnf.rule(*rest)}'

    def _string(self, value: str) -> str:
        return literal(json.dumps(value, ensure_ascii=False))

    def _key(self, key: str | None, declared: list[str]) -> str:
        """A key and its colon. None is any key but those declared."""
        if key is not None:
            return f'{self._exactly(key)} {self._space} ":"'
        name = name_other_than(self._ebnf, declared, self._quoting)
        return f'{self._quoting.end} {name} {self._space} ":"'

    def _exactly(self, value: Any) -> str:
        space = self._space
        self._ebnf.spend(1 + len(value) // 256 if isinstance(value, str) else 1)
        if isinstance(value, str):
            return self._string(value)
        if isinstance(value, dict):
            inner = [f"{self._key(key, [])} {space} {self._exactly(value[key])}" for key in value]
            ends = '"{"', '"}"'
        elif isinstance(value, list):
            inner, ends = [*map(self._exactly, value)], ('"["', '"]"')
        else:
            return literal(json.dumps(value))
        items = f'"," {space} '.join(f"{each} {space} " for each in inner)
        return f"{ends[0]} {space} {items}{ends[1]}"


def listed(shape: Shape) -> list[Any] | None:
    """A shape's `enum`, unless it is too long to compile quickly."""
    values = shape.values()
    return values if values is None or len(values) <= _MOST_LISTED else None


def members_of(
    ebnf: Ebnf,
    shape: Shape,
    member: Callable[[str | None, list[str], Iterable[Any]], str | None],
    separator: str,
    closer: str,
) -> str | None:
    """`member` makes a rule from a key (None for any other), the declared keys and its schemas."""
    if ebnf.exhausted or len(shape.declared()) > _MOST_KEYS:
        shape = ANY_SHAPE
    keys, required = shape.declared(), shape.required()
    declared = {key: rule for key in keys if (rule := member(key, keys, shape.of_key(key)))}
    if not declared.keys() >= {*required}:
        return None
    # Such a schema allows more keys only by omission, and a small model invents them without end.
    undeclared = None if shape.lists_all_keys() else member(None, keys, shape.of_key(None))
    return members(ebnf, declared, required, undeclared, separator, closer)
