"""vLLM's `structured_outputs`, and its older `guided_*` fields."""

from dataclasses import replace
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, BeforeValidator, Field

from gateway import limits
from parsers.chat.fields import refusal
from parsers.conversation import Requirements
from parsers.json_text import read_json
from parsers.schemas.checks import flaw, pattern_flaw

_Schema: TypeAlias = Annotated[
    dict[str, Any],
    BeforeValidator(lambda it: read_json(it, limits.NESTING) if isinstance(it, str) else it),
]
_Choices: TypeAlias = Annotated[list[str], Field(min_length=1)]
_Source: TypeAlias = Annotated[str, Field(min_length=1)]

_KINDS = ("json", "json_object", "choice", "regex", "grammar")


class StructuredOutputFields(BaseModel, extra="allow"):
    json_: _Schema | None = Field(default=None, alias="json")
    json_object: bool | None = None
    choice: _Choices | None = None
    regex: _Source | None = None
    grammar: _Source | None = None


class ConstraintFields(BaseModel):
    structured_outputs: StructuredOutputFields | None = None
    guided_json: _Schema | None = None
    guided_choice: _Choices | None = None
    guided_regex: _Source | None = None
    guided_grammar: _Source | None = None

    def constrain(self, requirements: Requirements) -> tuple[Requirements, str | None]:
        """The requirements with the constraint, and the field that states it, if there is one."""
        stated = self._stated()
        if not stated:
            return requirements, None
        (param, kind, value), *others = stated
        if others or requirements.answer_schema is not None:
            other = others[0][0] if others else "a response format"
            raise refusal(param, f"it cannot be used together with {other}")
        if kind.startswith("json"):
            schema = value if kind == "json" else {"type": "object"}
            why, requirements = flaw(schema), replace(requirements, answer_schema=schema)
        else:
            pattern = {kind: value}
            why, requirements = pattern_flaw(pattern), replace(requirements, answer_pattern=pattern)
        if why:
            raise refusal(param, why)
        return requirements, param

    def _stated(self) -> list[tuple[str, str, Any]]:
        """Each constraint's field, kind and value."""
        given = [(f"guided_{kind}", kind, getattr(self, f"guided_{kind}", None)) for kind in _KINDS]
        if self.structured_outputs:
            # A client that serialises vLLM's own class sends private fields and all defaults.
            for name, value in self.structured_outputs:
                if not name.startswith("_"):
                    kind = name.removesuffix("_")
                    given.append((f"structured_outputs.{kind[:80]}", kind, value))
        stated = [each for each in given if each[2] is not None and each[2] is not False]
        for param, kind, _ in stated:
            if kind not in _KINDS:
                raise refusal(param, f"only {', '.join(_KINDS)} are supported")
        return stated
