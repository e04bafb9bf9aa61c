"""Numbers. An integer's bounds are exact, and another number's hold for its whole part."""

import math
from collections.abc import Iterator

from parsers.grammar.ebnf import Ebnf
from parsers.grammar.shapes import Shape

_FAR = 10**15  # a bound beyond this only says how wide a machine's integers are


def integer(ebnf: Ebnf, shape: Shape) -> list[str]:
    low = [math.ceil(bound) for bound in _bounds(shape, "minimum")]
    low += [math.floor(bound) + 1 for bound in _bounds(shape, "exclusiveMinimum")]
    high = [math.floor(bound) for bound in _bounds(shape, "maximum")]
    high += [math.ceil(bound) - 1 for bound in _bounds(shape, "exclusiveMaximum")]
    choices = [*_signed(max(low, default=None), min(high, default=None), 1)]
    return [ebnf.rule(*choices)] if choices else []


def number(ebnf: Ebnf, shape: Shape) -> list[str]:
    low = max(_bounds(shape, "minimum", "exclusiveMinimum"), default=None)
    high = min(_bounds(shape, "maximum", "exclusiveMaximum"), default=None)
    negative, positive = low is None or low < 0, high is None or high > 0
    whole_low, whole_high = (None if bound is None else int(bound) for bound in (low, high))
    if not (wholes := [*_signed(whole_low, whole_high, 0 if negative else 1)]):
        return []
    fraction = ebnf.rule('""', '"." [0-9]+')
    choices = [f"{ebnf.rule(*wholes)} {fraction}"]
    # Programs write the very small and the very large with an exponent.
    tiny = (whole_low or 0) <= 0 <= (whole_high or 0)
    for sign, allowed, huge in (('"-"', negative, low is None), ('""', positive, high is None)):
        exponents = ['"-"'] * tiny + ['"+"?'] * huge
        if allowed and exponents:
            digits = '("0" | [1-9] [0-9]*)' if huge else "[1-9]"
            choices.append(f"{sign} {digits} {fraction} [eE] ({' | '.join(exponents)}) [0-9]+")
    return [ebnf.rule(*choices)]


def _bounds(shape: Shape, *keywords: str) -> list[float]:
    stated = (bound for keyword in keywords for bound in shape.stated(keyword, int, float))
    return [bound for bound in stated if abs(bound) < _FAR]


def _signed(low: int | None, high: int | None, least_negative: int) -> Iterator[str]:
    """`least_negative` is 0 if `-0` may be written, as it is before a fraction."""
    yield from _natural(max(low or 0, 0), high)
    below = _natural(max(-(high or 0), least_negative), None if low is None else -low)
    yield from (f'"-" {digits}' for digits in below)


def _natural(low: int, high: int | None) -> Iterator[str]:
    """The numbers from `low` to `high`, as runs whose last digits are free."""
    longest = len(str(low))
    last = 10**longest - 1 if high is None else high
    while low <= last:
        step = 1
        while low and low % (10 * step) == 0 and low + 10 * step - 1 <= last:
            step *= 10
        head, digit = divmod(low // step, 10)
        count = min(10 - digit, (last - low + 1) // step)
        free = " [0-9]" * (len(str(step)) - 1)
        yield f'"{head or ""}" [{digit}-{digit + count - 1}]{free}'
        low += count * step
    if high is None:
        yield f"[1-9]{' [0-9]' * longest} [0-9]*"
