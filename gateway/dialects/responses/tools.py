"""Responses' kinds of tools, as the plain functions that every format can call.

A tool in a namespace gets a longer name. A custom tool, whose input is free text, becomes a
function of one string. Hosted tools are skipped, because there is nothing here to run them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import model_validator

from gateway import limits
from gateway.dialects.custom_tools import custom_tool
from gateway.dialects.wire import Wire, function_tool, refusal, validated
from parsers.conversation import Tool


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
    name: str
    description: str | None = None
    tools: list[Any]


@dataclass(frozen=True, slots=True)
class Target:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    """The name that the model sees. `functions` is OpenAI's namespace for tools that have none."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class Toolbox:
    def __init__(self, declared: Iterable[object]) -> None:
        self.targets: dict[str, Target] = {}
        self.skipped: list[str] = []  # their types
        self._tools: dict[str, Tool] = {}
        self.echo = self.add(declared, "tools")

    @property
    def tools(self) -> list[Tool]:
        return list(self._tools.values())

    def add(self, declared: Iterable[object], *at: str | int) -> list[dict[str, Any]]:
        """Add tools, each in place of an earlier one of its name. Returns those not skipped."""
        return self._add(declared, None, set(), at)

    def _add(
        self,
        declared: Iterable[object],
        namespace: _Namespace | None,
        seen: set[str],
        at: tuple[str | int, ...],
    ) -> list[dict[str, Any]]:
        kept: list[dict[str, Any]] = []
        for index, raw in enumerate(declared):
            tool: _Function | _Custom
            match validated(_Kind, raw, *at, index).type:
                case "function":
                    tool = validated(_Function, raw, *at, index)
                case "custom":
                    tool = validated(_Custom, raw, *at, index)
                case "namespace" if namespace is None:
                    group = validated(_Namespace, raw, *at, index)
                    members = self._add(group.tools, group, seen, (*at, index, "tools"))
                    about = {"description": group.description or "", "tools": members}
                    kept.append(group.model_dump(include={"type", "name"}) | about)
                    continue
                case kind:
                    self.skipped.append(kind)
                    continue
            # A namespace's description can be pages long, so only its first tool carries it.
            preface = namespace.description if namespace and not kept else None
            self._put(tool, namespace.name if namespace else None, preface, seen)
            kept.append(tool.model_dump(exclude_none=isinstance(tool, _Custom)))
        return kept

    def _put(
        self, tool: _Function | _Custom, namespace: str | None, preface: str | None, seen: set[str]
    ) -> None:
        name = flat_name(tool.name, namespace)
        if name in seen:
            raise refusal("tools", f"two tools are named {name[:80]!r}")
        if len(self._tools) >= limits.TOOLS and name not in self._tools:
            raise refusal("tools", f"there are more than {limits.TOOLS} tools")
        seen.add(name)
        description = "\n\n".join(filter(None, [preface, tool.description])) or None
        if isinstance(tool, _Function):
            self._tools[name] = function_tool(name, description, tool.parameters, tool.strict)
        else:
            grammar = tool.format.definition if tool.format else None
            self._tools[name] = custom_tool(name, description, grammar)
        self.targets[name] = Target(tool.name, namespace, isinstance(tool, _Custom))
