"""Prints docs/reference/settings.md. `make docs` saves it, and a test fails if that is stale."""

from typing import Literal, get_args, get_origin

from gateway.commands.flags import default_of, flag_of, variable_of
from gateway.settings import (
    DEFAULT_MODEL,
    FALLBACK_MODEL,
    BackendSettings,
    EngineSettings,
    ModelSettings,
    Settings,
)

INTRODUCTION = f"""\
# Settings

<!-- `make docs` writes this page from gateway/settings.py. -->

Every setting is a flag and a variable, and the flag wins. An empty variable counts as unset.
`BURSTGATE_ENGINE` takes several engines, separated by spaces or commas. Give keys as variables,
because other users of a machine can read a command line.

With no `MODEL`, burstgate serves `{DEFAULT_MODEL}`. If the Hub refuses that one, it says so and
serves `{FALLBACK_MODEL}`. A model that you name is never swapped. With an engine that is
already running, name the model that it serves, since the gateway needs its tokenizer.
[Engines](../guides/engines.md) says how `--engine auto` chooses.

`burstgate serve` takes every setting. The last column says which other commands do, and which
settings can stand in a table of [`--models`](../guides/models.md).

| Flag | Variable | Default | Meaning | Also for |
|---|---|---|---|---|
"""


def page():
    rows = []
    for name, field in Settings.model_fields.items():
        about = field.description
        if get_origin(field.annotation) is Literal:
            about += (
                " One of " + ", ".join(f"`{each}`" for each in get_args(field.annotation)) + "."
            )
        default = "off" if field.annotation is bool else default_of(field)
        commands = {"engine": EngineSettings, "doctor": BackendSettings}
        also = ", ".join(command for command, kind in commands.items() if name in kind.model_fields)
        if name in ModelSettings.model_fields and name not in ("models", "served_model_name"):
            also = f"{also}, `--models`".removeprefix(", ")
        rows.append(f"| `{flag_of(name)}` | `{variable_of(name)}` | {default} | {about} | {also} |")
    return INTRODUCTION + "\n".join(rows)


if __name__ == "__main__":
    print(page())
