"""Responses' kinds of tools, as the plain functions that every format can call.

A tool in a namespace gets a longer name. A custom tool, whose input is free text, becomes a
function of one string, and a built-in tool that the client runs becomes a function too. Hosted
tools are skipped, because there is nothing here to run them.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from gateway.apis.history import tool_left_out
from gateway.apis.other_fields import skip_tool
from gateway.apis.responses.builtin_tools import ARGUMENT_FIELDS, BuiltinTool
from parsers.chat.fields import Wire, refusal, validated
from parsers.chat.tools import (
    NAME_LENGTH,
    check_tool,
    custom_tool,
    function_tool,
    refuse_input_schema,
)
from parsers.conversation import PromptError, Tool

_At = tuple[str | int, ...]


class _Kind(Wire):
    type: str = "function"


class _Function(Wire):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Format(Wire):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type == "grammar" and None in (self.syntax, self.definition):
            raise ValueError("a grammar needs a syntax and a definition")
        return self


class _Custom(Wire):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: _Format | None = None


class _Namespace(Wire):
    type: Literal["namespace"]
    name: str = Field(max_length=NAME_LENGTH)
    description: str | None = None
    tools: list[Any]


@dataclass(frozen=True, slots=True)
class Target:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: str = "function"  # or "custom", or that of a built-in tool


class Added(NamedTuple):
    names: dict[str, None]  # in order, and each once
    notes: list[str]  # for the model, in place of the tools that cannot be used


class ToolReference(Wire):
    """A tool or a namespace, as `tool_choice` and a `configuration_update` name it."""

    type: str = "function"
    name: str = ""
    namespace: str | None = None

    def flat_name(self) -> str:
        return self.type if self.type in ARGUMENT_FIELDS else flat_name(self.name, self.namespace)


def flat_name(name: str, namespace: str | None) -> str:
    """The name that the model sees. `functions` is OpenAI's namespace for tools that have none."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class Toolbox:
    """A request's tools, with those that its history adds and removes."""

    def __init__(self, declared: Iterable[object], strict: bool) -> None:
        """`strict` is whether every tool is treated as strict."""
        self._strict = strict
        self.targets: dict[str, Target] = {}
        self.hosted: list[str] = []  # the types of the declared tools that were skipped
        self._tools: dict[str, Tool] = {}
        # When each tool, each namespace and "all" was last switched, and whether it was on. The
        # latest of a tool's three entries decides, so no change has to visit every tool.
        self._switches: dict[tuple[str, str | None], tuple[int, bool]] = {}
        self._clock = itertools.count(1)
        self.echo = self._add(declared, None, Added({}, []), ("tools",))

    @property
    def tools(self) -> list[Tool]:
        return [tool for name, tool in self._tools.items() if self._is_on(name)]

    def add(self, declared: Iterable[object], *at: str | int) -> Added:
        """Add tools from the history, each in place of its earlier definition."""
        added = Added({}, [])
        self._add(declared, None, added, at)
        return added

    def switch(self, reference: ToolReference, *, on: bool) -> None:
        """Offer or withdraw a known tool, or all those of a namespace."""
        if reference.type == "namespace":
            self._switches["namespace", reference.name] = (next(self._clock), on)
        elif reference.type != "mcp":
            self._switches["tool", reference.flat_name()] = (next(self._clock), on)

    def withdraw_all(self) -> None:
        self._switches["all", None] = (next(self._clock), False)

    def _is_on(self, name: str) -> bool:
        keys = ("tool", name), ("namespace", self.targets[name].namespace), ("all", None)
        return max(self._switches.get(key, (0, True)) for key in keys)[1]

    def _add(
        self, declared: Iterable[Any], namespace: _Namespace | None, added: Added, at: _At
    ) -> list[dict[str, Any]]:
        """Returns the tools that were not skipped, as a response repeats them."""
        kept: list[dict[str, Any]] = []
        for index, raw in enumerate(declared):
            # A namespace's description can be pages long, so only its first tool carries it.
            preface = namespace.description if namespace and not kept else None
            try:
                if echo := self._add_one(raw, namespace, preface, added, (*at, index)):
                    kept.append(echo)
            except PromptError as error:
                if at[0] == "tools":
                    raise
                added.notes.append(tool_left_out(raw, error))
        return kept

    def _add_one(
        self, raw: Any, namespace: _Namespace | None, preface: str | None, added: Added, at: _At
    ) -> dict[str, Any] | None:
        group = namespace.name if namespace else None
        match kind := validated(_Kind, raw, *at).type:
            case "function":
                plain = validated(_Function, raw, *at)
                refuse_input_schema(raw, *at)
                target, echo = Target(plain.name, group), plain.model_dump()
                name, about = flat_name(plain.name, group), _joined(preface, plain.description)
                tool = function_tool(name, about, plain.parameters, plain.strict)
            case "custom":
                free = validated(_Custom, raw, *at)
                target, echo = Target(free.name, group, kind), free.model_dump(exclude_none=True)
                name, about = flat_name(free.name, group), _joined(preface, free.description)
                tool = custom_tool(name, about, free.format.definition if free.format else None)
            case "namespace" if namespace is None:
                inner = validated(_Namespace, raw, *at)
                members = self._add(inner.tools, inner, added, (*at, "tools"))
                echo = {"description": inner.description or "", "tools": members}
                return {"type": kind, "name": inner.name, **echo}
            case _ if (
                kind in ARGUMENT_FIELDS
                and (builtin := validated(BuiltinTool, raw, *at)).runs_in_client()
            ):
                name, target, echo, tool = kind, Target(kind, None, kind), raw, builtin.function()
            case _:
                skip_tool(kind, *at)
                self.hosted += [kind] if at[0] == "tools" else []
                return None
        in_history = at[0] != "tools"
        if in_history:
            check_tool(tool, self._strict)
        # The history may define a tool anew. But `b` in the namespace `a` is not the tool `a__b`.
        taken = name in self.targets and self._is_on(name)
        if taken and not (in_history and self.targets[name].name == target.name):
            raise refusal("tools", f"two tools are named {name[:80]!r}")
        self._tools[name], self.targets[name] = tool, target
        self._switches["tool", name] = (next(self._clock), True)
        added.names[name] = None
        return echo


def _joined(*descriptions: str | None) -> str | None:
    return "\n\n".join(filter(None, descriptions)) or None
