"""The tools of a Messages request, and the changes that its history makes to them."""

from collections.abc import Iterable, Mapping
from typing import Any

from gateway.apis.history import tool_left_out
from gateway.apis.other_fields import skip_tool
from parsers.chat.fields import Wire, arguments_text, refusal, validated
from parsers.chat.tools import check_tool, function_tool
from parsers.conversation import PromptError, Tool

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_EDITS = {
    **dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    "view_range": {"type": "array", "items": _NUMBER},
    "insert_line": _NUMBER,
}
_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_HOW_TO_EDIT = (
    "view shows a folder, or a file, or its lines in view_range. create writes file_text. "
    "str_replace puts new_str in place of old_str, which has to occur exactly once. insert puts "
    "insert_text after line insert_line."
)
# Anthropic's tools that the client runs, by type without its date. Claude knows them from
# training, so a request has no schema for them. Each has a description, its parameters, and the
# required ones among those.
_BUILTIN: Mapping[str, tuple[str, dict[str, Any], list[str]]] = {
    "bash": (
        "Run a command in a bash session that keeps its state, or restart that session.",
        {"command": _TEXT, "restart": {"type": "boolean"}},
        [],
    ),
    "text_editor": (
        f"View and edit files. {_HOW_TO_EDIT}",
        {"command": {"type": "string", "enum": _EDIT_COMMANDS}, **_EDITS},
        ["command", "path"],
    ),
    "memory": (
        "Keep notes between conversations, in files under /memories. View that folder before you "
        f"begin a task. {_HOW_TO_EDIT} delete removes path. rename moves old_path to new_path.",
        {"command": {"type": "string", "enum": [*_EDIT_COMMANDS, "delete", "rename"]}, **_EDITS}
        | {"old_path": _TEXT, "new_path": _TEXT},
        ["command"],
    ),
}


class _Kind(Wire):
    type: str | None = None


class _Named(Wire):
    name: str
    input_examples: list[Any] | None = None
    strict: bool | None = None


class _Custom(Wire):
    description: str | None = None
    input_schema: dict[str, Any]


class Toolset:
    def __init__(self, declared: Iterable[object], strict: bool) -> None:
        """`strict` is whether every tool is treated as strict."""
        self._strict = strict
        self.hosted: list[str] = []  # the types of the declared tools that were skipped
        self.known: dict[str, Tool] = {}  # by name, with those that have been removed
        self._removed = set[str]()
        for index, raw in enumerate(declared):
            tool = _read(raw, "tools", index)
            if isinstance(tool, str):
                self.hosted.append(tool)
            elif self.known.setdefault(name := tool["function"]["name"], tool) is not tool:
                raise refusal("tools", f"two tools are named {name[:80]!r}")

    @property
    def tools(self) -> list[Tool]:
        return [tool for name, tool in self.known.items() if name not in self._removed]

    def change(self, block: object, *at: str | int) -> list[str]:
        """Apply a `tool_addition` or `tool_removal` block. One for an MCP tool changes nothing.

        Returns a note for the model if the tool cannot be used.
        """
        match block:
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                self._removed.add(name)
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                self._removed.discard(name)
            case {"type": "tool_addition", "tool": {"definition": raw}}:
                try:
                    if not isinstance(tool := _read(raw, *at, "tool", "definition"), str):
                        check_tool(tool, self._strict)
                        self.known[tool["function"]["name"]] = tool
                        self._removed.discard(tool["function"]["name"])
                except PromptError as error:
                    return [tool_left_out(raw, error)]
        return []


def _read(raw: object, *at: str | int) -> Tool | str:
    """The tool as a function, or its type if it is skipped."""
    kind = validated(_Kind, raw, *at).type or "custom"
    description: str | None
    if kind in ("custom", "function"):
        custom = validated(_Custom, raw, *at)
        description, schema = custom.description, custom.input_schema
    elif builtin := _BUILTIN.get(kind.rpartition("_")[0]):
        description, properties, required = builtin
        schema = {"type": "object", "properties": properties, "required": required}
    else:
        skip_tool(kind, *at)
        return kind
    tool = validated(_Named, raw, *at)
    examples = [f"Example input: {arguments_text(each)}" for each in tool.input_examples or ()]
    if examples:
        description = "\n".join(filter(None, [description, *examples]))
    return function_tool(tool.name, description, schema, tool.strict)
