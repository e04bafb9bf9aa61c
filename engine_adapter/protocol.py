"""The gateway's interface to an engine: it sends a `Leg`, and gets `Burst`s of token ids back."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

Ending: TypeAlias = Literal["stop", "length", "repetition"]
"""Why a leg ended. `repetition` means that it was stopped for looping."""

ANY_NUMBER = 1 << 31  # the limit on images of an engine that has stated none


@dataclass(frozen=True, slots=True)
class Sampling:
    """Every value is sent, because each engine has different defaults."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None  # alternatives to report beside each token; None is no logprobs
    prompt_logprobs: bool = False  # report logprobs for the prompt's tokens too
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()  # the client's own stop tokens
    # Not every engine has these: see `EXTRAS`.
    cache_salt: str | None = None  # legs with different salts share no cached prefix
    priority: int = 0  # lower goes first
    min_tokens: int = 0
    bad_words: Sequence[str] = ()
    allowed_token_ids: Sequence[int] = ()
    repetition_detection: Mapping[str, int] | None = None  # in vLLM's terms


EXTRAS = (
    *("cache_salt", "priority", "min_tokens", "bad_words"),
    *("allowed_token_ids", "repetition_detection"),
)
"""The fields of `Sampling` that an engine is taken to lack, unless its adapter says otherwise."""


GbnfPrinter: TypeAlias = Callable[[Sequence[int], Sequence[int]], tuple[str, Sequence[int]]]
"""From a leg's stop tokens and the tokens already written, to GBNF and the tokens to ban with it.

The call can be slow, and raises `ValueError` for a grammar that llama.cpp cannot be given.
"""


@dataclass(frozen=True, slots=True)
class Grammar:
    """What a leg may write, as xgrammar structural tags or GBNF. Adapters pass either on unread."""

    whole: str  # covers the whole leg, and the `already_written` tokens before it
    # If `whole` begins inside the reasoning, the grammar for what follows the reasoning. It is for
    # an engine that applies grammars only after the reasoning.
    answer: str | None = None
    # How many of the prompt's last tokens already belong to `whole`. An engine that cannot start in
    # the middle of a grammar is sent no grammar.
    already_written: int = 0
    essential: bool = False  # the output is not checked, so refuse rather than drop the grammar
    gbnf: GbnfPrinter | None = field(default=None, compare=False)  # `whole`, for llama.cpp


@dataclass(frozen=True, slots=True)
class Image:
    """An image in a prompt. The engine expands one placeholder token into its `tokens` tokens."""

    url: str = field(repr=False)  # always a `data:` URL, since an engine would fetch any other
    digest: int
    tokens: int
    at: int = 0  # the placeholder's index in the prompt


def expanded_length(prompt: Sequence[int], images: Sequence[Image]) -> int:
    """How much of the context a prompt takes."""
    return len(prompt) + sum(image.tokens - 1 for image in images)


@dataclass(slots=True)
class Failure:
    """Why a replica did not finish a leg. It is for the operator, and never for a client."""

    replica: str | None  # as `KIND=URL`; None if no replica was reached
    reason: str
    # The engine's own error text. It is added to `reason` once quotes of the prompt are cut out.
    said: str = field(default="", repr=False)


@dataclass(slots=True, kw_only=True)
class Trail:
    """The replicas that a leg was sent to. The pool tries another if one cannot take it."""

    replica: str | None = None  # the last that it was sent to
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Label:
    """What identifies a leg in the engine's own logs and traces."""

    name: str = ""  # the end of the engine's request id
    headers: Mapping[str, str] = field(default_factory=dict)  # W3C trace headers


@dataclass(frozen=True, slots=True)
class Leg:
    """One engine request within a turn."""

    prompt: Sequence[int]  # if it has a `json` attribute, those bytes are sent as they are
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: Sequence[int] = ()
    grammar: Grammar | None = None
    images: Sequence[Image] = ()  # in the prompt's order
    lora: str | None = None  # one of the engine's `loras`, in place of its base model
    label: Label = Label()
    rank: int | None = None  # the data-parallel rank that the pool chose, if the engine has several
    trail: Trail = field(default_factory=Trail, compare=False)  # filled in by the pool


@dataclass(frozen=True, slots=True)
class Logprob:
    token: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Burst:
    """The tokens of one engine message. Only a leg's last burst has a `finish`."""

    tokens: list[int]
    finish: Ending | None = None
    logprobs: list[Logprob] | None = None
    cached_tokens: int | None = None  # prompt tokens that came from the prefix cache
    # Set on the first burst, if asked for. The prompt's first token has none, and is left out.
    prompt_logprobs: list[Logprob] | None = None


@dataclass(frozen=True, slots=True)
class Description:
    """What an engine says that it serves, and what it supports."""

    model: str | None = None
    context_length: int | None = None
    grammar: bool = True  # if not, it ignores `Leg.grammar`
    # The fields of `Sampling` that the engine cannot honour, and `structured_outputs` if it
    # enforces no grammar. Each value names the engine, for the client's error message.
    unsupported: Mapping[str, str] = field(default_factory=dict)
    loras: frozenset[str] = frozenset()  # the names of its LoRA adapters
    images: int = 0  # the most that it takes in one prompt, if its model can see
    image_tag: str = ""  # text that the engine would mistake for one more image
    ranks: int = 1  # data-parallel copies of the model behind its URL, each with its own cache


Listener: TypeAlias = Callable[[list[Burst]], bool]
"""Takes all the bursts that have arrived, and says whether the leg's task has to wake."""


def always_wake(bursts: list[Burst]) -> bool:
    return True


class Engine(Protocol):
    def generate(
        self, leg: Leg, listener: Listener = always_wake
    ) -> AsyncGenerator[list[Burst], None]:
        """Run one leg, and pass every burst to `listener` by a plain call.

        The generator yields the bursts of the first call, of the last, and of any for which the
        listener asks to wake. Nothing more is passed until it is resumed. It ends after a finish,
        or raises `EngineError`. Closing it stops generation.
        """


class Codec(Protocol):
    """The part of the gateway's vocabulary that an adapter needs."""

    def __len__(self) -> int:
        """One more than the highest id."""

    def piece(self, token: int, /) -> bytes:
        """The bytes of one token."""

    def encode_text(self, text: str, /) -> Sequence[int]:
        """The tokens of plain text, with no marker among them."""
