"""What there is to serve: the tables of `--models`, or else the one model of the flags."""

import contextlib
import difflib
import io
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine_adapter.errors import StartupError
from gateway.settings import BackendSettings, ModelSettings, Settings
from parsers.checkpoint import CheckpointError
from parsers.registry import FORMATS

_LISTS = ("aliases", "engine-arguments")
_LIMITS = {"max_tokens", "max_completion_tokens"}
_KEYS = (*(name.replace("_", "-") for name in ModelSettings.model_fields), *_LISTS)
_NOT_KEYS = {
    "served-model-name": "A table's name is the one that clients see. Give others as aliases",
    "models": "A file cannot name another",
}
_EXAMPLE = 'Each model has a table, such as [models.qwen] with model = "Qwen/Qwen3-8B" under it'


@dataclass(frozen=True, slots=True)
class ModelEntry:
    settings: Settings  # the flags, overridden by the table
    aliases: Sequence[str] = ("*",)
    engine_arguments: Sequence[str] = ()  # for an engine that the gateway starts
    place: str | None = None  # the file and the table

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Prefix any error at start with the file and table that it is about."""
        try:
            yield
        except (StartupError, CheckpointError) as error:
            if self.place is None:
                raise
            raise type(error)(f"{self.place}: {error}") from None


def model_entries(flags: BackendSettings, passed_on: Sequence[str] = ()) -> list[ModelEntry]:
    """`passed_on` are the arguments after `--`. Raises `StartupError`."""
    given = flags.model_dump(exclude_unset=True)
    if (path := flags.models) is None:
        settings = flags if isinstance(flags, Settings) else Settings.model_construct(**given)
        return [ModelEntry(settings, engine_arguments=passed_on)]
    if flags.model or given.get("served_model_name"):
        raise StartupError(
            "--models names every model, so it takes no MODEL or --served-model-name. "
            "Check BURSTGATE_MODEL and BURSTGATE_SERVED_MODEL_NAME too."
        )
    if passed_on:
        raise StartupError("With --models, give the arguments after -- as engine-arguments.")
    entries = [_entry(path, name, table, given) for name, table in _tables(path).items()]
    owners = {entry.settings.served_model_name: entry for entry in entries}
    for entry in entries:
        for alias in entry.aliases:
            if (owner := owners.setdefault(alias, entry)) is not entry:
                other = owner.settings.served_model_name
                raise StartupError(f"{entry.place}, aliases: {alias!r} already means {other}.")
    return entries


def _tables(path: Path) -> dict[str, Any]:
    try:
        data = path.expanduser().read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        document = tomllib.loads(text)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8, at byte {error.start}. Save it so.") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path} is not valid TOML: {error}{_found(text, error)}.") from None
    for key in document.keys() - {"models"}:
        raise StartupError(
            f"{path}: {key!r} is outside the models' tables. {_EXAMPLE}. What they all share is "
            "given as a flag."
        )
    tables = document.get("models")
    if not tables or not isinstance(tables, dict):
        raise StartupError(f"{path} names no model. {_EXAMPLE}.")
    return tables


def _found(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The character at fault, since one that was pasted in may look like a space or a quote."""
    if not (place := re.search(r"line (\d+), column (\d+)", str(error))):
        return ""
    line, column = int(place[1]) - 1, int(place[2]) - 1
    character = text.split("\n")[line][column : column + 1]
    return f", where it has {character!a}" if character else ""


def _entry(path: Path, name: str, table: object, flags: dict[str, Any]) -> ModelEntry:
    place = f"{path}, [models.{json.dumps(name, ensure_ascii=False) if '.' in name else name}]"
    if not isinstance(table, dict) or not name.strip():
        raise StartupError(f"{path}: models.{name} is not a table with a name. {_EXAMPLE}.")
    own: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("_", "-")
        if fault := "It is given twice" if key in own else _fault(name, key, value):
            raise StartupError(f"{place}, {written}: {fault}.")
        own[key] = value
    aliases, arguments = (_strings(own.pop(key, []), f"{place}, {key}") for key in _LISTS)
    values = {key.replace("-", "_"): value for key, value in own.items()}
    try:
        settings = Settings(**{**flags, "model": name, **values, "served_model_name": name})
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]).replace("_", "-")
        raise StartupError(f"{place}, {key}: {first['msg']}.") from None
    if any(spec.startswith("replay") for spec in settings.engine):
        raise StartupError(f"{place}, engine: A replay stands alone, with no --models.")
    settings.request_defaults = _over(flags.get("request_defaults", {}), settings.request_defaults)
    beside = path.expanduser().parent
    settings.model = settings.model and _checkpoint(settings.model, beside)
    kind, _, helper = settings.speculate.partition("=")
    if helper and "speculate" in values:
        settings.speculate = f"{kind}={_checkpoint(helper, beside)}"
    if settings.format and settings.format not in FORMATS and "format" in values:
        settings.format = str(beside / Path(settings.format).expanduser())
    if settings.chat_template and "chat_template" in values:
        settings.chat_template = beside / settings.chat_template.expanduser()
    return ModelEntry(settings, aliases, arguments, place)


def _checkpoint(name: str, beside: Path) -> str:
    """The folder or GGUF of this name beside the file, if there is one. Otherwise a Hub id."""
    return str(beside / name) if (beside / name).exists() else name


def _over(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A table's request defaults over the flag's. The token limit is one field with two names."""
    overruled = _LIMITS if _LIMITS & own.keys() else set()
    return {name: value for name, value in shared.items() if name not in overruled} | own


def _fault(table: str, key: str, value: object) -> str | None:
    field = Settings.model_fields.get(key.replace("-", "_"))
    if key in _NOT_KEYS:
        return _NOT_KEYS[key]
    if key in _KEYS:
        if isinstance(value, bool) and not (field and field.annotation is bool):
            return "It takes a value, and not true or false"  # which would pass for 1 or 0
        return "It is empty. Fill it in, or leave it out" if value == "" else None
    if field:
        return f"It is the same for every model. Give it as the flag --{key}"
    keys = [each for each in _KEYS if each not in _NOT_KEYS]
    if close := difflib.get_close_matches(key.lower(), keys, 1, 0.7):
        return f"There is no such key. Did you mean {close[0]}? If not, remove it"
    if isinstance(value, dict):
        return f'A name with a dot needs quotes, as in [models."{table}.{key}"]'
    return f"There is no such key. A table takes {', '.join(keys)}"


def _strings(value: object, place: str) -> list[str]:
    values: list[Any] = value if isinstance(value, list) else [value]
    run_together = isinstance(value, str) and re.search(r"[\s,]", value)
    if run_together or not all(isinstance(each, str) and each for each in values):
        raise StartupError(f'{place}: It has to be a list of quoted texts, such as ["a", "b"].')
    return values
