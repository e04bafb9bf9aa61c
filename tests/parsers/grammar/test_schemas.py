"""A grammar is never tighter than its schema, and keeps to it wherever that is cheap."""

import functools
import itertools
import json
import random
import re

import pytest
import xgrammar

from parsers import Vocabulary
from parsers.conversation import Requirements
from parsers.position import Position
from parsers.registry import marker_tokens, stop_tokens, turn_grammar
from parsers.schemas.checks import flaw, violation
from tests.parsers.chance import SCALE
from tests.parsers.grammar.matching import compiler_for, matcher_for
from tests.parsers.grammar.random_schemas import Draw
from tests.support.checkpoints import FORMATS, vocabulary
from tests.support.turns import answer

KINDS = ["qwen3", "qwen3_xml", "deepseek_v4"]  # JSON, and the two spellings of tags


@functools.cache
def bytewise(format):
    """A vocabulary of single bytes and the format's markers, in which compiling takes no time."""
    markers = dict(zip(marker_tokens(format, vocabulary(format)), itertools.count(256)))
    return Vocabulary.from_pieces({byte: bytes([byte]) for byte in range(256)}, markers)


def writable(format, requirements):
    """A function that says whether the grammar allows some content or calls."""
    words = bytewise(format)
    compiler = compiler_for(words, stop_tokens(format, words))
    grammar = compiler.compile_structural_tag(
        turn_grammar(format, words, requirements, Position.ANSWER)
    )
    markers = re.compile(f"({'|'.join(map(re.escape, words.markers))})")

    def allows(content="", calls=()):
        parts = markers.split(answer(format, content, calls))
        tokens = [[words.markers[p]] if p in words.markers else p.encode() for p in parts]
        matcher = xgrammar.GrammarMatcher(grammar)
        return all(map(matcher.accept_token, itertools.chain(*tokens))) and matcher.is_terminated()

    return allows


def tool_of(schema, name="t"):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def callable_with(format, schema):
    allows = writable(format, Requirements([tool_of(schema)], "required"))
    return lambda arguments: allows(calls=[("t", arguments)])


@pytest.mark.parametrize("format", FORMATS)
def test_a_value_drawn_from_a_schema_is_accepted_by_its_grammar_and_its_check(format):
    for seed in range(25 * SCALE):
        schema, value = Draw(random.Random(f"{format} {seed}")).arguments()
        assert (flaw(schema), violation(value, schema)) == (None, None), (schema, value)
        assert callable_with(format, schema)(value), (schema, value)
        if seed % 4 == 0:
            text = json.dumps(value, ensure_ascii=False, indent=2)
            assert writable(format, Requirements(answer_schema=schema))(text), (schema, value)


@pytest.mark.parametrize("format", KINDS)
def test_the_masks_of_a_real_vocabulary_let_such_values_through(format):
    drawn = [Draw(random.Random(seed)).arguments() for seed in range(4 * SCALE)]
    tools = [tool_of(schema, f"t{n}") for n, (schema, _) in enumerate(drawn)]
    matcher = matcher_for(format, Requirements(tools, "required"), Position.ANSWER)
    calls = [(f"t{n}", value) for n, (_, value) in enumerate(drawn)]
    mask = xgrammar.allocate_token_bitmask(1, len(vocabulary(format)))
    for token in vocabulary(format).encode(answer(format, calls=calls)):
        matcher.fill_next_token_bitmask(mask)
        assert mask[0, token >> 5] >> (token & 31) & 1 and matcher.accept_token(token)


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize("spare", [0, 9], ids=["few keys", "many"])
def test_keys_come_in_any_order_and_the_required_ones_have_to(format, spare):
    properties = {key: {"type": "integer"} for key in ["a", "b", "c", "d", *map(str, range(spare))]}
    allows = callable_with(
        format, {"properties": properties, "additionalProperties": True, "required": ["b", "d"]}
    )
    for size in range(5):
        for keys in itertools.permutations("abcd", size):
            assert allows(dict.fromkeys(keys, 1)) == ({"b", "d"} <= {*keys}), keys
    assert allows({"b": 1, "d": 1, "aa": "other"}) and not allows({"b": 1, "d": 1, "a": "other"})


@pytest.mark.parametrize("format", KINDS)
def test_many_required_keys_are_all_required_with_optional_ones_anywhere(format):
    keys = [f"k{n}" for n in range(300)]
    allows = callable_with(format, {"properties": {"x": {}}, "required": keys})
    assert allows(dict.fromkeys([*keys[:9], "x", *keys[9:]], 1))
    assert not allows(dict.fromkeys(keys[:150] + keys[151:], 1))


@pytest.mark.parametrize(
    ("low", "high"),
    [(None, None), (0, 50), (-130, -7), (-21, 1099), (17, None), (None, -99), (5, 5)],
)
def test_an_integers_bounds_are_exact(low, high):
    schema = {"type": "integer", "minimum": low, "maximum": high}
    allows = writable("qwen3", Requirements(answer_schema=schema))
    for value in [*range(-140, 140), 999, 1000, 1099, 1100, -1000, 10**20]:
        fits = (low is None or low <= value) and (high is None or value <= high)
        assert allows(str(value)) == fits, value


