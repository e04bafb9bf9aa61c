"""Command-line flags, made from the fields of a settings class."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from engine_adapter.errors import StartupError

_S = TypeVar("_S", bound=BaseSettings)


def flag_of(name: str) -> str:
    return "MODEL" if name == "model" else f"--{name.replace('_', '-')}"


def variable_of(name: str) -> str:
    return f"BURSTGATE_{name.upper()}"


def default_of(field: FieldInfo) -> str:
    default = field.default
    if default in (None, {}):
        return ""
    return " ".join(default) if isinstance(default, list) else str(default)


def with_flags(command: Callable[[typer.Context, _S], None]) -> Callable[..., None]:
    """Turn a function that takes a settings object into a typer command, with a flag per field."""
    kind: type[_S] = get_type_hints(command)["settings"]

    def run(context: typer.Context, **given: Any) -> None:
        chosen = {name: value for name, value in given.items() if value not in (None, [])}
        try:
            settings = kind(**chosen)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            source = flag_of(name) if name in chosen else variable_of(name)
            raise StartupError(f"{source}: {first['msg']}.") from None
        command(context, settings)

    parameters = [
        inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        *(_parameter(name, field) for name, field in kind.model_fields.items()),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    run.__doc__ = command.__doc__
    return run


def _placeholder(name: str, field: FieldInfo) -> str:
    if get_origin(field.annotation) is dict:
        return "JSON"
    kinds = get_args(field.annotation) or (field.annotation,)
    if get_origin(kinds[0]) is Literal:  # an optional choice
        kinds = get_args(kinds[0])
    if all(isinstance(kind, str) for kind in kinds):
        return "|".join(kinds)
    plain = {bool: "", int: "N", float: "SECONDS", Path: "PATH"}
    return plain.get(kinds[0], name.rpartition("_")[2].upper())


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    # Each default is None, so that a flag which is not given leaves the variable in force.
    annotation: Any = str if get_origin(field.annotation) is dict else field.annotation
    about = field.description or ""
    if annotation is not bool and (default := default_of(field)):
        about += f" Default: {default}."
    if name == "model":
        info = typer.Argument(help=about, show_default=False, metavar="MODEL")
    else:
        info = typer.Option(help=about, show_default=False, metavar=_placeholder(name, field))
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[annotation | None, info],
    )
