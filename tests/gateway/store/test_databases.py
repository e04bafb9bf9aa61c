"""Both databases against the one protocol, and what is particular to the file."""

import contextlib
import sqlite3
import sys
import time

import pytest

from engine_adapter.errors import StartupError
from gateway.settings import Settings
from gateway.store.opening import database_of, prepared_store
from gateway.store.protocol import StoredRow


def row(previous=""):
    return StoredRow(previous, b"i" * 40, b"o" * 40, b"e" * 20)


@pytest.fixture(params=["sqlite", "redis"])
def opened(request, tmp_path):
    place = str(tmp_path / "responses.db")
    if request.param == "redis":
        server = request.getfixturevalue("redis_server")
        server.client.flushall()
        place = server.url

    def open_database(**bounds):
        database = database_of(Settings(store=place, **bounds))
        owned.callback(database.close)
        database.check()
        return database

    with contextlib.ExitStack() as owned:
        yield open_database


def test_a_chain_ends_at_its_start_at_a_hole_or_past_the_limit(opened):
    database = opened()
    for previous, key in zip(["", *"abc"], "abcd", strict=True):
        database.put(key, row(previous))
    assert database.chain("c", 1000) == [(each, *row()[1:3]) for each in ("b", "a", "")]
    assert len(database.chain("d", 100)) == 2
    assert (database.delete("b"), database.delete("b")) == (True, False)
    assert [previous for previous, *_ in database.chain("d", 1000)] == ["c", "b"]
    assert database.chain("b", 1000) == [] and database.get("b", "input") is None


def test_the_least_recently_used_responses_make_room(opened, monkeypatch):
    monkeypatch.setattr("gateway.store.sqlite._STALE_SECONDS", 0)
    database = opened(store_max_bytes=400)
    for previous, key in [("", "a"), ("a", "b"), ("", "c"), ("", "d")]:
        database.put(key, row(previous))
    database.chain("b", 1000)
    database.delete("d")
    for key in "ef":
        database.put(key, row())
    assert [key for key in "abcdef" if database.get(key, "envelope")] == [*"abef"]


def test_a_live_conversation_keeps_its_start_however_fast_the_store_fills(opened):
    database = opened(store_max_bytes=1000)
    database.put("live", row())
    for number in range(30):
        database.put(str(number), row())
        assert database.chain("live", 1000)


def test_a_response_expires_and_gives_up_its_room(opened):
    database = opened(store_ttl=0.05, store_max_bytes=250)
    database.put("a", row())
    lasting = opened(store_max_bytes=250)
    time.sleep(0.1)  # to poll for it would renew it
    assert database.get("a", "input") is None and database.chain("a", 1000) == []
    database.put("b", row())
    assert lasting.get("a", "input") is None


def test_the_file_and_its_journal_are_private_even_if_it_was_there(tmp_path):
    (path := tmp_path / "responses.db").touch(0o644)
    with contextlib.closing(database_of(Settings(store=str(path)))) as database:
        database.check()
        database.put("a", row())
        assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 3


def test_a_deleted_response_is_in_neither_the_file_nor_its_journal(tmp_path):
    settings = Settings(store=str(tmp_path / "responses.db"))
    with contextlib.closing(database_of(settings)) as database:
        database.check()
        database.put("a", row())
        database.delete("a")
        assert not [each for each in tmp_path.iterdir() if row().input in each.read_bytes()]


@pytest.mark.parametrize(
    ("is_ours", "statement", "words"),
    [(True, "PRAGMA user_version = 2", "version 2"), (False, "CREATE TABLE t (a)", "another")],
)
def test_a_database_that_is_not_ours_is_refused_and_unchanged(tmp_path, is_ours, statement, words):
    settings = Settings(store=str(path := tmp_path / "responses.db"))
    made = prepared_store(settings) if is_ours else contextlib.nullcontext()
    with made, contextlib.closing(sqlite3.connect(path)) as db:
        db.execute(statement)
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(StartupError, match=words), prepared_store(settings):
        pass
    assert (path.read_bytes(), path.stat().st_mode) == before


@pytest.mark.parametrize(
    ("store", "words"),
    [
        ("missing/responses.db", "cannot use missing/responses.db"),
        ("notes.txt", "not a database"),
        (".", "not a regular file"),
        ("false", "or off"),
        ("OFF", "or off"),
        ("redis://127.0.0.1:1?timeuot=1", "cannot be read"),
        ("postgres://127.0.0.1", "redis://"),
        ("redis://:secret@127.0.0.1:port", "cannot be read"),
    ],
)
def test_a_store_that_cannot_be_used_fails_the_start(tmp_path, monkeypatch, store, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("Some notes. " * 20)
    with pytest.raises(StartupError, match=words), prepared_store(Settings(store=store)):
        pass


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gateway.store.redis", None)
    with pytest.raises(StartupError, match="redis extra"):
        database_of(Settings(store="redis://127.0.0.1"))


def test_the_default_file_ends_with_the_gateway_or_its_lack_is_logged(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with prepared_store(Settings()) as settings:
        assert [*map(str, tmp_path.rglob("*.db"))] == [settings.store]
    assert not [*tmp_path.iterdir()]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with prepared_store(Settings()) as settings:
        assert settings.store == "off" and "No responses are stored" in caplog.text
