"""Derives a description from what a chat template writes.

The template writes turns that differ in one thing, such as the number of calls. What stands between
the known names and values, and what those stretches have in common, are the format's literals.
Nothing here has to be right, because a description is used only once it is proven.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from parsers.description import (
    CDATA_START,
    THINK_BLOCK,
    Block,
    Body,
    Call,
    Calls,
    FormatDescription,
)
from parsers.fitting.samples import IDS, LIST, SAVE, UNIT, Samples, common_end, common_start
from parsers.markers import as_text

NAME = "derived"

_THOUGHT, _TEXT, _VALUE = "Ponder", "Remark", "plum"
_ONE: Call = (SAVE, {"heading": _VALUE})
_JSON = re.compile(rf'\{{\s*"heading":\s*"{_VALUE}"\s*\}}')
_PYTHON = re.compile(rf"""(?<=\()heading=['"]{_VALUE}['"](?=\))""")
_HOLES = [(re.compile(SAVE), "{name}"), (re.compile("|".join(IDS)), "{id}")]
_HOLES += [(re.compile(r'(?<=[":])\d\b'), "{index}")]
_THINKS = re.compile("think|thought", re.IGNORECASE)
# Llama asks for a result with this stop token, which its template writes only for built-in tools.
_END_OF_MESSAGE = "<|eom_id|>"
_THINK_PAIRS = [Block("[THINK]", "[/THINK]"), Block("<|inner_prefix|>", "<|inner_suffix|>")]
_LFM_CALLS = Calls(
    "{name}({arguments})",
    "python",
    open="<|tool_call_start|>[",
    between=", ",
    close="]<|tool_call_end|>",
)


def derive(
    samples: Samples, tokens: Collection[str], stops: Sequence[str], reasoning: Block | None
) -> FormatDescription:
    """Raises `ValueError` if the template's turns have no shape that a description can give.

    `tokens` are the vocabulary's added tokens, and `stops` are those that the checkpoint says end a
    turn. `reasoning` is what else is known of that, for a template that drops it.
    """
    derivation = _Derivation(samples, stops)
    description = derivation.description(reasoning or _likely_reasoning(samples.source, tokens))
    # Grammars keep a marker out of free text even where it has no token.
    calls, block = description.calls, description.reasoning
    starts = (block.open, block.close, calls.open + calls.call)
    tags = [tag for each in starts if re.fullmatch(r"</?\w[\w:]*>", tag := _first_unit(each))]
    return FormatDescription.from_data(description.with_markers({*tokens, *tags}).to_data())


def from_tokens(tokens: Collection[str], stops: Sequence[str]) -> FormatDescription | None:
    """For a template that shows no call: the format, if only one family has these tokens."""
    if not {"<|tool_call_start|>", "<|tool_call_end|>", "<|im_start|>"} <= {*tokens}:
        return None
    return FormatDescription(
        NAME, _LFM_CALLS, tuple(stops), reasoning=Block("<think>", "</think>")
    ).with_markers({*tokens, "<think>", "</think>"})


def _likely_reasoning(source: str, tokens: Collection[str]) -> Block:
    """For a template that drops all reasoning: a pair of markers that the checkpoint has for it."""
    closers = [each for each in tokens if each.startswith("</") and _THINKS.search(each)]
    pairs = [*_THINK_PAIRS, *(Block(each.replace("/", "", 1), each) for each in closers)]
    if "</think>" in source or "</think>" in tokens:
        return THINK_BLOCK
    return next(
        (each for each in pairs if each.close in source or each.close in tokens), THINK_BLOCK
    )


def _first_unit(text: str) -> str:
    return next(iter(UNIT.findall(text.strip())), "")


class _Derivation:
    def __init__(self, samples: Samples, stops: Sequence[str]) -> None:
        self._samples, self._stops, self._reasoning = samples, [*stops], Block()
        answer = samples.turn(_THOUGHT, _TEXT, stops=stops)
        if answer is None or _TEXT not in answer.text:
            raise ValueError("the template does not write an answer")
        # A marker that stands only at the end of a turn ends it, whatever the checkpoint says.
        last = answer.stop or answer.text.rstrip()[-1]
        if answer.stop or (not last.isascii() and answer.text.count(last) == 1):
            self._stops.insert(0, as_text(last))
        self._prompt, self._skipped = answer.prompt, answer.skipped

    def description(self, usual: Block) -> FormatDescription:
        self._reasoning = self._find_reasoning()
        reasoning = self._reasoning if self._reasoning.close else usual
        skipped = as_text(self._skipped)
        opener, closer = as_text(reasoning.open).strip(), as_text(reasoning.close).strip()
        if skipped.replace(opener, "").replace(closer, "").strip():
            raise ValueError(f"the prompt ends in {skipped!r}, which no past turn begins with")
        before, _, after = self._written(_TEXT).partition(_TEXT)
        if after.strip() and after.isascii():
            raise ValueError(f"a turn ends in {after.strip()!r}, which is no stop token")
        answer = Block(before, after) if (before + after).strip() else Block()
        has_cdata = CDATA_START in self._whole("", calls=[(SAVE, {"heading": "<"})])
        calls = replace(self._find_calls(), cdata=has_cdata)
        sample = self._samples.turn(calls=[_ONE], stops=self._stops)
        stop = as_text(sample.stop) if sample else ""
        stop = _END_OF_MESSAGE if _END_OF_MESSAGE in self._stops[1:] else stop
        return FormatDescription(
            NAME,
            calls,
            stops=tuple(dict.fromkeys(self._stops)),
            awaits=stop if stop not in self._stops[:1] else "",
            reasoning=reasoning,
            answer=answer,
            preamble=self._find_preamble(answer, calls),
        ).with_literals(as_text)

    def _whole(self, reasoning: str, content: str = "", calls: Sequence[Call] = ()) -> str:
        sample = self._samples.turn(reasoning, content, calls, self._stops)
        return sample.text if sample else ""

    def _written(self, content: str = "", calls: Sequence[Call] = ()) -> str:
        """A turn from the end of its reasoning on, with holes for names and ids."""
        text = self._whole(_THOUGHT if self._reasoning.close else "", content, calls)
        if (closer := self._reasoning.close.strip()) and _THOUGHT in text:
            text = text.partition(closer)[2]
        text = text.lstrip("\n") if self._reasoning.close or text.strip() else text
        for pattern, hole in _HOLES:
            text = pattern.sub(hole, text)
        return text.rstrip("\n")

    def _find_reasoning(self) -> Block:
        """An empty block if the template drops the reasoning."""
        answer, call = self._whole(_THOUGHT, _TEXT), self._whole(_THOUGHT, calls=[_ONE])
        opener, found, rest = (answer if _THOUGHT in answer else call).partition(_THOUGHT)
        if not found:
            return Block()
        to_call = call.partition(_THOUGHT)[2]
        closer = rest.partition(_TEXT)[0] if _THOUGHT in answer else _first_unit(to_call)
        header = self._whole("", _TEXT).partition(_TEXT)[0]
        if header.strip() and closer.endswith(header) and _first_unit(closer) not in header:
            closer = closer.removesuffix(header)  # an answer has that even with no reasoning
        elif to_call and not to_call.lstrip().startswith(closer.strip()):
            closer = common_start(closer, to_call)
        if not opener.strip():  # the prompt opens the reasoning
            units = UNIT.findall(self._prompt)
            ends = ("".join(units[at:]) for at in range(len(units) - 1, -1, -1)[:4])
            tags = (end for end in ends if as_text(end)[0] in "<[" and _THINKS.search(as_text(end)))
            opener = next(tags, self._skipped) + opener  # Apriel's is a sentence
        return Block(opener.lstrip("\n"), closer)

    def _find_preamble(self, answer: Block, calls: Calls) -> Block:
        before, found, after = self._written(_TEXT, [_ONE]).partition(_TEXT)
        only_calls = self._written(calls=[_ONE])
        if found and after.endswith(only_calls):
            closer = after.removesuffix(only_calls)
            return Block(before, closer) if answer != Block() else Block(close=closer)
        # The template drops such text. Where messages are all joined alike, it would be one more.
        is_joint = calls.between.strip() and calls.between == self._reasoning.close
        return Block(answer.open, calls.between if is_joint else answer.close)

    def _find_calls(self) -> Calls:
        one = self._written(calls=[_ONE])
        if "{name}" not in one or _VALUE not in one:
            raise ValueError("the template does not write a call within the model's turn")
        body, arguments, parameter = self._find_arguments(one)
        one = one.replace(arguments, "{arguments}")
        two = self._written(calls=[_ONE, _ONE]).replace(arguments, "{arguments}")
        if two.count("{arguments}") < 2:
            return Calls(one, body, parameter, parallel=False)
        first, last = one.partition("{name}")[0], one.partition("{arguments}")[2]
        link = two.partition("{arguments}")[2].partition("{name}")[0]
        end = _whole_tags(common_start(link, last)).rstrip()
        start = common_end(first, link[len(end) :]).lstrip("\n")
        before, after = first.removesuffix(start), last[len(end) :]
        between = link[len(end) :].removesuffix(start)
        call = one.removeprefix(before).removesuffix(after)
        return Calls(call, body, parameter, before, between, after)

    def _find_arguments(self, one: str) -> tuple[Body, str, str]:
        """The kind of body, the text of the arguments in this call, and a parameter's pattern."""
        if found := _JSON.search(one):
            return "json", found[0], ""
        if found := _PYTHON.search(one):
            return "python", found[0], ""
        bare = self._written(calls=[(LIST, {})]).replace(LIST, "{name}")
        rest = one[len(_whole_tags(common_start(one, bare))) :]
        opener = rest.partition("heading")[0]
        two = self._written(calls=[(SAVE, {"heading": _VALUE, "wording": _VALUE})])
        closer = two.partition(_VALUE)[2].partition("wording")[0].removesuffix(opener)
        arguments = rest.partition(_VALUE)[0] + _VALUE + closer
        if not rest.startswith(arguments):  # only a further parameter has the whitespace at its end
            arguments = arguments.rstrip()
        parameter = arguments.replace("heading", "{key}").replace(_VALUE, "{value}")
        typed = self._written(calls=[(SAVE, {"rank": 77})]).partition("rank")[2].partition("77")[0]
        for hole, word in (("{is_string}", '"true"'), ("{type}", '"string"')):
            if word in parameter and word not in typed:
                parameter = parameter.replace(word, f'"{hole}"')
        nested = self._written(calls=[(SAVE, {"labels": [_VALUE]})])
        return "elements" if f">{_VALUE}" in nested else "tagged", arguments, parameter


def _whole_tags(text: str) -> str:
    """The text without a last marker that only begins a tag, as MiniMax M3's does."""
    return (
        text[:-1] if text and len(last := as_text(text[-1])) > 1 and last[-1] not in ">]" else text
    )
