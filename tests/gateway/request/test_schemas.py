"""A client's schema is checked properly, and can neither hang the gateway nor make it fetch."""

import socket

import pytest

from gateway import limits
from gateway.request.schemas import flaw, violation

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
    monkeypatch.setattr(limits, "SCHEMA_CHECK_SECONDS", 0.3)


def test_a_value_is_checked_through_refs_and_patterns():
    assert flaw(TREE, enforced=True) is None
    assert violation({"name": "Åse", "n_1": 1, "kids": [{"name": "Bo"}]}, TREE) is None
    assert "$.kids[0].name" in violation({"kids": [{"name": "xo"}]}, TREE)
    assert "integer" in violation({"n_1": "one"}, TREE)
    assert "'age' is not allowed" in violation({"age": 3}, TREE)


@pytest.mark.parametrize(
    ("schema", "bad"),
    [({"items": [{"type": "string"}]}, [1]), ({"minimum": 0, "exclusiveMinimum": True}, 0)],
)
def test_schemas_of_older_drafts_work(schema, bad):
    assert flaw(schema, enforced=True) is None
    assert violation(bad, schema)


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"type": 7}, "$.type"),
        ({"properties": {"a": {"pattern": "("}}}, "is invalid"),
        ({"pattern": "((a{999}){999}){999}"}, "repeats too much"),
        ({"items": {"$ref": "#/$defs/none"}}, "not in the schema"),
        ({"description": "x" * limits.SCHEMA_BYTES}, "limit"),
    ],
)
def test_a_flaw_is_named(schema, why):
    assert why in flaw(schema, enforced=True)


def test_a_property_named_like_a_keyword_is_no_keyword():
    schema = {"properties": {"pattern": {"type": "string"}, "$ref": {"const": {"pattern": "("}}}}
    assert flaw(schema, enforced=True) is None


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


def doubling(depth):
    twice = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$defs": {**twice, f"d{depth}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, BAIT),
        ({"patternProperties": {SLOW: {}}}, {BAIT: 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {BAIT: 1}),
        ({"$schema": TREE["$schema"], "pattern": SLOW, "items": {"$ref": "#"}}, [BAIT]),
        (doubling(50), 1),
    ],
)
def test_a_schema_that_would_never_finish_is_given_up_on(schema, value):
    assert "took more than" in violation(value, schema)


def test_a_ref_to_itself_ends():
    assert "$ref" in violation(1, {"$ref": "#"})


def test_a_remote_ref_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        assert "none is fetched" in flaw(schema, enforced=True)
        assert "$ref" in violation(1, schema)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("keyword", ["enum", "type", "required"])
def test_many_objects_are_not_compared_in_pairs(keyword):
    """That would take this test a quarter of an hour."""
    objects = [{"k": n} for n in range(20_000)]
    schema = {"properties": {"a": {keyword: objects}}, "minimum": 0, "exclusiveMinimum": True}
    assert (flaw(schema, enforced=True) is None) == (keyword == "enum")
    assert violation(objects, {"uniqueItems": True}) is None


def test_items_are_unique_as_json_counts_them():
    assert violation([1, True, [0], [False], {"a": 1}, "1"], {"uniqueItems": True}) is None
    assert "repeated" in violation([{"a": 1, "b": []}, {"b": [], "a": 1.0}], {"uniqueItems": True})
