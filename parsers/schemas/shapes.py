"""A normalised schema as a list of shapes: alternatives with no reference or union left in them.

Any input is read as far as it can be. What is not understood, or would make too many shapes, is
left out. Every keyword only narrows a schema, so leaving one out never loses a value.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parsers.schemas.normalise import resolve

ANY_TYPE = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
OPENED = ("$ref", "allOf", "anyOf", "oneOf")  # the keywords that lead to a shape's other parts

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_NOT_SEARCHED = (*OPENED, "$defs", "definitions")
_MOST_STEPS = 20_000
_ENTRIES_IN_A_STEP = 16  # list entries that take as long to look through as a schema does to open

_OF_OTHER_KEYS = (
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"),
    *("minProperties", "dependentRequired", "dependentSchemas", "dependencies", "if"),
)


@dataclass(frozen=True, slots=True)
class Shape:
    """Schemas that all apply to one value. Only their own keywords count."""

    parts: Sequence[Mapping[str, Any]]

    def stated(self, keyword: str, *kinds: type) -> list[Any]:
        """Each part's value for a keyword, where it is of the right kind."""
        return [part[keyword] for part in self.parts if type(part.get(keyword)) in kinds]

    def types(self) -> frozenset[str]:
        types = ANY_TYPE
        for named in self.stated("type", str, list):
            names = frozenset(map(str, named if isinstance(named, list) else [named]))
            if names and names <= ANY_TYPE:
                types &= names | {"integer"} if "number" in names else names
        return types

    def values(self) -> list[Any] | None:
        """All the values that can fit, if they are listed."""
        listed = min(filter(None, map(_values_of, self.parts)), key=len, default=None)
        types = self.types()
        return listed and [value for value in listed if _has_type(value, types)]

    def value_types(self) -> frozenset[str]:
        """Its types, narrowed to those of its values if they are listed."""
        values = self.values()
        return self.types() if values is None else frozenset(map(type_of, values))

    def counts(self, what: str) -> tuple[int, float]:
        """The least and the most `Length` or `Items`."""
        least = max([0, *self.stated(f"min{what}", int)])
        return least, max(0, min([math.inf, *self.stated(f"max{what}", int)]))

    def required(self) -> list[str]:
        lists = self.stated("required", list)
        return [*dict.fromkeys(key for keys in lists for key in keys if isinstance(key, str))]

    def declared(self) -> list[str]:
        listed = (key for properties in self.stated("properties", dict) for key in properties)
        return [*dict.fromkeys([*listed, *self.required()])]

    def lists_all_keys(self) -> bool:
        """Whether it names some properties, and has no keyword that speaks of others."""
        hinted = any(keyword in part for part in self.parts for keyword in _OF_OTHER_KEYS)
        return any(self.stated("properties", dict)) and not hinted

    def of_key(self, key: str | None) -> Iterator[Any]:
        """The schemas of a property. None stands for any that is not declared."""
        for part in self.parts:
            if isinstance(listed := part.get("properties"), dict) and key in listed:
                yield listed[key]
            elif not part.get("patternProperties"):
                yield part.get("additionalProperties")

    def leading_items(self) -> int:
        """How many items have a schema of their own."""
        return max(map(len, self.stated("prefixItems", list)), default=0)

    def of_item(self, index: int) -> Iterator[Any]:
        for part in self.parts:
            leading, rest = part.get("prefixItems"), part.get("items")
            yield leading[index] if isinstance(leading, list) and index < len(leading) else rest


ANY_SHAPE = Shape(())


def shapes_of(
    schemas: Sequence[Any], root: Any, spend: Callable[[int], None], most: int = 256
) -> list[Shape]:
    """The shapes of a value that has to fit all these schemas. References lead into `root`.

    A union is left out if it would make more than `most` shapes. `spend` is told how many steps
    the work took, which includes looking through each shape's lists later.
    """
    shapes: list[Shape] = []
    # Each entry holds the parts that are settled, and the schemas that are still to be opened.
    waiting: list[tuple[list[Mapping[str, Any]], list[Any]]] = [([], [*schemas])]
    steps = 0
    while waiting and steps < _MOST_STEPS:
        parts, unopened = waiting.pop()
        steps += 1 + (len(parts) + len(unopened)) // _ENTRIES_IN_A_STEP
        if not unopened:
            own = (each for part in parts for key, each in part.items() if key not in _NOT_SEARCHED)
            steps += (
                sum(len(each) for each in own if type(each) in (list, dict)) // _ENTRIES_IN_A_STEP
            )
            shapes.append(Shape(parts))
            continue
        schema, *rest = unopened
        if isinstance(schema, tuple):  # the branches of a union
            fits = len(shapes) + len(waiting) + len(schema) <= most
            waiting += (
                [(parts, [each, *rest]) for each in schema[::-1]] if fits else [(parts, rest)]
            )
        elif isinstance(schema, Mapping) and not any(schema is part for part in parts):
            all_of, *unions = (_listed(schema, key) for key in ("allOf", "anyOf", "oneOf"))
            drawn_in = filter(None, [resolve(schema.get("$ref"), root), *all_of])
            waiting.append(
                ([*parts, schema], [*drawn_in, *rest, *map(tuple, filter(None, unions))])
            )
        elif schema is not False:
            waiting.append((parts, rest))
    spend(steps)
    return [Shape([each for each in schemas if isinstance(each, Mapping)])] if waiting else shapes


def common_parts(shapes: Sequence[Shape]) -> list[Mapping[str, Any]]:
    """The parts that every one of these shapes has."""
    counts = Counter(id(part) for shape in shapes for part in shape.parts)
    return [part for shape in shapes[:1] for part in shape.parts if counts[id(part)] == len(shapes)]


def type_of(value: object) -> str:
    """The JSON Schema type of a decoded JSON value."""
    return "null" if value is None else _TYPES.get(type(value), "object")


def _values_of(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")


def _listed(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _has_type(value: Any, types: frozenset[str]) -> bool:
    return type_of(value) in types or (
        type(value) is float and "integer" in types and not value % 1
    )
