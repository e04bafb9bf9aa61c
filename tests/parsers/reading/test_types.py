"""Tagged values carry no type of their own, so they take it from the tool's schema."""

import json

import pytest

from tests.parsers.folding import read
from tests.support.turns import answer, tool

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
DEFINITIONS = {
    "count": INTEGER,
    "label": STRING,
    "a/b": STRING,
    "alias": {"$ref": "#/$defs/label"},
    "soil": {"type": "string", "enum": ["clay", "loam"]},
    "tree": {"anyOf": [INTEGER, {"type": "array", "items": {"$ref": "#/$defs/tree"}}]},
    "loop": {"$ref": "#/$defs/loop"},
}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def reading(format, schema, text):
    declared = tool("put", value=schema)
    declared["function"]["parameters"]["$defs"] = DEFINITIONS
    output = answer(format, calls=[("put", {"value": text})]).replace(' string="true"', "")
    return read(format, output, tools=[declared])


formats = pytest.mark.parametrize("format", ["qwen3_xml", "deepseek_v4"])


@formats
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "true", "true"),
        (STRING, '"quoted"', '"quoted"'),
        (INTEGER, " -12 ", -12),
        (INTEGER, "9007199254740993", 9007199254740993),
        (INTEGER, "007", 7),
        (INTEGER, "+7", 7),
        (INTEGER, '"7"', 7),
        ({"type": "array"}, '"[\\"a\\"]"', ["a"]),
        ({"type": "number"}, "1e-3", 0.001),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "array"}, '[\n  "a",\n  "</parameter>"\n]', ["a", "</parameter>"]),
        ({"type": "array"}, "['a', True, None]", ["a", True, None]),
        ({"type": "array"}, '["a", true,]', ["a", True]),
        ({"type": "object"}, "{'a': 1.5}", {"a": 1.5}),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"type": ["string", "null"]}, "None yet", "None yet"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "12.5", "12.5"),
        ({"type": ["string", "array"]}, "[draft] notes", "[draft] notes"),
        ({"type": "integer", "nullable": True}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["auto", True]}, "True", True),
        ({"const": "null"}, "null", "null"),
        (ref("count"), "4", 4),
        (ref("alias"), "4", "4"),
        (ref("a~1b"), "4", "4"),
        (ref("tree"), "[1, [2]]", [1, [2]]),
        ({"allOf": [ref("label")]}, "4", "4"),
        ({"anyOf": [ref("label"), NULL]}, "4", "4"),
        ({"anyOf": [ref("soil"), NULL]}, "None", None),
        ({"anyOf": [ref("soil"), NULL]}, "clay", "clay"),
        ({"oneOf": [{"anyOf": [ref("count")]}, NULL]}, "null", None),
        # Where the schema does not say, JSON is JSON and the rest is text.
        *((open, "[4]", [4]) for open in ({}, True, ref("loop"), ref("absent"))),
        ({}, "four", "four"),
        ({}, '["<parameter=a>", "</parameter>"]', ["<parameter=a>", "</parameter>"]),
    ],
)
def test_a_value_takes_the_type_that_its_schema_allows(format, schema, text, value):
    [(_, arguments)] = reading(format, schema, text).calls
    assert json.dumps(arguments["value"]) == json.dumps(value)  # or 1 would pass for True


@pytest.mark.parametrize(("text", "value"), [("None", None), ("True", True)])
def test_the_constants_that_qwens_template_writes_are_not_strings(text, value):
    result = reading("qwen3_xml", {"type": ["string", "boolean", "null"]}, text)
    assert (result.calls, result.repairs) == ([("put", {"value": value})], [])


@formats
@pytest.mark.parametrize("text", ["", "four", "1,000", "3 # days", "NaN", "[1, 2", "2+2"])
def test_a_value_with_no_reading_in_its_type_is_malformed(format, text):
    assert reading(format, {"type": ["integer", "array"]}, text).verdict == "malformed_tool_call"


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/definitions/args", "definitions": {"args": {"properties": {"id": STRING}}}},
        {"allOf": [{"properties": {"other": INTEGER}}, {"properties": {"id": STRING}}]},
        {"anyOf": [{"properties": {"other": INTEGER}}, {"properties": {"id": STRING}}]},
        {"properties": {"other": STRING, "id": {"$ref": "#/properties/other"}}},
        {"type": "object", "additionalProperties": STRING},
    ],
)
def test_a_parameter_is_found_wherever_the_schema_declares_it(parameters):
    tools = [{"type": "function", "function": {"name": "put", "parameters": parameters}}]
    output = answer("qwen3_xml", calls=[("put", {"id": "12"})])
    assert read("qwen3_xml", output, tools=tools).calls == [("put", {"id": "12"})]


def test_a_union_of_hundreds_of_constants_still_gives_its_type():
    schema = {"oneOf": [{"const": str(n), "title": f"Zone {n}"} for n in range(600)]}
    assert reading("qwen3_xml", schema, "599").calls == [("put", {"value": "599"})]
