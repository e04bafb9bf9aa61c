"""A JSON Schema as a list of shapes: alternatives with no reference and no union left in them.

Any input is read as far as it can be. What is not understood, or would make too many shapes, is
left out. Every keyword only narrows a schema, so leaving one out never loses a value.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parsers.tool_schema import ANY_TYPE, ToolSchema, type_of, values_of

_MOST_SHAPES = 256
_MOST_STEPS = 2000
_ENTRIES_IN_A_STEP = 16  # so many are looked through in the time that one schema is opened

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
        listed = min(filter(None, map(values_of, self.parts)), key=len, default=None)
        types = self.types()
        return listed and [value for value in listed if _has_type(value, types)]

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
        tuples = self.stated("prefixItems", list) + self.stated("items", list)
        return max(map(len, tuples), default=0)

    def of_item(self, index: int) -> Iterator[Any]:
        for part in self.parts:
            leading, rest = part.get("prefixItems"), part.get("items")
            if isinstance(rest, list):  # as drafts before 2020 put it
                leading, rest = rest, part.get("additionalItems")
            yield leading[index] if isinstance(leading, list) and index < len(leading) else rest


ANY_SHAPE = Shape(())


def shapes_of(
    schemas: Sequence[Any], root: ToolSchema, spend: Callable[[int], None]
) -> list[Shape]:
    """The shapes of a value that has to fit all these schemas. `root` is where references lead.

    `spend` is told of the work: a schema is opened again for each reference to it.
    """
    shapes: list[Shape] = []
    # Each holds the parts that are settled, and the schemas that are still to be opened.
    waiting: list[tuple[list[Mapping[str, Any]], list[Any]]] = [([], [*schemas])]
    for _ in range(_MOST_STEPS):
        if not waiting:
            break
        parts, unopened = waiting.pop()
        spend(1 + (len(parts) + len(unopened)) // _ENTRIES_IN_A_STEP)
        if not unopened:
            lists = (each for part in parts for each in part.values() if type(each) in (list, dict))
            spend(sum(map(len, lists)) // _ENTRIES_IN_A_STEP)
            shapes.append(Shape(parts))
            continue
        schema, *rest = unopened
        if isinstance(schema, tuple):  # the branches of a union
            fits = len(shapes) + len(waiting) + len(schema) <= _MOST_SHAPES
            waiting += (
                [(parts, [each, *rest]) for each in schema[::-1]] if fits else [(parts, rest)]
            )
        elif isinstance(schema, Mapping) and not any(schema is part for part in parts):
            own = Shape([schema])
            unions = [tuple(each) for key in ("anyOf", "oneOf") for each in own.stated(key, list)]
            drawn_in = [
                root.target(schema),
                *(s for each in own.stated("allOf", list) for s in each),
            ]
            waiting.append(
                ([*parts, schema], [*filter(None, drawn_in), *rest, *filter(None, unions)])
            )
        elif schema is not False:
            waiting.append((parts, rest))
    return shapes + [Shape(parts) for parts, _ in waiting]


def _has_type(value: Any, types: frozenset[str]) -> bool:
    return type_of(value) in types or (
        type(value) is float and "integer" in types and not value % 1
    )
