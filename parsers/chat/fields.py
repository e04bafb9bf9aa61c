"""Validates JSON from a client, with errors that name the field at fault."""

import json
from typing import Annotated, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from parsers.conversation import PromptError

_Model = TypeVar("_Model", bound=BaseModel)


class Wire(BaseModel):
    """Unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)


def validated(model: type[_Model], value: object, *at: str | int) -> _Model:
    """`value` as a `model`, or a `PromptError` that names the field. `at` is its path."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        message = first["msg"].removeprefix("Value error, ")
        if first["type"] == "model_type":  # pydantic's own words name a class of ours
            message = "Input should be an object"
        raise refusal(field_path(*at, *first["loc"]), message) from None


def field_path(*steps: str | int) -> str:
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s[:80]}" for s in steps)[1:]


def refusal(param: str, reason: str) -> PromptError:
    return PromptError(f"{param}: {reason}.", param)


def arguments_text(arguments: object) -> str:
    """Arguments that came back as an object, spaced as most models write them."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


Arguments: TypeAlias = Annotated[str, BeforeValidator(arguments_text)]
