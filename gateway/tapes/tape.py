"""A tape: one turn as a `.jsonl` file that can be read with no tokenizer and no model.

The lines are a header, the tokens' bytes, each leg with its bursts, and an ending.
docs/reference/tapes.md is the specification. Tapes outlive releases: a change to these models needs
a new `VERSION`, and a migration from the old one.
"""

import contextlib
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from engine_adapter.protocol import Ending, Failure
from gateway import limits
from gateway.turn.legs import LegRecord
from parsers.json_text import json_bytes, read_json

VERSION = 3

Token = Annotated[int, Field(ge=0, lt=1 << 32, strict=True)]
Byte = Annotated[int, Field(ge=0, le=255)]

# Nearly every line is a burst. Lines that match exactly how `tape_bytes` writes one are valid, so
# they are parsed many at a time and skip pydantic.
_WHOLE = "(?:[1-9][0-9]{0,8}+|0)"
_BURSTS = re.compile(rf'(?:{{"ms":{_WHOLE}\.[0-9],"tokens":\[{_WHOLE}(?:,{_WHOLE})*+\]}}\n)++')
_LEGS = re.compile(rb'\n({"leg":.*)')
_CHECKSUM = re.compile(rb',"crc32":([0-9]{1,10})}\n')  # ends the file, and covers all before it


class TapeError(Exception):
    """A tape cannot be read. The message names the file, and the line where there is one."""


