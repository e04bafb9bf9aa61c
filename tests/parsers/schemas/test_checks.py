"""A client's schema is checked properly, and can neither hang the gateway nor make it fetch."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from parsers import Content, Finish
from parsers.conversation import Requirements
from parsers.json_text import NESTING
from parsers.schemas import validator
from parsers.schemas.checks import SCHEMA_BYTES, flaw, violation
from parsers.schemas.validator import Unchecked
from parsers.turn.transcript import Transcript
from parsers.turn.verdict import Rules, judge

TREE = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$defs": {"name": {"type": "string", "pattern": r"^(?!x)\p{L}+$"}},
    "properties": {"name": {"$ref": "#/$defs/name"}, "kids": {"items": {"$ref": "#"}}},
    "patternProperties": {"^n_": {"type": "integer"}},
    "additionalProperties": False,
}
SLOW, BAIT = "^(a|a)+$", "a" * 60 + "!"


@pytest.fixture(autouse=True)
def short_deadline(monkeypatch):
    monkeypatch.setattr(validator, "CHECK_SECONDS", 0.3)


def test_a_value_is_checked_through_refs_and_patterns():
    assert flaw(TREE) is None
    assert violation({"name": "Åse", "n_1": 1, "kids": [{"name": "Bo"}]}, TREE) is None
    assert "$.kids[0].name" in violation({"kids": [{"name": "xo"}]}, TREE)
    assert "integer" in violation({"n_1": "one"}, TREE)
    assert "'age' was unexpected" in violation({"age": 3}, TREE)


@pytest.mark.parametrize(
    ("old", "good", "bad"),
    [
        ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"maximum": 0, "exclusiveMaximum": False, "required": []}, 0, 1),
        ({"$id": "#/properties/old", "type": "null"}, None, 1),
        ({"$id": "#list", "type": "array", "items": {"$ref": "#list"}}, [[]], [1]),
        ({"type": "null", "examples": "none", "deprecated": "use new", "title": None}, None, 1),
        ({"dependencies": {"default": {"required": ["a"]}}}, {}, {"default": 1}),
        ({"dependentRequired": {"pattern": ["path"]}}, {"path": 1}, {"pattern": 1}),
        ({"type": "object", "example": {"pattern": "*.py"}}, {}, 1),
    ],
)
def test_an_old_or_odd_keyword_works_and_turns_no_new_one_off(old, good, bad):
    schema = {"properties": {"old": old, "new": {"prefixItems": [{"const": 1}], "items": False}}}
    assert violation({"old": good, "new": [1]}, schema) is None
    assert violation({"old": bad}, schema) and violation({"new": [2]}, schema)


@pytest.mark.parametrize(
    ("keyword", "more"), [("items", {}), *[(key, {"nullable": True}) for key in ("anyOf", "allOf")]]
)
def test_a_ref_finds_a_schema_that_was_first_used_inside_another(keyword, more):
    first = {keyword: [{}, {"type": "boolean"}], **more}
    schema = {"properties": {"é/%": first, "b": {"$ref": f"#/properties/é~1%25/{keyword}/1"}}}
    assert violation({"b": True}, schema) is None and violation({"b": None}, schema)


def test_many_definitions_may_each_have_zods_id():
    names = [f"d{n}" for n in range(300)]
    schema = {
        "$defs": {name: {"id": name, "type": "string"} for name in names},
        "properties": {name: {"$ref": f"#/$defs/{name}"} for name in names},
    }
    assert violation({"d7": "a"}, schema) is None and violation({"d7": 1}, schema)


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"type": 7}, "$.type"),
        ({"properties": {"a": {"pattern": "("}}}, "is invalid"),
        ({"pattern": "((a{999}){999}){999}"}, "repeats too much"),
        ({"pattern": r"^(\w{1,100} ?){1,100}$"}, "repeats too much"),
        ({"patternProperties": {r"(?:([(a-z]{0,60})|\d*){2,60}?": {}}}, "repeats too much"),
        ({"items": {"$ref": "#/$defs/none"}}, "not in the schema"),
        ({"description": "x" * SCHEMA_BYTES}, "limit"),
    ],
)
def test_a_flaw_is_named(schema, why):
    assert why in flaw(schema)


def test_a_property_named_like_a_keyword_is_no_keyword():
    schema = {"properties": {"pattern": {"type": "string"}, "$ref": {"const": {"pattern": "("}}}}
    assert flaw(schema) is None


@pytest.mark.parametrize(
    "field",
    [
        {"type": "integer"},
        {"type": "integer", "enum": [1, 2]},
        {"const": 1},
        {"$ref": "#/$defs/count"},
        {"oneOf": [{"type": "integer"}, {"type": "array"}]},
    ],
)
def test_nullable_allows_null_and_nothing_more(field):
    def schema(**more):
        return {"$defs": {"count": {"type": "integer"}}, "properties": {"a": field | more}}

    fits = [violation({"a": value}, schema(nullable=True)) is None for value in (None, 1, "1")]
    assert fits == [True, True, False]
    assert violation({"a": None}, schema(nullable=False))


def chain(depth, keyword, copies, last):
    links = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * copies} for n in range(depth)}
    return {"$defs": {**links, f"d{depth}": last}, "$ref": "#/$defs/d0"}


def nested(depth):
    return [nested(depth - 1)] if depth else 1


OLD = {"minimum": 0, "exclusiveMinimum": True}
EITHER_WAY = {"anyOf": [{"items": {"$ref": "#"}, "type": "array", "title": t} for t in "ab"]}


@pytest.mark.parametrize(
    ("schema", "value", "fits"),
    [
        ({"pattern": SLOW}, BAIT, False),
        ({"pattern": r"^(a|a)+(?=b)\1$"}, BAIT, False),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {BAIT: 1}, False),
        (chain(50, "allOf", 2, {"minimum": 0}), 1, True),
        (chain(50, "anyOf", 2, {"minimum": 2}), 1, False),
        (chain(50, "oneOf", 2, {"minimum": 2}) | OLD, 1, False),
        (EITHER_WAY, nested(60), False),
    ],
    ids=range(7),
)
def test_a_schema_that_would_never_finish_gets_the_right_answer_or_none(schema, value, fits):
    assert flaw(schema) is None
    with contextlib.suppress(Unchecked):
        assert (violation(value, schema) is None) == fits


def test_running_out_of_time_is_not_invalid_output(monkeypatch):
    transcript, requirements = Transcript(), Requirements(answer_schema=TREE)
    transcript.add(Content('{"name": "Bo"}', 0, 1))
    transcript.add(Finish("stop", False, 1, 2))
    assert judge(transcript, Rules(requirements)).code == "stop"
    monkeypatch.setattr(validator, "CHECK_SECONDS", -1)
    assert judge(transcript, Rules(requirements)).code == "unchecked_output"


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"$ref": "#/const", "const": {"$ref": "#/const"}},
        chain(150, "allOf", 1, {}),
        chain(5000, "allOf", 1, {}),
    ],
    ids=range(4),
)
def test_references_that_could_use_up_the_stack_are_refused(schema):
    assert flaw(schema)


def test_the_longest_chain_allowed_fits_a_threads_stack_at_every_level_of_a_value():
    schema = chain(99, "anyOf", 1, {"type": "array", "items": {"$ref": "#/$defs/d0"}})
    with ThreadPoolExecutor() as threads, contextlib.suppress(Unchecked):
        assert flaw(schema) is None
        assert threads.submit(violation, nested(NESTING), schema).result()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"maximum": 10**20}, 10**20, 10**20 + 1),
        ({"pattern": r"^([a-z0-9-]{1,63}\.){1,127}[a-z]{2,63}$"}, "a.bc", "a..bc"),
        ({"pattern": r"^(\w{1,20} ?){1,100}[a-z]{0,5000}$"}, "a b", "a  b"),
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a,b"),
        ({"pattern": r"^[.-\w]+$"}, "a-b.c", "a,b"),
        ({"pattern": r"^\<b\>\é$"}, "<b>é", "bé"),
        ({"pattern": r"^[^]+[a]$"}, "]\na", "a"),
        ({"pattern": r"^[^]]$"}, "a", "]"),
        ({"pattern": r"\A{x}a{,2}\Z"}, "{x}aa", "{x}aaa"),
        ({"$id": "Node", "type": "array", "items": {"$ref": "Node"}}, [[]], [1]),
    ],
)
def test_a_schema_is_read_as_its_writer_meant_it(schema, good, bad):
    assert violation(good, schema) is None and violation(bad, schema)


@pytest.mark.parametrize(
    ("format", "good", "bad"),
    [
        ("email", "a+b@example.org", "nobody"),
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2024-02-29T10:00:00.5Z", "2024-04-31T10:00:00Z"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("hostname", "example.org", "example org"),
        ("uri", "https://example.org/ä?q=a|b", "the front page"),
    ],
)
def test_a_format_is_checked(format, good, bad):
    assert violation(good, {"format": format}) is None
    assert format in violation(bad, {"format": format})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"format": "time", "pattern": r"^\d\d:\d\d$"}, "10:30"),
        ({"format": "duration"}, "-PT1.5S"),
        ({"format": "regex"}, "(?P<open>"),
        ({"format": "int64"}, "1"),
    ],
)
def test_a_format_that_its_writers_read_otherwise_is_a_remark(schema, value):
    assert violation(value, schema) is None


def test_a_long_answer_with_a_wide_union_is_checked_in_time():
    kinds = [{"properties": {"k": {"const": n}}, "required": ["k"]} for n in range(100)]
    assert violation([{"k": 7}] * 3000, {"items": {"oneOf": kinds}}) is None


def test_a_remote_ref_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        assert "none is fetched" in flaw(schema)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("keyword", ["enum", "type", "required"])
def test_many_objects_are_not_compared_in_pairs(keyword):
    """That would take this test a quarter of an hour."""
    objects = [{"k": n} for n in range(20_000)]
    schema = {"properties": {"a": {keyword: objects}}, "minimum": 0, "exclusiveMinimum": True}
    assert (flaw(schema) is None) == (keyword == "enum")
    assert violation(objects, {"uniqueItems": True}) is None


def test_items_are_unique_as_json_counts_them():
    assert violation([1, True, [0], [False], {"a": 1}, "1"], {"uniqueItems": True}) is None
    assert "non-unique" in violation(
        [{"a": 1, "b": []}, {"b": [], "a": 1.0}], {"uniqueItems": True}
    )