@pytest.mark.parametrize(
    "bounds",
    [
        {},
        {"minimum": 0, "maximum": 1},
        {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {"exclusiveMinimum": 0},
        {"maximum": 0},
        {"minimum": 0.25, "maximum": 0.255},
        {"minimum": 1e-05, "exclusiveMaximum": 0.001},
        {"exclusiveMinimum": -12.5, "maximum": 100},
        {"minimum": 1.5},
        {"minimum": -1, "maximum": -1},
        {"exclusiveMaximum": -0.05},
    ],
    ids=str,
)
def test_a_numbers_bounds_are_exact(bounds):
    schema = {"type": "number", **bounds}
    allows = writable("qwen3", Requirements(answer_schema=schema))
    fractions = ["", ".0", ".0001", ".001", ".05", ".25", ".2549", ".2550", ".2551", ".5", ".99"]
    texts = [f"{whole}{rest}" for whole in (0, 1, 2, 12, 13, 99, 100, 101) for rest in fractions]
    powers = ["e-07", "e-6", "e-05", "E-3", "e-2", "e-1", "e0", "e1", "e+02", "e20"]
    texts += [f"{digits}{power}" for digits in ("1", "1.25", "2.5", "5", "9.9") for power in powers]
    for text in (*texts, *(f"-{text}" for text in texts if float(text))):
        assert allows(text) == (violation(json.loads(text), schema) is None), text


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 1}, "\n", ""),
        ({"type": "string", "maxLength": 3}, 'a"\n', "four"),
        ({"type": "string", "format": "date"}, "2024-12-31", "2024-13-01"),
        ({"type": "string", "pattern": "^[A-Z]{2}-"}, "AB-\n<", "Ab-"),
        ({"type": "number", "minimum": 0, "maximum": 9.5}, 1e-07, -0.5),
        ({"type": "array", "minItems": 1, "maxItems": 2}, [[], {}], [1, 2, 3]),
        (
            {"type": "array", "items": [{"type": "null"}], "additionalItems": False},
            [None],
            [None] * 2,
        ),
        ({"type": "object", "additionalProperties": {"type": "null"}}, {"a": None}, {"a": 1}),
        ({"type": "object", "properties": {"a": {}}}, {"a": 1}, {"a": 1, "invented": 2}),
        ({"type": "object", "properties": {"a": False, "b": {}}}, {"b": 1}, {"a": 1}),
        ({"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 4}]}, 4, 5),
    ],
)
def test_what_is_cheap_to_enforce_is_enforced(format, schema, good, bad):
    allows = callable_with(format, {"properties": {"v": schema}, "required": ["v"]})
    assert allows({"v": good}) and not allows({"v": bad})


def test_an_xml_file_can_be_written_as_a_value_in_xml():
    file = "<method>\n  <parameter>a</parameter>\n  <parameter>\n  </parameter>\n</method>\n"
    assert callable_with("qwen3_xml", {"properties": {"v": {"type": "string"}}})({"v": file})


def doubling(depth, keyword):
    twice = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$defs": twice, "properties": {"v": {"$ref": "#/$defs/d0"}}}


@pytest.mark.parametrize(
    "dear", [{"enum": [*map(str, range(1000))]}, {"allOf": [{"title": "a"}] * 1500}]
)
def test_a_dear_definition_is_not_worked_out_for_ever_more_references(dear):
    """That would take this test minutes."""
    inner = {"properties": {f"p{n}": {"$ref": "#/$defs/dear"} for n in range(400)}}
    schema = {"$defs": {"dear": dear}, "properties": {f"o{n}": inner for n in range(120)}}
    assert callable_with("qwen3", json.loads(json.dumps(schema)))({"o119": {"p0": "7"}})


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {}},
        {"type": "dict", "properties": {"v": {"type": "int"}}, "required": None},
        {"properties": {"v": {"type": "integer", "required": True, "minimum": "0", "enum": []}}},
        {"properties": {"v": "integer"}, "required": "v", "anyOf": {}, "allOf": [7, None]},
        {"properties": [{"name": "v"}], "additionalProperties": 0},
        {"properties": {"v": {"$ref": "#/nowhere"}, "w": {"$ref": "#/properties/w"}}},
        {"properties": {"v": {"pattern": "^(*[", "maxLength": -1, "items": 3, "maxItems": None}}},
        {"properties": {"v": {"pattern": "^a" + "*" * 990}, "w": {"maxLength": 0}}},
        {"properties": {"w": False}, "required": ["w"]},
        {"properties": {"v": {"enum": [*range(9999)]}}},
        {"properties": {f"p{n}": {"type": "null"} for n in range(5000)}, "minProperties": 1},
        doubling(99, "allOf"),
        doubling(99, "anyOf"),
    ],
    ids=range(13),
)
def test_a_sloppy_or_huge_schema_is_read_as_far_as_it_can_be(format, schema):
    assert callable_with(format, schema)({"v": 1})
