"""The formats: each one's markers, its stop tokens, its reader, and how it lays a turn out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from parsers import markers as m
from parsers.families.deepseek.calls import DeepSeekCalls
from parsers.families.deepseek.dsml_calls import DsmlCalls
from parsers.families.harmony.reader import read_harmony
from parsers.families.qwen.calls import QwenCalls
from parsers.reading.lexer import Step
from parsers.reading.state import ReadState
from parsers.reading.think import ThinkReader
from parsers.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Layout:
    """The one spelling of a think format that grammars ask for. Readers accept many more."""

    call: tuple[str, str, str]  # before the name, between it and the arguments, and after them
    arguments: Literal["json", "xml", "dsml"] = "json"
    section: tuple[str, str] = ("", "")  # around all the calls
    tag: str = ""  # what stands between `<` and the name of a DSML element


@dataclass(frozen=True, slots=True)
class Format:
    markers: str  # one character for each; see `parsers.markers`
    stops: tuple[str, ...]  # the usual one first
    reader: Callable[[ReadState], Step[None]]
    closer: str  # what the model writes to close its reasoning
    layout: Layout | None  # None for Harmony, which has a grammar of its own


_QWEN3 = Format(
    markers=m.THINK + m.THINK_END + m.TOOL_CALL + m.TOOL_CALL_END,
    stops=("<|im_end|>", "<|endoftext|>"),
    reader=ThinkReader(QwenCalls(xml=False)),
    closer=f"\n{m.THINK_END}\n\n",
    layout=Layout((f'{m.TOOL_CALL}\n{{"name": "', '", "arguments": ', f"}}\n{m.TOOL_CALL_END}")),
)
_R1 = Format(
    markers=m.THINK
    + m.THINK_END
    + (m.CALLS_BEGIN + m.CALLS_END + m.CALL_BEGIN + m.CALL_END + m.SEPARATOR),
    stops=("<｜end▁of▁sentence｜>",),
    reader=ThinkReader(DeepSeekCalls()),
    closer=f"\n{m.THINK_END}\n\n",
    layout=Layout(
        (f"{m.CALL_BEGIN}function{m.SEPARATOR}", "\n```json\n", f"\n```{m.CALL_END}"),
        section=(m.CALLS_BEGIN, m.CALLS_END),
    ),
)


def _dsml(section: str, space: str = "") -> Format:
    tag = m.DSML + space
    return Format(
        markers=m.THINK + m.THINK_END + m.DSML,
        stops=_R1.stops,
        reader=ThinkReader(DsmlCalls()),
        closer=m.THINK_END,
        layout=Layout(
            (f'<{tag}invoke name="', '">\n', f"</{tag}invoke>"),
            arguments="dsml",
            section=(f"<{tag}{section}>\n", f"</{tag}{section}>"),
            tag=tag,
        ),
    )


FORMATS: dict[str, Format] = {
    "harmony": Format(
        markers=m.START + m.CHANNEL + m.CONSTRAIN + m.MESSAGE + m.END,
        stops=("<|return|>", "<|call|>", "<|endoftext|>"),
        reader=read_harmony,
        closer=f"{m.END}{m.START}assistant",
        layout=None,
    ),
    "qwen3": _QWEN3,
    "qwen3_xml": replace(
        _QWEN3,
        reader=ThinkReader(QwenCalls(xml=True)),
        layout=Layout(
            (f"{m.TOOL_CALL}\n<function=", ">\n", f"</function>\n{m.TOOL_CALL_END}"), "xml"
        ),
    ),
    "deepseek_r1": _R1,
    "deepseek_v3_1": replace(
        _R1,
        closer=m.THINK_END,
        layout=Layout(
            (m.CALL_BEGIN, m.SEPARATOR, m.CALL_END), section=(m.CALLS_BEGIN, m.CALLS_END)
        ),
    ),
    "deepseek_v3_2": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v4_1": _dsml("calls", space=" "),
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name]


def stop_tokens(format: str, vocabulary: Vocabulary) -> tuple[int, ...]:
    """The tokens that end a turn, the usual one first."""
    stops = format_named(format).stops
    return tuple(vocabulary.markers[stop] for stop in stops if stop in vocabulary.markers)


def marker_tokens(format: str, vocabulary: Vocabulary) -> dict[str, int]:
    """Every token that the format's parser knows by id, stop tokens included, by its text."""
    known = format_named(format)
    texts = (*map(m.spell, known.markers), *known.stops)
    return {text: vocabulary.markers[text] for text in texts if text in vocabulary.markers}
