"""Grammars compile in processes that can be killed."""

import contextlib
import secrets
import threading
from types import SimpleNamespace

import psutil
import pytest

from engine_adapter.hosted.grammar import compiler as module
from engine_adapter.hosted.grammar.compiler import Compiler, CompilersBusy, MemoryShares
from engine_adapter.hosted.grammar.constraint import GrammarError
from tests.engine_adapter.hosted import networks, rig
from tests.support.service import wait_until

OPTIONAL = {f"property_{n}": {"type": "integer"} for n in range(20000)}
PATIENCE = 121.0  # enough for a busy machine, and it marks this module's processes
ENDLESS = rig.tag(rig.schema({"type": "object", "properties": OPTIONAL, "minProperties": 300}))


def fresh_tag():
    """One that no test has compiled. All have the same length."""
    return rig.tag(rig.text(secrets.token_hex(8)))


def compilers():
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.cmdline()[-1:] == [str(PATIENCE)]:
                found.append(child)
    return found


@pytest.fixture(scope="module")
def compiler(tiny_folder):
    with contextlib.closing(
        Compiler(tiny_folder / "tokenizer.json", networks.SIZE, PATIENCE)
    ) as running:
        yield running
    wait_until(lambda: compilers() == [])


def test_a_tag_is_compiled_once_and_works(compiler):
    tag = rig.tag(rig.text("hi"), rig.marker(rig.CALL))
    first, second = compiler.compile(tag), compiler.compile(tag)
    grammar = first.result()
    assert second.result() is grammar is compiler.compile(tag).result()
    outcome = rig.generate(rig.engine(), [1], 9, grammar, stops=[rig.STOP, rig.CALL])
    assert rig.decode(outcome.tokens) == "hi<call>"


@pytest.mark.parametrize(
    "tag",
    [
        "",
        "[" * 100_000,
        "\ud800",
        rig.tag({"type": "nope"}),
        rig.tag({"type": "regex", "pattern": "(a"}),
        rig.tag(rig.marker("<no such token>")),
        rig.tag(rig.marker(10**7)),
        rig.tag(rig.schema({"$ref": "#/$defs/missing"})),
    ],
    ids=range(8),
)
def test_an_invalid_tag_is_refused(compiler, tag):
    with pytest.raises(GrammarError, match="structural tag"):
        compiler.compile(tag).result()


def test_a_tag_that_takes_too_long_is_refused_and_not_tried_again(tiny_folder):
    hasty = Compiler(tiny_folder / "tokenizer.json", networks.SIZE, 1.0)
    with contextlib.closing(hasty):
        for wait in (None, 0):
            with pytest.raises(GrammarError, match="did not compile in 1 s"):
                hasty.compile(ENDLESS).result(wait)


def test_a_compiler_that_has_died_is_started_again(compiler):
    compiler.compile(rig.tag(rig.text("before"))).result()
    for process in compilers():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert compiler.compile(rig.tag(rig.text("after"))).result()


@pytest.mark.parametrize(
    ("gibibytes", "count", "each", "cache"),
    [(4, 2, 1024, 128), (24, 4, 1536, 512), (128, 8, 4096, 512), (1024, 8, 4096, 512)],
)
def test_the_compilers_memory_suits_the_host(gibibytes, count, each, cache):
    assert module.share_memory(gibibytes << 30) == MemoryShares(count, each << 20, cache << 20)


def test_a_containers_limit_counts_as_the_hosts_memory(tmp_path):
    (limit := tmp_path / "memory.max").write_text("1000000\n")
    assert module.host_memory(limit) == 1000000
    limit.write_text("max\n")
    assert module.host_memory(limit) == psutil.virtual_memory().total


def test_a_tag_that_needs_more_than_its_share_of_memory_is_refused(tiny_folder, monkeypatch):
    monkeypatch.setattr(module, "share_memory", lambda host: MemoryShares(2, 16 << 20, 1 << 20))
    cramped = Compiler(tiny_folder / "tokenizer.json", networks.SIZE, 60)
    with contextlib.closing(cramped), pytest.raises(GrammarError, match=r"crashed|over 16 MiB"):
        cramped.compile(ENDLESS).result(30)


def test_128_tools_compile_within_the_share_of_the_smallest_host(tiny_folder, monkeypatch):
    def parameters(tool):
        properties = {f"p{tool}_{n}": {"type": "string"} for n in range(8)}
        return rig.schema({"type": "object", "properties": properties})

    monkeypatch.setattr(module, "host_memory", lambda: 4 << 30)
    tag = rig.tag({"type": "or", "elements": [*map(parameters, range(128))]})
    with contextlib.closing(Compiler(tiny_folder / "tokenizer.json", networks.SIZE)) as small:
        assert small.compile(tag).result()


@pytest.fixture
def held(compiler, monkeypatch):
    """Every thread of `compiler` is busy until `held.release()`, which lists what it compiled."""
    go, begun, real = threading.Event(), [], compiler._compile

    def wait_and_compile(tag):
        begun.append(tag.decode())
        go.wait()
        return real(tag)

    def release():
        go.set()
        compiler.compile(fresh_tag()).result()
        wait_until(lambda: not compiler._pending)
        return begun

    monkeypatch.setattr(compiler, "_compile", wait_and_compile)
    count = module.share_memory(module.host_memory()).compilers
    running = [compiler.compile(fresh_tag()) for _ in range(count)]
    wait_until(lambda: len(begun) == count)
    yield SimpleNamespace(running=running, release=release)
    go.set()
    wait_until(lambda: not compiler._pending)


def test_a_queued_tag_is_dropped_when_its_last_request_has_left(compiler, held):
    abandoned, shared, resent = fresh_tag(), fresh_tag(), fresh_tag()
    staying = compiler.compile(shared)
    for tag in (abandoned, abandoned, shared, resent):
        assert compiler.compile(tag).cancel()
    again = compiler.compile(resent)
    compiled = held.release()
    assert [compiled.count(tag) for tag in (abandoned, shared, resent)] == [0, 1, 1]
    assert staying.result(0) and again.result(0)


def test_a_tag_that_has_begun_is_kept_for_the_retry_of_a_client_that_left(compiler, held):
    assert all(waiter.cancel() for waiter in held.running)
    assert compiler.compile(held.release()[0]).result(0)


@pytest.mark.parametrize("bound", ["_MOST_PENDING", "_MOST_PENDING_BYTES"])
def test_a_full_queue_refuses_only_new_tags_and_only_for_now(compiler, held, monkeypatch, bound):
    queued, refused = fresh_tag(), fresh_tag()
    unit = 1 if bound == "_MOST_PENDING" else len(queued)
    monkeypatch.setattr(module, bound, (len(held.running) + 1) * unit)
    waiters = [compiler.compile(queued), compiler.compile(queued)]
    with pytest.raises(CompilersBusy):
        compiler.compile(refused).result(0)
    assert all(waiter.cancel() for waiter in waiters)
    assert not compiler.compile(refused).done()


def test_closing_fails_the_tags_that_are_queued(tiny_folder):
    closing = Compiler(tiny_folder / "tokenizer.json", networks.SIZE)
    waiters = [closing.compile(fresh_tag()) for _ in range(20)]
    closing.close()
    assert all(isinstance(waiter.exception(0), OSError) for waiter in waiters)


def test_a_slow_tag_holds_up_no_other(compiler):
    """It is left compiling, so that closing the compiler has to end it."""
    slow = compiler.compile(ENDLESS)
    assert compiler.compile(rig.tag(rig.text("quick"))).result()
    assert not slow.done()