class _Line(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def _pattern(pattern: dict[str, Any]) -> dict[str, Any]:
    match [*pattern.items()]:
        case [("choice", list())] | [("regex" | "grammar", str())]:
            return pattern
    raise ValueError("it has to hold one choice, regex or grammar")


class Header(_Line):
    tape: int = VERSION
    origin: Literal["recorded", "constructed"]
    format: str
    description: dict[str, Any] | None = None  # of a format that is not built in
    in_reasoning: bool = False  # whether the prompt left the reasoning open
    model: str | None = None
    engine: str | None = None
    request_id: str | None = None
    note: str | None = None
    tools: list[dict[str, Any]] = []
    past_calls: bool = False  # there are no tools, but the prompt showed calls
    prefill: str = ""  # the start of the reasoning or answer, if the prompt ended with it
    tool_choice: Literal["auto", "required", "none"] = "auto"
    tool_name: str | None = None
    allowed_tools: list[str] | None = None
    parallel_tool_calls: bool = True
    strict_tools: bool = False
    answer_schema: dict[str, Any] | None = None
    answer_pattern: Annotated[dict[str, Any], AfterValidator(_pattern)] | None = None
    on_truncation: Literal["error", "length"] = "error"
    invalid_calls: Literal["error", "forward"] = "error"
    tool_deltas: Literal["held", "eager"] = "held"
    probe: bool = False
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: list[Annotated[str, Field(min_length=1)]] = []
    stop_tokens: list[Token] = []
    plain: bool = False  # a completion, whose output is not parsed
    hidden_tokens: list[Token] = []  # control tokens; for a completion, those left out of its text
    prompt: list[Token] | None = None


class _Vocabulary(_Line):
    markers: dict[str, Token]
    pieces: dict[Annotated[int, Field(ge=0, lt=1 << 32)], str | list[Byte]]


class _Failure(_Line):
    replica: str | None = None
    reason: str


class _LegStart(_Line):
    leg: str
    keep: int = Field(default=0, ge=0)
    inject: list[Token] = []
    replica: str | None = None
    failures: list[_Failure] = []


class _Burst(_Line):
    ms: float = Field(ge=0)
    tokens: list[Token]


class RecordedRepair(_Line):
    kind: str
    tool: str | None = None  # the tool whose call was repaired
    written: str = ""
    meant: str = ""
    parameter: str = ""


class Outline(_Line):
    """What `inspect` counts of a turn, stored so that it need not parse the tokens."""

    tokens: int
    tail: str  # the end of the output
    calls: list[str] = []
    off_schema: list[str] = []  # the tools whose delivered calls break their schemas
    repairs: list[RecordedRepair] = []
    cause: str | None = None  # of an error
    at_fault: str | None = None  # the tool whose call was refused


class _LastLine(_Line):
    finish: Ending | None
    verdict: str | None = None
    bystander: bool = False
    outline: Outline | None = None
    crc32: int | None = None


@dataclass(slots=True)
class Tape:
    header: Header
    markers: dict[str, int]
    pieces: dict[int, bytes]
    legs: list[LegRecord]
    finish: Ending | None  # None if the engine or the client was lost first
    verdict: str | None = None  # as it was judged when recorded
    bystander: bool = False  # the verdict came from outside this turn, as from another choice
    edited: bool = field(default=False, compare=False)  # the file's checksum is wrong

    def bursts(self) -> list[tuple[float, list[int]]]:
        """The bursts of the turn as it finally stood: rewound tokens out, injected tokens in."""
        bursts: list[tuple[float, list[int]]] = []
        for leg in self.legs:
            kept, left = [], leg.keep
            for ms, tokens in bursts:
                if tokens[:left]:
                    kept.append((ms, tokens[:left]))
                left = max(0, left - len(tokens))
            if leg.injected:
                kept.append((bursts[-1][0] if bursts else 0.0, leg.injected))
            bursts = kept + leg.bursts
        return bursts

    def tokens(self) -> list[int]:
        tokens: list[int] = []
        for leg in self.legs:
            tokens[leg.keep :] = leg.injected
            for _, burst in leg.bursts:
                tokens += burst
        return tokens


def tape_bytes(tape: Tape, outline: Outline | None = None) -> bytes:
    data = b"".join([json_bytes(line) + b"\n" for line in _lines(tape)])
    if outline is None:
        return data
    data = b'%s,"outline":%s' % (data[:-2], json_bytes(outline.model_dump(exclude_defaults=True)))
    return b'%s,"crc32":%d}\n' % (data, zlib.crc32(data))


def write_whole(data: bytes, path: Path) -> None:
    """Write a file atomically, readable only by this user. Raises `OSError`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _lines(tape: Tape) -> Iterator[dict[str, Any]]:
    yield {"tape": VERSION, **tape.header.model_dump(exclude_defaults=True)}
    pieces = {str(token): _readable(piece) for token, piece in sorted(tape.pieces.items())}
    yield {"markers": tape.markers, "pieces": pieces}
    for leg in tape.legs:
        failures = [{"replica": each.replica, "reason": each.reason} for each in leg.failures]
        trail = {"replica": leg.replica, "failures": failures}
        start = {"leg": leg.cause, "keep": leg.keep, "inject": leg.injected}
        yield start | {name: value for name, value in trail.items() if value}
        for ms, tokens in leg.bursts:
            yield {"ms": round(ms, 1), "tokens": tokens}
    ending = {"finish": tape.finish, "verdict": tape.verdict}
    yield ending | {"bystander": True} if tape.bystander else ending


def _readable(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # part of a character
        return list(piece)


def read_header(path: Path) -> Header:
    """Read only a tape's first line, without migrating it to the current version."""
    return _header(_Lines(path))


def _header(lines: "_Lines") -> Header:
    if not lines.has("tape"):
        raise lines.error('this is not a tape, whose first line starts with {"tape":')
    if (version := lines.current["tape"]) not in range(1, VERSION + 1):
        raise lines.error(f"tape version {version!r} is unknown to this burstgate; upgrade it")
    return lines.take(Header)


def skim_tape(path: Path) -> tuple[Tape, Outline] | None:
    """Read a tape without its tokens. None if it has no outline, or fails its checksum."""
    with contextlib.suppress(OSError, ValueError):  # `read_tape` says what is wrong
        data = path.read_bytes()
        if not _is_as_written(data):
            return None
        header = Header.model_validate_json(data[: data.index(b"\n")])
        ending = _LastLine.model_validate_json(data[data.rindex(b"\n", 0, -1) :])
        legs = [_leg(_LegStart.model_validate_json(line)) for line in _LEGS.findall(data)]
        if header.tape == VERSION and ending.outline is not None:  # older ones count less
            tape = Tape(header, {}, {}, legs, ending.finish, ending.verdict, ending.bystander)
            return tape, ending.outline
    return None


def _is_as_written(data: bytes) -> bool:
    found = _CHECKSUM.fullmatch(data, max(data.rfind(b",", -32), 0))
    return found is not None and int(found[1]) == zlib.crc32(memoryview(data)[: found.start()])


def _leg(start: _LegStart) -> LegRecord:
    leg = LegRecord(start.leg, start.keep, start.inject, replica=start.replica)
    leg.failures += (Failure(each.replica, each.reason) for each in start.failures)
    return leg


def read_tape(path: Path, data: bytes | None = None) -> Tape:
    """With `data`, the path only names the tape in errors."""
    lines = _Lines(path, data)
    header = _header(lines)
    vocabulary = lines.take(_Vocabulary)
    pieces = {
        token: piece.encode() if isinstance(piece, str) else bytes(piece)
        for token, piece in vocabulary.pieces.items()
    }
    known = {*pieces, *vocabulary.markers.values()}
    legs: list[LegRecord] = []
    count = 0
    while not (legs and lines.has("finish")):
        line = lines.number
        if not legs or lines.has("leg"):
            start = lines.take(_LegStart)
            if start.keep > count:
                raise lines.error(f"the leg keeps {start.keep} tokens of {count}", line)
            legs.append(_leg(start))
            count, by_line = start.keep, [start.inject]
        else:
            bursts = lines.take_bursts()
            legs[-1].bursts += bursts
            by_line = [tokens for _, tokens in bursts]
        for number, tokens in enumerate(by_line, line):
            if not known.issuperset(tokens):
                missing = min({*tokens} - known)
                raise lines.error(f"token {missing} has no bytes on this tape", number)
        count += sum(map(len, by_line))
    ending = lines.take(_LastLine)
    if not lines.done:
        raise lines.error("a line follows the ending; a tape holds one turn")
    if header.tape == 1:
        header = _from_version_1(header, ending.verdict)
    ended = (ending.finish, ending.verdict, ending.bystander)
    edited = ending.crc32 is not None and not _is_as_written(lines.tidied())
    return Tape(header, vocabulary.markers, pieces, legs, *ended, edited)


def _from_version_1(header: Header, verdict: str | None) -> Header:
    """Infer the `probe` field, which version 1 lacked.

    A probe had `max_tokens` of 1. So did a turn with one token of context left, but only that turn
    could end in a truncation error.
    """
    cut = verdict in ("reasoning_truncated", "truncated_tool_call")
    probe = header.ignore_eos or (header.max_tokens == 1 and not cut)
    return header.model_copy(update={"tape": VERSION, "probe": probe})


_L = TypeVar("_L", bound=_Line)


class _Lines:
    """A cursor over a file's JSON lines, whose errors say where they are."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        self._path = path
        try:
            data = path.read_bytes() if data is None else data
            text = data.decode(json.detect_encoding(data))  # as `json.loads` does
        except OSError as error:
            raise TapeError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise TapeError(f"{path}, line {line}: this is not text") from None
        self._text = io.StringIO(text, newline=None).read() if "\r" in text else text
        self._start = self._end = 0  # of the current line
        self._passed = 0  # lines read so far, blank ones included
        self.number, self.done = 1, False
        self.current: dict[str, Any] = {}
        self._advance()

    def has(self, key: str) -> bool:
        return key in self.current

    def take(self, model: type[_L]) -> _L:
        if self.done:
            raise self.error("the tape stops here, without its ending")
        try:
            line = model.model_validate(self.current)
        except ValidationError as error:
            first = error.errors()[0]
            raise self.error(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        self._advance()
        return line

    def take_bursts(self) -> list[tuple[float, list[int]]]:
        """Read the next burst, and any well-formed ones that follow it directly."""
        if self.done or not (run := _BURSTS.match(self._text, self._start)):
            burst = self.take(_Burst)
            return [(burst.ms, burst.tokens)]
        bursts = orjson.loads("[" + run[0][:-1].replace("\n", ",") + "]")
        self.number = self._passed = self.number + len(bursts) - 1
        self._end = run.end()
        self._advance()
        return [(burst["ms"], burst["tokens"]) for burst in bursts]

    def tidied(self) -> bytes:
        """The file without the blank lines and spaces that an editor may have added."""
        lines = filter(None, map(str.strip, self._text.split("\n")))
        return "\n".join([*lines, ""]).encode()

    def error(self, message: str, line: int | None = None) -> TapeError:
        return TapeError(f"{self._path}, line {line or self.number}: {message}")

    def _advance(self) -> None:
        text = ""
        while not text and self._end < len(self._text):
            self._start = self._end
            self._end = self._text.find("\n", self._start) + 1 or len(self._text)
            self._passed += 1
            if (line := self._text[self._start : self._end]).strip():
                self.number, text = self._passed, line
        self.done = not text
        try:
            self.current = read_json(text or "{}", 2 * limits.NESTING)
        except ValueError as error:
            raise self.error(f"this is not JSON ({getattr(error, 'msg', error)})") from None
        if not isinstance(self.current, dict):
            raise self.error("this is not a JSON object")
