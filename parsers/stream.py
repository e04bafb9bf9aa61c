"""Token ids in, events out.

A token takes one of two paths. In running text it is looked up in `reading/fast_path`. Otherwise it
is decoded, given to the lexer, and the format's reader is resumed. The path depends on the tokens
before it and never on where a burst ends, and both cost amortised O(1).
"""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import replace

from parsers import registry
from parsers.conversation import Tool
from parsers.events import CallStart, Content, Event, Finish, FinishReason, Reasoning
from parsers.markers import marker
from parsers.position import Position, ResumePoint
from parsers.reading.fast_path import CLOSED, shared_fast_path
from parsers.reading.lexer import Lexer
from parsers.reading.state import Delta, ReadState
from parsers.vocabulary import Vocabulary


class StreamParser:
    """Reads one turn of a model's output. It never raises on what the model wrote.

        parser = StreamParser("qwen3", vocabulary, tools=tools)
        for burst in bursts:
            handle(parser.feed(burst))
        handle(parser.finish("stop"))

    `tools` are Chat Completions tool objects, and `in_reasoning` says that the prompt has opened
    the reasoning. `json_answer` says that content has to be JSON, so a marker in one of its strings
    is text. `past_calls` says that the prompt holds calls, so calls are read even with no tools.
    `bare_calls=False` says that the answer is held to a pattern, and may have the shape of a call.
    `prefill` is the start of the answer, or with `in_reasoning` of the reasoning, if the prompt
    ends in that; it is not reported again. `stop_tokens` end the turn as the format's own do. With
    `ignore_eos`, all of them are skipped instead.
    """

    def __init__(
        self,
        format: registry.FormatLike,
        vocabulary: Vocabulary,
        *,
        tools: Sequence[Tool] | None = None,
        in_reasoning: bool = False,
        json_answer: bool = False,
        past_calls: bool = False,
        bare_calls: bool = True,
        prefill: str = "",
        stop_tokens: Iterable[int] = (),
        ignore_eos: bool = False,
    ) -> None:
        known = registry.format_of(format)
        stops = frozenset((*registry.stop_tokens(format, vocabulary), *stop_tokens))
        self.tokens = 0
        """How many tokens have been read: the stop token counts, and what follows it does not."""
        self.stopped = False
        """Whether a stop token or an invented turn has ended the turn. Call `finish` even so."""
        self.in_reasoning = in_reasoning
        """Whether the reasoning is open."""

        self._vocabulary, self._ignore_eos = vocabulary, ignore_eos
        self._fast_path = shared_fast_path(vocabulary, known.markers, stops)
        self._node = CLOSED
        self._delta: Delta = Content
        self._lexer = Lexer(self._fast_path.spelling)
        self._state = ReadState(
            self._lexer, tools or (), in_reasoning, json_answer, past_calls, bare_calls
        )
        # Text that the fast path has released and the lexer has not seen.
        self._unlexed: list[str] = []
        if prefill:
            self._state.begin_after(prefill)
        self._reader = known.reader(self._state)
        self._partial = b""  # the bytes of an unfinished character
        self._partial_start = 0  # the token in which those bytes began
        self._reasoning_tokens = 0  # counted up to the latest token that the lexer read
        self._last_point: ResumePoint | None = None  # set by `finish`

    @property
    def reasoning_tokens(self) -> int:
        """How many tokens were read while the reasoning was open, its closer included."""
        unseen = self.tokens - self.stopped - self._state.tokens
        return self._reasoning_tokens + (unseen if self.in_reasoning else 0)

    @property
    def mid_character(self) -> bool:
        """Whether the latest token leaves a character unfinished."""
        return bool(self._partial)

    @property
    def answer_start(self) -> ResumePoint | None:
        """The place from which the answer could be written again, once it has begun."""
        return self._state.answer_start

    def feed(self, tokens: Sequence[int]) -> list[Event]:
        """Read a burst, and return the events that it makes certain."""
        node = first = self._node
        text = ""
        try:
            for token in tokens:
                piece, node = node.steps[token]
                text += piece
        except KeyError:
            return self._feed_mixed(tokens)
        self._node = node
        start = self.tokens
        self.tokens = end = start + len(tokens)
        if not text:
            return []
        self._unlexed.append(text)
        return [self._delta(text, start - first.behind, end - node.silent)]

    def finish(self, reason: FinishReason) -> list[Event]:
        """End the turn, and return all that was held back and then one `Finish`."""
        if reason not in ("stop", "length"):
            raise ValueError(f"a turn finishes with 'stop' or 'length', not {reason!r}")
        state = self._state
        reason = "stop" if self.stopped else reason
        if self._last_point is None:
            self._last_point = self.resume_point()
            if reason == "stop":
                self._push(b"", final=True)
                self._lexer.ended = True
                next(self._reader, None)
                self._discount_held_calls()
            else:
                state.cut()  # half a character at the limit is no text, and is left out
            self._reader.close()
        state.emit(Finish(reason, reason == "length" and state.in_calls, state.tokens, self.tokens))
        events, state.events = state.events, []
        return events

    def resume_point(self, call: int | None = None) -> ResumePoint:
        """The latest place from which another leg can go on, or the start of call number `call`.

        A fresh parser that is fed the kept tokens releases the same text as this one did before
        `finish`, apart from any text after that call.
        """
        if call is not None:
            point = self._state.call_starts[call]
            follows_call = point.position is Position.AFTER_CALL
            return replace(point, position=Position.NEXT_CALL) if follows_call else point
        if self._last_point:
            return self._last_point
        self._leave_fast_path()
        return self._state.resume_point(
            self._partial_start if self._partial else self._state.tokens
        )

    def _feed_mixed(self, tokens: Sequence[int]) -> list[Event]:
        """Read a burst in which some token is new to its node, or needs the lexer."""
        events: list[Event] = []
        at = 0
        while at < len(tokens) and not self.stopped and not self._last_point:
            reach = self._fast_path.reach(self._node, tokens, at)
            if reach > at:
                events += self.feed(tokens[at:reach])
            if reach < len(tokens):
                self._read(tokens[reach])
                events += self._state.events
                self._state.events.clear()
            at = reach + 1
        return events

    def _read(self, token: int) -> None:
        state = self._state
        self._leave_fast_path()
        self.tokens += 1
        is_stop = token in self._fast_path.stops
        if is_stop and not self._ignore_eos:
            self.stopped = True
            state.stop = self._vocabulary.decode([token])
            return
        state.tokens = self.tokens
        self._reasoning_tokens += self.in_reasoning
        if character := self._fast_path.marker_of.get(token):
            self._push(b"", final=True)
            self._lexer.push(character, (self.tokens - 1, self.tokens))
        elif token in self._vocabulary.controls and not is_stop:
            self._push(b"", final=True)
            text = self._vocabulary.decode([token])
            self._lexer.push(marker(text[0]) + text[1:], (self.tokens - 1, self.tokens))
        elif not is_stop:
            self._push(self._vocabulary.piece(token))
        next(self._reader, None)
        self.in_reasoning = state.phase is Reasoning and not state.may_close
        self.stopped = state.over and not self._ignore_eos
        self._enter_fast_path()

    def _push(self, piece: bytes, final: bool = False) -> None:
        """Give the lexer the characters that `piece` completes."""
        now = self._state.tokens
        start = self._partial_start if self._partial else now - 1
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._lexer.push(text[:1], (start, now))
        self._lexer.push(text[1:], (now - 1, now))
        self._partial, self._partial_start = data[used:], now - 1 if used else start

    def _enter_fast_path(self) -> None:
        if self._state.fast_mode and not self._partial:
            held = self._lexer.held_by(self.tokens - 1)
            if held is not None:
                mode, self._delta = self._state.fast_mode
                self._node = self._fast_path.node(mode, held, False)

    def _leave_fast_path(self) -> None:
        """Bring the lexer and the state up to date with the text that the fast path released."""
        node, self._node, state = self._node, CLOSED, self._state
        if node is not CLOSED and state.tokens < self.tokens:
            self._reasoning_tokens = self.reasoning_tokens
            state.tokens = self.tokens
            self._lexer.skip(node.held, self.tokens - node.silent, self.tokens)
            if state.call is None:
                state.released = self.tokens - node.silent
                state.phase_prose.add("".join(self._unlexed))
            self._unlexed.clear()

    def _discount_held_calls(self) -> None:
        """Take calls out of the count of reasoning tokens, if their think block never closed."""
        starts = [event.start for event in self._state.events if isinstance(event, CallStart)]
        if self.in_reasoning and starts:
            self._reasoning_tokens -= self._state.tokens - starts[0]
