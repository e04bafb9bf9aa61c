"""Everything that a turn needs, settled before its first leg."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from engine_adapter.protocol import Engine, Grammar, Image, Sampling, expanded_length
from gateway.turn.legs import LegRecord
from gateway.turn.plain import Parser, Plain, PlainParser
from parsers import StreamParser, Vocabulary
from parsers.conversation import Tool
from parsers.description import FormatDescription
from parsers.position import Position
from parsers.turn.verdict import Rules


@dataclass(frozen=True, slots=True)
class Plan:
    engine: Engine
    format: FormatDescription
    vocabulary: Vocabulary
    tools: Sequence[Tool]
    prompt: Sequence[int]
    position: Position  # where the prompt leaves the model
    stop_tokens: Sequence[int]
    sampling: Sampling
    max_tokens: int
    rules: Rules
    images: Sequence[Image] = ()
    # For each token that a later leg's prompt cannot repeat, such as an image's, its replacement.
    stand_ins: Mapping[int, int] = field(default_factory=dict)
    prefill: str = ""  # the start of the reasoning or of the answer, which the prompt ends in
    stop: Sequence[str] = ()
    stream: bool = False
    eager: bool = False
    reports: bool = False  # the client has asked what the gateway did to the turn
    past_calls: bool = False  # no tools are declared, but the prompt shows calls
    grammar: Grammar | None = None  # the first leg's grammar
    grammar_param: str = "tools"  # the field that is at fault if an engine refuses it
    recoveries: int = 0
    rewrites: bool = False  # a call that cannot be read is written again, even with no recoveries
    quoted_stops: int = 0  # how often the turn may go on after a stop token which it quotes
    failovers: int = 0
    thinking_budget: int | None = None
    loop_tokens: int = 0  # the shortest repetition that counts as a loop, or 0 to look for none
    # A tape's later legs, which a replay plays as part of its first.
    taped_legs: Sequence[LegRecord] = ()
    model: str = ""  # the model's name in the reply
    lora: str | None = None
    engine_kind: str = ""
    plain: Plain | None = None  # set for a completion, in which no format is read

    @property
    def prompt_tokens(self) -> int:
        return expanded_length(self.prompt, self.images)

    @property
    def read_as(self) -> str:
        return "plain" if self.plain else self.format.name

    def prompt_with(self, written: Sequence[int]) -> Sequence[int]:
        """The prompt of a leg that goes on after these tokens."""
        if not written:
            return self.prompt
        return [*self.prompt, *map(self.stand_ins.get, written, written)]

    def sampling_after(self, written: int) -> Sampling:
        """A later leg's sampling. An engine counts `min_tokens` from the start of its own leg."""
        if not self.sampling.min_tokens:
            return self.sampling
        least = min(self.sampling.min_tokens, self.max_tokens)
        return replace(self.sampling, min_tokens=max(least - written, 0))

    def parser(self) -> Parser:
        if self.plain is not None:
            stops = () if self.sampling.ignore_eos else self.stop_tokens
            return PlainParser(self.vocabulary, stops, self.plain)
        requirements = self.rules.requirements
        return StreamParser(
            self.format,
            self.vocabulary,
            tools=self.tools,
            in_reasoning=self.position is Position.REASONING,
            json_answer=requirements.answer_schema is not None,
            past_calls=self.past_calls,
            bare_calls=requirements.takes_bare_calls,
            prefill=self.prefill,
            stop_tokens=self.stop_tokens,
            ignore_eos=self.sampling.ignore_eos,
        )
