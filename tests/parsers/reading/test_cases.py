"""Constructed, model-labelled turns, for the kinds of fault that users of these models report."""

import json
from pathlib import Path

import pytest

from tests.parsers.folding import Result, Spelled, read

LINES = Path(__file__).with_name("cases.jsonl").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("case", [*map(json.loads, LINES)], ids=lambda case: case["name"])
def test_a_reported_fault_reads_as_labelled(case):
    output = [part if isinstance(part, str) else Spelled(part["text"]) for part in case["output"]]
    tools = [
        {"type": "function", "function": {"name": name, "parameters": parameters}}
        for name, parameters in case["tools"].items()
    ]
    result = read(
        case["format"],
        *output,
        tools=tools,
        in_reasoning=case["in_reasoning"],
        finish=case["finish"],
    )
    calls = [tuple(call) for call in case["calls"]]
    assert result == Result(case["reasoning"], case["content"], calls, case["verdict"])
