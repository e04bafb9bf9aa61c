"""The rest of a call whose header is read, where markers stand around a JSON object."""

from parsers.reading.call import CallReader
from parsers.reading.json_arguments import (
    TICKS_AND_SPACE,
    object_mode,
    read_arguments,
    read_text,
    skip_rest,
)
from parsers.reading.lexer import Mode, Step


class JsonBody:
    def __init__(self, separator: str, bounds: tuple[str, ...]) -> None:
        """`separator` ends a header. `bounds` end or begin calls, and the first is the closer."""
        self._separator, self._bounds, self._closer = separator, bounds, bounds[0]
        self._object = object_mode(*bounds, "```")
        self._rest = Mode((*bounds, "```"), trims=True)
        self._up_to_bound, self._raw_text = Mode(bounds), Mode((*bounds, separator))

    def read(self, call: CallReader) -> Step[bool]:
        """End the call, and say whether its own closer did that."""
        lexer, closer = call.lexer, self._closer
        yield from lexer.accept("\n")
        whole = yield from read_text(call, self._raw_text)
        if whole and not (yield from lexer.peek(closer)):
            call.doubt("no closer shows where its text ends")
        if not whole:
            yield from lexer.take(TICKS_AND_SPACE)
            while (yield from lexer.accept(self._separator, "json", "JSON")):
                yield from lexer.take(TICKS_AND_SPACE)
            whole = yield from read_arguments(call, self._object)
        if whole:
            yield from skip_rest(call)
            if (yield from lexer.accept(closer)):
                call.finish()
                return True
            if (yield from lexer.peek(*self._bounds)) or (not lexer.unread and call.pieces):
                call.finish_unclosed(closer)
                return False

        marker = yield from call.abandon(self._rest)
        if marker == "```":
            marker = yield from lexer.scan(self._up_to_bound)
        if marker != closer:
            lexer.rewind(lexer.edge)
        return marker == closer
