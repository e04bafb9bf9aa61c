"""Rules for integers and other numbers, which admit exactly those within a schema's bounds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal

from parsers.grammar.ebnf import Ebnf
from parsers.schemas.shapes import Shape

_FAR = 10**15  # a bound beyond this only says how wide a machine's integers are
_TINY = Decimal("1e-30")  # a smaller bound takes a rule for each zero, so the verdict checks it
_INFINITY = Decimal("Infinity")


@dataclass(frozen=True, slots=True)
class _Interval:
    """False if it is empty. An open end is not a part of it."""

    low: Decimal
    high: Decimal
    low_open: bool = False
    high_open: bool = False

    def __bool__(self) -> bool:
        return self.low < self.high if self.low_open or self.high_open else self.low <= self.high

    def __and__(self, other: "_Interval") -> "_Interval":
        low, low_open = max((self.low, self.low_open), (other.low, other.low_open))
        high, closed = min((self.high, not self.high_open), (other.high, not other.high_open))
        return _Interval(low, high, low_open, not closed)

    def __neg__(self) -> "_Interval":
        return _Interval(-self.high, -self.low, self.high_open, self.low_open)

    def minus(self, whole: int) -> "_Interval":
        return replace(self, low=self.low - whole, high=self.high - whole)

    def scaled(self, exponent: int) -> "_Interval":
        return replace(self, low=self.low.scaleb(exponent), high=self.high.scaleb(exponent))


_NOT_NEGATIVE = _Interval(Decimal(0), _INFINITY)
_FRACTION = _Interval(Decimal(0), Decimal(1), high_open=True)
_ONE_DIGIT = _Interval(Decimal(1), Decimal(10), high_open=True)


def integer(ebnf: Ebnf, shape: Shape) -> list[str]:
    low = [math.ceil(bound) for bound in _bounds(shape, "minimum")]
    low += [math.floor(bound) + 1 for bound in _bounds(shape, "exclusiveMinimum")]
    high = [math.floor(bound) for bound in _bounds(shape, "maximum")]
    high += [math.ceil(bound) - 1 for bound in _bounds(shape, "exclusiveMaximum")]
    choices = [*_signed(max(low, default=None), min(high, default=None))]
    return [ebnf.rule(*choices)] if choices else []


def number(ebnf: Ebnf, shape: Shape) -> list[str]:
    allowed = _Interval(-_INFINITY, _INFINITY)
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        is_open = keyword.startswith("exclusive")
        for bound in (Decimal(str(each)) for each in _bounds(shape, keyword)):
            if bound and abs(bound) < _TINY:
                continue
            if keyword.lower().endswith("minimum"):
                allowed &= _Interval(bound, _INFINITY, low_open=is_open)
            else:
                allowed &= _Interval(-_INFINITY, bound, high_open=is_open)
    choices = _unsigned(ebnf, allowed & _NOT_NEGATIVE)
    if allowed.low < 0:
        choices += [f'"-" {each}' for each in _unsigned(ebnf, -allowed & _NOT_NEGATIVE)]
    return [ebnf.rule(*choices)] if choices else []


def _unsigned(ebnf: Ebnf, allowed: _Interval) -> list[str]:
    if not allowed:
        return []
    plain = _decimal(ebnf, allowed)
    if allowed.low == 0 and allowed.high == _INFINITY:  # no exponent can lead out of this
        return [f"{plain} ([eE] [+-]? [0-9]+)?"]
    if allowed.high == 0:
        return [plain]
    # Programs write very small and very large numbers as one digit, a fraction and an exponent.
    # Only under the lowest and highest exponents do the bounds limit those digits.
    lowest = allowed.low.adjusted() if allowed.low else None
    highest = allowed.high.adjusted() if allowed.high.is_finite() else None
    ends = [(end, end, allowed.scaled(-end)) for end in (lowest, highest) if end is not None]
    inner = (None if lowest is None else lowest + 1, None if highest is None else highest - 1)
    choices = [plain]
    for low, high, digits in [*ends, (*inner, _ONE_DIGIT)]:
        exponents = [f'"+"? "0"* {each}' for each in _natural(max(low or 0, 0), high)]
        below = _natural(max(-(high or 0), 1), None if low is None else -low)
        exponents += [f'"-" "0"* {each}' for each in below]
        if exponents and (mantissa := digits & _ONE_DIGIT):
            choices.append(f"{_decimal(ebnf, mantissa)} [eE] {ebnf.rule(*exponents)}")
    return choices


def _decimal(ebnf: Ebnf, allowed: _Interval, point: str = '"."') -> str:
    """A whole number, and perhaps `point` and a fraction. `allowed` has no negative number."""
    first, last = int(allowed.low), int(allowed.high) if allowed.high.is_finite() else None
    between = _natural(first + 1, None if last is None else last - 1)
    choices = [f"{whole} ({point} [0-9]+)?" for whole in between]
    for whole in (first,) if last in (None, first) else (first, int(allowed.high)):
        if rest := allowed.minus(whole) & _FRACTION:
            is_optional = rest.low == 0 and not rest.low_open
            choices.append(f'"{whole}" ({point} {_fraction(ebnf, rest)}){"?" * is_optional}')
    return ebnf.rule(*choices)


def _fraction(ebnf: Ebnf, allowed: _Interval) -> str:
    """The digits after the point."""
    if allowed.high == 0:
        return '"0"+'
    if allowed.low == 0 and allowed.high == 1:
        return '"0"* [1-9] [0-9]*' if allowed.low_open else "[0-9]+"
    return _decimal(ebnf, allowed.scaled(1), point="")


def _bounds(shape: Shape, *keywords: str) -> list[float]:
    stated = (bound for keyword in keywords for bound in shape.stated(keyword, int, float))
    return [bound for bound in stated if abs(bound) < _FAR]


def _signed(low: int | None, high: int | None) -> Iterator[str]:
    yield from _natural(max(low or 0, 0), high)
    below = _natural(max(-(high or 0), 1), None if low is None else -low)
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
