"""`--store`: which database holds the responses."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from engine_adapter.errors import StartupError
from gateway.settings import Settings
from gateway.store.protocol import Database
from gateway.store.sqlite import SqliteDatabase
from gateway.tapes.kept import temporary_folder

log = logging.getLogger("burstgate")

# Whoever writes one of these wants no file of that name. YAML turns a bare `off` into `false`.
_NOT_PATHS = ("off", "false", "no", "none", "0", "on", "true", "yes", "1", "memory", ":memory:")


@contextlib.contextmanager
def prepared_store(settings: Settings) -> Iterator[Settings]:
    """Check the store before any engine loads. Yields the settings with the default file named.

    Raises `StartupError` if a store that was asked for cannot be used. A Redis that is down may
    come up later, so that is only logged.
    """
    with contextlib.ExitStack() as owned:
        if settings.store is None:
            try:
                path = owned.enter_context(temporary_folder("responses")) / "responses.db"
                _check(database_of(settings.model_copy(update={"store": str(path)})))
                store = str(path)
            except SqliteDatabase.errors as error:
                advice = "Set TMPDIR to a folder for them, or use --store"
                log.warning("No responses are stored. %s (%s).", advice, error)
                store = "off"
            settings = settings.model_copy(update={"store": store})
        elif database := database_of(settings):
            try:
                _check(database)
            except database.errors as error:
                if isinstance(database, SqliteDatabase):
                    raise StartupError(f"--store cannot use {settings.store}: {error}.") from None
                log.warning("Responses cannot be stored until Redis works (%s).", error)
        yield settings


def database_of(settings: Settings) -> Database | None:
    """None if nothing is to be stored. No connection is made yet. Raises `StartupError`."""
    place, bounds = settings.store, (settings.store_ttl, settings.store_max_bytes)
    if place is None or place == "off":
        return None
    if place.lower() not in _NOT_PATHS and not re.match(r"[\w+]+://", place):
        return SqliteDatabase(Path(place).expanduser(), *bounds)
    if not place.startswith(("redis://", "rediss://")):
        raise StartupError("--store takes a path, a redis:// or rediss:// URL, or off.")
    try:
        from gateway.store.redis import RedisDatabase

        return RedisDatabase(place, *bounds)
    except ImportError:
        raise StartupError("--store needs the redis extra: pip install -e '.[redis]'") from None
    except (ValueError, TypeError):  # its message may quote a password
        raise StartupError("--store has a Redis URL that cannot be read.") from None


def _check(database: Database | None) -> None:
    if database is not None:
        with contextlib.closing(database):
            database.check()
