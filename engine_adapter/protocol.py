"""An engine, as the gateway sees it: prompt ids, sampling and a grammar in; bursts out."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

Ending: TypeAlias = Literal["stop", "length", "repetition"]
"""Why a leg ended. With `repetition`, it was cut short for going round in a loop."""

ANY_NUMBER = 1 << 31  # of pictures, for an engine that has stated no limit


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
    prompt_logprobs: bool = False  # report the prompt's tokens in that way too
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()  # those of a leg's stop tokens that only its client named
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


@dataclass(frozen=True, slots=True)
class Grammar:
    """What a leg may write, as xgrammar structural tags. An adapter picks one, and reads none."""

    whole: str  # from the leg's first token, or from the first of those already written
    # If `whole` begins inside reasoning, the part that follows that reasoning. It is for an engine
    # that holds any grammar back until then.
    answer: str | None = None
    # How many of the prompt's last tokens count towards `whole`. An engine that cannot begin
    # within a grammar is sent none.
    already_written: int = 0
    essential: bool = False  # nothing checks the output, so such an engine refuses the leg instead


@dataclass(frozen=True, slots=True)
class Picture:
    """One token of the prompt stands for it, and the engine puts the picture's own in its place."""

    url: str = field(repr=False)  # always a `data:` URL, since an engine would fetch any other
    digest: int
    tokens: int
    at: int = 0  # where that token is


def expanded_length(prompt: Sequence[int], pictures: Sequence[Picture]) -> int:
    """How much of the context a prompt takes."""
    return len(prompt) + sum(picture.tokens - 1 for picture in pictures)


@dataclass(slots=True)
class Failure:
    """Why a replica did not finish a leg. It is for the operator, and never for a client."""

    replica: str | None  # as `KIND=URL`; None if the leg got to none
    reason: str
    # The engine's own words. They may quote a prompt, and join `reason` only once that is cut out.
    said: str = field(default="", repr=False)


@dataclass(slots=True, kw_only=True)
class Trail:
    """Where a leg has been. One that a replica cannot take goes on to the next."""

    replica: str | None = None  # the last that it was sent to
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Label:
    """How a leg is to be found again in an engine's own logs and traces."""

    name: str = ""  # for the end of its id
    headers: Mapping[str, str] = field(default_factory=dict)  # of its trace


@dataclass(frozen=True, slots=True)
class Leg:
    """One engine request within a turn."""

    prompt: Sequence[int]  # a long one had better bring its own `json`, as bytes
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: Sequence[int] = ()
    grammar: Grammar | None = None
    pictures: Sequence[Picture] = ()  # in the prompt's order
    lora: str | None = None  # one of the engine's `loras`, in place of its base model
    label: Label = Label()
    rank: int | None = None  # the data-parallel rank that the pool chose, if the engine has several
    trail: Trail = field(default_factory=Trail, compare=False)  # which a pool fills in


@dataclass(frozen=True, slots=True)
class Logprob:
    token: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Burst:
    """The tokens of one engine message. The last burst of a leg, alone, has a `finish`."""

    tokens: list[int]
    finish: Ending | None = None
    logprobs: list[Logprob] | None = None
    cached_tokens: int | None = None  # prompt tokens that came from the prefix cache
    # On a leg's first burst, if it asks. The prompt's first token has none, and is left out.
    prompt_logprobs: list[Logprob] | None = None


@dataclass(frozen=True, slots=True)
class Description:
    """What an engine says that it serves, and what it supports."""

    model: str | None = None
    context_length: int | None = None
    grammar: bool = True  # if not, it ignores `Leg.grammar`
    # The fields of `Sampling` that it cannot honour, and `structured_outputs` if it has no grammar.
    # Each has the engine's name, as a client is to be told it.
    unsupported: Mapping[str, str] = field(default_factory=dict)
    loras: frozenset[str] = frozenset()  # the names of its LoRA adapters
    pictures: int = 0  # the most that it takes in one prompt, if its model can see
    picture_tag: str = ""  # text that the engine would mistake for one more picture
    ranks: int = 1  # data-parallel copies of the model behind its URL, each with its own cache


class Engine(Protocol):
    async def describe(self) -> Description:
        """Ask the engine about itself. Raises `EngineError` if it does not answer."""

    async def healthy(self) -> bool:
        """Whether the engine answers now."""

    def generate(self, leg: Leg) -> AsyncGenerator[list[Burst], None]:
        """Run one leg, yielding all the bursts that are waiting each time, never none.

        It ends after a burst with a finish, or raises `EngineError`. Closing it stops generation.
        """

    async def aclose(self) -> None:
        """Release connections and processes."""


class Codec(Protocol):
    """The little that an adapter needs of the gateway's vocabulary."""

    def __len__(self) -> int:
        """One more than the highest id."""

    def piece(self, token: int, /) -> bytes:
        """The bytes of one token."""

    def encode_text(self, text: str, /) -> Sequence[int]:
        """The tokens of plain text, with no marker among them."""
