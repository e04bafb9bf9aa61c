"""Proves a format: turns are written, and have to be read back as they were meant.

That shows that the reader agrees with the chat template. It cannot show what the weights will do.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from parsers.conversation import Requirements
from parsers.description import Call, FormatDescription
from parsers.fitting.samples import LIST, SAVE, TOOLS, Sample, Samples
from parsers.markers import as_text
from parsers.stream import StreamParser
from parsers.turn.transcript import Transcript
from parsers.turn.verdict import Rules, judge
from parsers.vocabulary import Vocabulary

_THOUGHT, _TEXT = "Let me see.\nYes.", "One moment."
_SCALARS: Call = (SAVE, {"heading": "1.50", "rank": 644, "pinned": False})
_CODE: Call = (
    SAVE,
    {"heading": "<b>a</b>", "wording": '\n  if a < b & c:\n\tsay("it\'s", "\\d é")\n'},
)
_NESTED: Call = (SAVE, {"heading": "", "labels": ["one", "2, 3"], "extras": {"depth": [1, True]}})
_BARE: Call = (LIST, {})
_BURSTS = (1, 3, 10_000)


class _Turn(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: Sequence[Call] = ()


_ANSWER = _Turn(_THOUGHT, "All done.")
_CALLS = [_Turn(_THOUGHT, "", [call]) for call in (_SCALARS, _CODE, _NESTED, _BARE)]
# Some templates cannot write these, or leave a part of them out.
_FULLER = [_Turn(_THOUGHT, _TEXT, [_SCALARS]), _Turn(_THOUGHT, "", [_SCALARS, _BARE, _CODE])]


def prove(
    format: FormatDescription, vocabulary: Vocabulary, stops: Sequence[str], samples: Samples | None
) -> None:
    """Raises `ValueError`, which shows the turn that did not come back.

    The turns are those of the chat template, or with no `samples` those of the description itself.
    """
    stops = [stop for stop in (*format.stops, *stops) if stop in vocabulary.markers]
    if not stops:
        raise ValueError("the vocabulary has no token that ends a turn")
    turns = _written(format, samples, stops) if samples else _described(format)
    for meant, sample in turns:
        stop = as_text(sample.stop) or (format.awaits if meant.calls else "") or stops[0]
        tokens = [*_encode(sample.text, vocabulary), vocabulary.markers.get(stop, -1)]
        _check_nesting(format, meant, sample)
        for size in _BURSTS:
            parser = StreamParser(
                format,
                vocabulary,
                tools=TOOLS,
                in_reasoning=sample.begins_in_reasoning(format.reasoning, meant.reasoning),
                stop_tokens=[vocabulary.markers[each] for each in stops],
            )
            if problem := _difference(meant, parser, tokens, size):
                raise ValueError(f"the turn {as_text(sample.text) + stop!r} {problem}")


def _check_nesting(format: FormatDescription, meant: _Turn, sample: Sample) -> None:
    """The reader of nested elements takes JSON too, but their grammar does not."""
    if format.calls.body == "elements" and _NESTED in meant.calls and '"depth":' in sample.text:
        raise ValueError(
            f"the turn {as_text(sample.text)!r} has its object in JSON, and not as elements. "
            'Set calls.body to "tagged"'
        )


def _written(
    format: FormatDescription, samples: Samples, stops: Sequence[str]
) -> Iterator[tuple[_Turn, Sample]]:
    for turn in [_ANSWER, *(_CALLS + _FULLER if samples.shows_calls else ())]:
        sample = samples.turn(turn.reasoning, turn.content, turn.calls, stops)
        if sample is None and turn not in _FULLER:
            raise ValueError(f"the template refuses to write {turn.content or turn.calls!r}")
        if sample is None or (turn in _FULLER and not _has_calls(sample, turn, format)):
            continue
        content = turn.content if turn.content in sample.text or not turn.calls else ""
        yield _Turn(_THOUGHT if _THOUGHT in sample.text else "", content, turn.calls), sample


def _has_calls(sample: Sample, turn: _Turn, format: FormatDescription) -> bool:
    is_possible = format.calls.parallel or len(turn.calls) == 1
    return is_possible and all(name in sample.text for name, _ in turn.calls)


def _described(format: FormatDescription) -> Iterator[tuple[_Turn, Sample]]:
    marked = format.marked()
    for turn in [_ANSWER, *_CALLS, *_FULLER[: 1 + format.calls.parallel]]:
        block = marked.preamble if turn.calls else marked.answer
        text = marked.reasoning.open + turn.reasoning + marked.reasoning.close
        text += block.open + turn.content + block.close if turn.content else ""
        if turn.content and turn.calls and not format.calls.has_opener:
            continue
        yield turn, Sample("", "", text + format.write_calls(turn.calls, format.mark), "")


def _encode(marked: str, vocabulary: Vocabulary) -> list[int]:
    tokens = []
    for at, part in enumerate(re.split("([\ud800-\udfff])", marked)):
        tokens += vocabulary.encode(as_text(part)) if at % 2 else vocabulary.encode_text(part)
    return tokens


def _difference(meant: _Turn, parser: StreamParser, tokens: list[int], size: int) -> str | None:
    transcript = Transcript()
    events = [e for at in range(0, len(tokens), size) for e in parser.feed(tokens[at : at + size])]
    for event in events + parser.finish("stop"):
        transcript.add(event)
    verdict = judge(transcript, Rules(Requirements(TOOLS)))
    if verdict.cause:
        return f"ends in the error {verdict.code}"
    calls = [(call.name, json.loads(call.arguments)) for call in verdict.calls]
    read = _Turn(transcript.reasoning.strip(), transcript.content.strip(), calls)
    for part, due, got in zip(_Turn._fields, meant, read, strict=True):
        if _exactly(due) != _exactly(got):
            return f"is read with the {part} {got!r}, and not {due!r}"
    return None


def _exactly(value: Any) -> str:
    """In Python, 1 equals True."""
    return json.dumps(value, sort_keys=True)
