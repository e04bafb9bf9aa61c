"""How a text is cut into words before its bytes are merged. A GGUF gives only a name for that.

An entry follows the maker's own tokenizer where that was at hand, and otherwise llama.cpp's. The
two differ in places: llama.cpp never normalises.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    nfc: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is taken whole


_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}", after: str = r"[\r\n]*") -> str:
    return rf"{_SUFFIX}|{_PREFIX}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+{after}|{_SPACES}"


def _by_case(digits: str, suffix: str = f"{_SUFFIX}?", within: str = "", after: str = "/") -> str:
    upper, lower = f"[{_UPPER}{within}]", f"[{_LOWER}{within}]"
    words = f"{_PREFIX}{upper}*{lower}+{suffix}|{_PREFIX}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after}]*|{_SPACES}"


KIMI_WORDS = r"\p{Han}+|" + _by_case(_DIGITS, within=r"&&[^\p{Han}]", after="")
_DEEPSEEK = (
    _DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)

_BY_NAMES = {
    "gpt-2 phi-2 exaone4": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "dbrx": PreTokenizer((_by_letters(_DIGITS),)),
    "llama3 llama-v3 llama-bpe smaug-bpe lfm2 glm4 glm5": PreTokenizer(
        (_by_letters(_DIGITS),), ignore_merges=True
    ),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_by_letters(_DIGIT),), nfc=True),
    "qwen35": PreTokenizer((_by_letters(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "gpt-4o llama4": PreTokenizer((_by_case(_DIGITS),), ignore_merges=True),
    "tekken": PreTokenizer((_by_case(_DIGIT, suffix=""),), ignore_merges=True),
    "kimi-k2": PreTokenizer((KIMI_WORDS,), ignore_merges=True),
    "deepseek-v3": PreTokenizer(_DEEPSEEK),
    # These follow llama.cpp.
    "gigachat mellum trillion": PreTokenizer((_GPT2,)),
    "exaone mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "chatglm-bpe": PreTokenizer((_by_letters(_DIGITS),)),
    "falcon3 falcon-h1 pixtral midm-2.0": PreTokenizer((_by_letters(_DIGITS),), ignore_merges=True),
    "stablelm2 hunyuan solar-open grok-2 bailingmoe bailingmoe2": PreTokenizer(
        (_by_letters(_DIGIT),)
    ),
    "laguna": PreTokenizer((r"\n+", _by_letters(_DIGIT))),
    "seed-coder": PreTokenizer((_by_letters(_DIGIT, after=""),)),
    "minimax-m2 kanana2": PreTokenizer((_by_case(_DIGITS),)),
    "hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
