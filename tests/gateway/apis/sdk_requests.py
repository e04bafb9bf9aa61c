"""Random requests that an SDK would accept, drawn from the types of its parameters."""

import collections.abc
import functools
import types
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

import typing_extensions

WORDS = ["", "get_weather", "Hello", "rs_1", "<|im_end|>", "{}", "Tromsø 🦦"]
PLAIN = {
    str: WORDS,
    int: [0, 1, 2, 20, 1024, -1],
    float: [0.0, 0.5, 1.0, 2.0],
    bool: [True, False],
    type(None): [None],
}
ANYTHING = [{}, {"type": "object"}, "object", 1, None]
DEPTH = 6  # below which only what is required is drawn


@functools.cache
def fields(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def drawn(kind, chance, depth=0, plain=PLAIN):
    """A JSON value of this type."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        return drawn(inner[0], chance, depth, plain)
    if origin in (Union, types.UnionType):
        return drawn(chance.choice(inner), chance, depth, plain)
    if origin is Literal:
        return chance.choice(inner)
    if typing_extensions.is_typeddict(kind):
        return {
            name: drawn(each, chance, depth + 1, plain)
            for name, each in fields(kind).items()
            if get_origin(each) is Required or (depth < DEPTH and chance.random() < 0.5)
        }
    count = chance.randint(1, 2) if depth < DEPTH else 0
    if origin in (dict, collections.abc.Mapping):
        return {
            chance.choice(WORDS): drawn(inner[1], chance, depth + 1, plain) for _ in range(count)
        }
    if origin is not None:
        return [drawn(inner[0], chance, depth + 1, plain) for _ in range(count)]
    return chance.choice(plain.get(kind, ANYTHING))


def objects(kind):
    """The typed dicts that a value of this type can be, or be a list of."""
    if typing_extensions.is_typeddict(kind):
        return [kind]
    inner = () if get_origin(kind) is Literal else get_args(kind)
    return [each for part in inner for each in objects(part)]


def literals(kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [each for part in get_args(kind) for each in literals(part)]
