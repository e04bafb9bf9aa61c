"""The format `kimi_k2`, of K2 to K2.7."""

from functools import partial

from parsers.families.format import Format
from parsers.families.kimi.calls import KimiCalls
from parsers.families.kimi.markers import ARGUMENTS, CALL, CALL_END, SECTION, SECTION_END
from parsers.grammar.think import Layout, ThinkGrammar
from parsers.markers import THINK, THINK_END, spell
from parsers.prompts.renderer import Renderer, Templates
from parsers.reading.think import ThinkReader
from parsers.vocabulary import Vocabulary


def _renderer(vocabulary: Vocabulary, templates: Templates) -> Renderer:
    from parsers.families.kimi.prompt import KimiRenderer

    return KimiRenderer(vocabulary, templates)


_CALLS = KimiCalls()
_LAYOUT = Layout(
    (f"{CALL}functions.", ARGUMENTS, CALL_END),
    section=(SECTION, SECTION_END),
    name_suffix='":" [0-9]{1,6}',
)

# The tokenizer's pattern. The maker ships it only as Python code, which burstgate never runs.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_PREFIX, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_PREFIX}{_UPPER}*{_LOWER}+{_SUFFIX}",
    f"{_PREFIX}{_UPPER}+{_LOWER}*{_SUFFIX}",
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)

KIMI = (
    Format(
        name="kimi_k2",
        detect=lambda evidence: evidence.uses(spell(ARGUMENTS)),
        markers="".join(
            (THINK, THINK_END, *_CALLS.openers, *_CALLS.inner_markers, *_CALLS.results)
        ),
        stops=("<|im_end|>", "[EOS]"),
        opener=THINK,
        closer=THINK_END,
        reader=ThinkReader(_CALLS),
        grammar=partial(ThinkGrammar, layout=_LAYOUT),
        renderer=_renderer,
        words="|".join(_WORDS),
    ),
)
