"""Numbers and sentences, as the inspector words them."""

from collections import Counter
from dataclasses import dataclass

from gateway.inspector.visible import visible

LONGEST_QUOTE = 80


@dataclass(frozen=True, slots=True)
class Sentence:
    parts: tuple[str, ...]  # every second one is quoted from a tape

    def __str__(self) -> str:
        return "`".join(self.parts)


def sentence(template: str, **values: object) -> Sentence:
    """What the template has between backticks is a quotation. No value can begin or end one."""
    shown = {name: clipped(str(value), LONGEST_QUOTE) for name, value in values.items()}
    return Sentence(tuple(part.format_map(shown) for part in template.split("`")))


def clipped(text: str, most: int) -> str:
    """`visible`, and without its middle if it is longer than so many characters."""
    return visible(text if len(text) <= most else f"{text[: most - 21]}…{text[-20:]}")


def describe_sizes(sizes: Counter[int]) -> str:
    tokens = sum(size * count for size, count in sizes.items())
    if not tokens:
        return "no tokens"
    return (
        f"{counted(tokens, 'token')} in {counted(sizes.total(), 'burst')}, "
        f"{tokens / sizes.total():.1f} on average and at most {max(sizes):,}"
    )


def describe_time(ms: float) -> str:
    return f"{ms:.3g} ms" if ms < 999.5 else f"{ms / 1000:.4g} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
