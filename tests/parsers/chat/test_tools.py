"""A response format's schema is found wherever a client puts it."""

import pytest

from parsers.chat.fields import validated
from parsers.chat.tools import ResponseFormat
from parsers.conversation import PromptError

SCHEMA = {"type": "array"}


def schema_of(**given):
    return validated(ResponseFormat, given, "response_format").answer_schema()


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_schema_binds_in_openais_place_and_in_llama_cpps(kind):
    assert schema_of(type=kind, json_schema={"schema": SCHEMA}) == SCHEMA
    assert schema_of(type=kind, schema=SCHEMA) == SCHEMA


def test_only_json_schema_needs_one():
    assert schema_of(type="json_object") == {"type": "object"}
    assert schema_of(type="text") is None
    with pytest.raises(PromptError, match=r"json_schema\.schema"):
        schema_of(type="json_schema")
