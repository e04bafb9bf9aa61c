"""What llama.cpp would hang on is refused. `test_real_gbnf.py` runs the rest on a real server."""

import random

import pytest

from parsers.conversation import Requirements
from parsers.grammar import ambiguity, gbnf
from parsers.grammar.bnf import GbnfError
from parsers.position import Position
from parsers.registry import turn_gbnf
from tests.parsers.chance import SCALE
from tests.parsers.folding import vocabulary
from tests.parsers.grammar.random_schemas import Draw
from tests.parsers.grammar.test_gbnf import fits
from tests.support import turns

STRING, INTEGER, NUMBER = ({"type": name} for name in ("string", "integer", "number"))
ITSELF = {"$ref": "#"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def array(*choices):
    return {"type": "array", "items": {"anyOf": [*choices]}}


def nested(body, depth=40):
    rules = (f"r{n} ::= {body.replace('NEXT', f'r{n + 1}')}" for n in range(depth))
    return "\n".join(["root ::= r0", *rules, f'r{depth} ::= "a"'])


def unions(depth):
    """Two records at each level. Either may begin with the key that leads to the next."""
    levels = {
        f"n{n}": {
            "anyOf": [record(next={"$ref": f"#/$defs/n{n + 1}"}, **{k: STRING}) for k in "ab"]
        }
        for n in range(depth)
    }
    return {"$ref": "#/$defs/n0", "$defs": levels | {f"n{depth}": STRING}}


def pattern(**pattern):
    return Requirements(answer_pattern=pattern)


def schema(schema):
    return Requirements(answer_schema=schema)


def printed(requirements):
    return turn_gbnf("qwen3", vocabulary("qwen3"), requirements, Position.ANSWER, ()).text


PERSON = record(name=STRING, age=INTEGER, home=record(a=STRING, b=STRING, c=NUMBER), mail=STRING)
FILTER = {"anyOf": [record(op={"const": op}, args=array(ITSELF, STRING)) for op in ("and", "or")]}

ORDINARY = [
    pattern(regex=r"[\w.+-]+@[\w-]+\.[\w.-]+"),
    pattern(regex=r"((25[0-5]|2[0-4]\d|[01]?\d\d?)\.){3}(25[0-5]|2[0-4]\d|[01]?\d\d?)"),
    pattern(regex=r"([a-z]([a-z-]{0,61}[a-z])?\.)+[a-z]{2,}"),
    pattern(regex=r".{0,200}foo.{0,200}"),
    pattern(regex=r"(.|\n)*Answer: (\w|\d|_)+"),
    pattern(regex=r"(.*\n)+"),
    pattern(regex=r"(true|[a-z]+)(,(true|[a-z]+))*"),
    pattern(choice=[f"item {number}" for number in range(6000)]),
    pattern(grammar='root ::= t "+" root | t\nt ::= f "*" t | f\nf ::= [0-9]+ | "(" root ")"'),
    pattern(grammar=nested('NEXT "a" | NEXT "b"')),
    schema(array(INTEGER, NUMBER, {"enum": ["a"]}, STRING)),
    schema(array(*(record(kind={"const": k}, owner=PERSON, more={}) for k in ("cat", "dog")))),
    schema({"anyOf": [STRING, array(ITSELF), {"type": "object", "additionalProperties": ITSELF}]}),
    schema({"anyOf": [record(value=INTEGER), record(left=ITSELF, right=ITSELF)]}),
    schema(unions(4)),
]
HANGING = [
    (pattern(regex=r"(\w+\s?)+"), "one token can be read"),
    (pattern(regex=r"x( | +){100}"), "one token can be read"),
    (pattern(regex=r"(  |[ a] )*"), "one token can be read"),
    (pattern(regex=r" * * * * * *x"), "one token can be read"),
    (pattern(regex=r"(a?){5000}a{5000}"), "one text can go on"),
    (pattern(regex=r".*a.{40}"), "too many to check"),
    (pattern(grammar=nested('"(" NEXT "a" | [(x] NEXT "b"')), "too many to check"),
    (pattern(grammar='root ::= a | b | "x"\na ::= "(" root ")"\nb ::= "(" root "]"'), "one text"),
    (schema(unions(20)), "one text can go on"),
    (schema(FILTER), "one text can go on"),
    (schema({"type": "string", "pattern": "^(--|[-a]-)*$"}), "one token can be read"),
]


@pytest.mark.parametrize("requirements", ORDINARY)
def test_an_ordinary_grammar_is_taken_though_it_has_several_readings(requirements):
    assert printed(requirements)


@pytest.mark.parametrize(("requirements", "why"), HANGING)
def test_one_whose_readings_multiply_is_refused(requirements, why, monkeypatch):
    monkeypatch.setattr(ambiguity, "_STEPS_FOR_ONE", 500_000)
    with pytest.raises(GbnfError, match=f"too ambiguous: .*{why}"):
        printed(requirements)


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def test_a_strict_tool_is_refused_by_name_unless_the_turn_cannot_call_it():
    tools = [*turns.TOOLS, tool("find", FILTER, strict=True)]
    with pytest.raises(GbnfError, match="in the tool find, it is too ambiguous"):
        printed(Requirements(tools))
    assert printed(Requirements(tools, "required", name="get_weather"))


def test_a_tool_that_is_not_strict_takes_any_object_instead_and_the_others_keep_their_schemas():
    requirements = Requirements([tool("find", FILTER), tool("greet", PERSON)], "required")
    for name, is_allowed in (("find", True), ("greet", False)):
        tokens = turns.turn("qwen3", "So", "", [(name, {"other": 1})])
        assert fits("qwen3", requirements, Position.START, tokens) is is_allowed


def test_many_parts_share_one_bound(monkeypatch):
    monkeypatch.setattr(ambiguity, "_STEPS_IN_ALL", 50_000)
    tools = [tool(f"t{n}", unions(2), strict=True) for n in range(50)]
    assert printed(Requirements(tools[:1]))
    with pytest.raises(GbnfError, match="too many to check"):
        printed(Requirements(tools))


def test_schemas_that_are_passed_over_would_pass(monkeypatch):
    drawn = (Draw(random.Random(seed)).arguments()[0] for seed in range(40 * SCALE))
    plain = [each for each in drawn if not ambiguity.can_be_ambiguous(each)]
    monkeypatch.setattr(gbnf, "can_be_ambiguous", lambda _: True)
    assert len(plain) >= 5 and all(printed(schema(each)) for each in plain)
