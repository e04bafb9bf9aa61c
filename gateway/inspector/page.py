"""Renders a tape's view as one self-contained HTML file, with no script.

Tokens are grouped in rows of bounded length, and the browser lays out only the rows on screen.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import jinja2

from gateway.inspector.charts import histogram, timeline
from gateway.inspector.view import SPOKEN, BurstView, LegView, Phase, TapeView
from gateway.inspector.words import counted, describe_sizes, describe_time

ROW_TOKENS = 120
SCREEN_TOKENS = 600  # a longer turn gets links to its start and its end


@dataclass(slots=True)
class _Row:
    number: int
    label: str
    bursts: list[BurstView]
    tokens: int = 0


def page_of(view: TapeView) -> str:
    numbers = itertools.count()
    legs = [(leg, _rows(leg, numbers)) for leg in view.legs]
    bursts = [(row.number, burst) for _, rows in legs for row in rows for burst in row.bursts]
    row_of = {token.index: row for row, burst in bursts for token in burst.tokens if token.repaired}
    loop_rows = [
        next(row for row, burst in bursts if any(token is loop.first for token in burst.tokens))
        for loop in view.loops
    ]
    seen = {token.phase for _, burst in bursts for token in burst.tokens}
    return template("page.html").render(
        view=view,
        legs=legs,
        phases=[phase for phase in Phase if phase in seen],
        faults=any(token.at_fault for _, burst in bursts for token in burst.tokens),
        crossings=any(burst.crosses for _, burst in bursts),
        long=sum(row.tokens for _, rows in legs for row in rows) > SCREEN_TOKENS,
        timeline=timeline(view, bursts),
        histogram=histogram(view.sizes),
        row_of=row_of,
        loop_rows=loop_rows,
    )


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"time": describe_time, "sizes": describe_sizes, "counted": counted}
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    return environment.get_template(name)


def _rows(leg: LegView, numbers: Iterator[int]) -> list[_Row]:
    """Group a leg's bursts into rows. A burst with two phases begins the later phase's row."""
    rows: list[_Row] = []
    for burst in leg.bursts:
        phases = (token.phase for token in reversed(burst.tokens))
        label: str = next((phase for phase in phases if phase in SPOKEN), burst.tokens[0].phase)
        if burst.injected:
            label = "injected"
        if not rows or label != rows[-1].label or rows[-1].tokens >= ROW_TOKENS:
            rows.append(_Row(next(numbers), label, []))
        rows[-1].bursts.append(burst)
        rows[-1].tokens += len(burst.tokens)
    return rows
