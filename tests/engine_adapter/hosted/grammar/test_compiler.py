"""Grammars compile in processes that can be killed."""

import contextlib

import psutil
import pytest

from engine_adapter.hosted.grammar.compiler import Compiler
from engine_adapter.hosted.grammar.constraint import GrammarError
from tests.engine_adapter.hosted import networks, rig
from tests.support.service import wait_until

OPTIONAL = {f"property_{n}": {"type": "integer"} for n in range(20000)}
PATIENCE = 121.0  # enough for a busy machine, and it marks this module's processes
ENDLESS = rig.tag(rig.schema({"type": "object", "properties": OPTIONAL, "minProperties": 300}))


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


def test_a_slow_tag_holds_up_no_other(compiler):
    """It is left compiling, so that closing the compiler has to end it."""
    slow = compiler.compile(ENDLESS)
    assert compiler.compile(rig.tag(rig.text("quick"))).result()
    assert not slow.done()
