"""From a request to a plan. Live, replayed and parsed turns all come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from engine_adapter.errors import not_supported
from engine_adapter.protocol import Engine, Grammar, Image, Sampling
from gateway import limits
from gateway.errors import RequestError
from gateway.request.request import TurnRequest
from gateway.settings import Settings
from gateway.turn.grammar_state import leg_grammar
from gateway.turn.plan import Plan
from parsers import Vocabulary
from parsers.caches import salted
from parsers.description import FormatDescription
from parsers.position import Position
from parsers.prompts import Begun
from parsers.turn.verdict import Rules, checks_schemas

QUOTED_STOPS = 4  # the most times that one turn goes on after a stop token which it quotes

_RECOVER = " With --recover 1 the gateway continues such a turn to an answer."
_IN_VAIN = " Recovery was on, and did not save the turn."
_AS_LENGTH = " With --on-truncation length it is a plain length finish, as evals expect."

_NEUTRAL = Sampling()


@dataclass(frozen=True, slots=True)
class Source:
    """Where a turn's tokens come from: a model that has been given its prompt, or a tape."""

    engine: Engine
    unsupported: Mapping[str, str]  # the fields that an engine lacks, each with that engine's name
    format: FormatDescription
    vocabulary: Vocabulary
    stop_tokens: Sequence[int]
    sampling: Sampling  # defaults for what the request leaves out
    prompt: Sequence[int]
    position: Position
    room: int  # the most tokens that can follow the prompt
    images: Sequence[Image] = ()
    begun: Begun = field(default_factory=Begun)
    steerable: bool = True  # False for a tape, which takes no grammar and no second leg
    past_calls: bool = False  # set from a tape's header, since a tape has no messages


def plan_turn(request: TurnRequest, source: Source, settings: Settings) -> Plan:
    """The request has passed `check_request`. Building a grammar can take a while."""
    _refuse_unsupported(request, source.unsupported)
    sampling = _sampling(request, source.sampling, source.stop_tokens)
    if source.steerable:
        _check_tokens(sampling, len(source.vocabulary))
    if (
        request.requirements.relies_on_engine
        and {*sampling.stop_token_ids} - source.vocabulary.controls
    ):
        message = "stop_token_ids: an ordinary token could end the answer within its grammar."
        raise RequestError(message, "stop_token_ids")
    answered = "" if source.position is Position.REASONING else source.begun.text
    rules = replace(_rules(request, sampling, settings), prefill=answered, format=source.format)
    plan = Plan(
        engine=source.engine,
        format=source.format,
        vocabulary=source.vocabulary,
        tools=request.conversation.tools,
        prompt=source.prompt,
        images=source.images,
        prefill=source.begun.text,
        position=source.position,
        stop_tokens=(*source.stop_tokens, *sampling.stop_token_ids),
        sampling=sampling,
        max_tokens=min(request.max_tokens or source.room, source.room),
        rules=rules,
        stop=request.stop,
        stream=request.stream,
        eager=_is_eager(request, rules, settings),
        reports=bool(request.policy.report),
        past_calls=source.past_calls or request.conversation.has_calls_but_no_tools,
    )
    if not source.steerable:
        return plan
    with salted(request.cache_salt):
        grammar = _grammar(rules, source) if _needs_grammar(rules) else None
    answer_param = "response_format" if rules.requirements.binds_answer else "tools"
    recoveries, budget = request.policy.recover, request.thinking_budget
    if rules.probe:
        recoveries = 0
    elif recoveries is None:
        recoveries = settings.recover
    invalid_calls = request.policy.invalid_calls or settings.invalid_calls
    return replace(
        plan,
        rules=with_recovery(rules) if recoveries else rules,
        grammar=grammar,
        grammar_param=request.constraint or answer_param,
        recoveries=recoveries,
        rewrites=invalid_calls == "rewrite" and not rules.probe,
        quoted_stops=0 if rules.probe or rules.requirements.binds_answer else QUOTED_STOPS,
        failovers=limits.FAILOVERS,
        thinking_budget=settings.thinking_budget if budget is None else budget,
        loop_tokens=0 if sampling.ignore_eos else settings.loop_tokens,
    )


def with_recovery(rules: Rules) -> Rules:
    """The rules of a turn for which recovery is on, so that no error advises turning it on."""
    return replace(rules, recovery_advice=_IN_VAIN)


def _grammar(rules: Rules, source: Source) -> Grammar:
    requirements, written = rules.requirements, source.begun.tokens
    if not (written and requirements.binds_answer):
        return leg_grammar(source.format, source.vocabulary, requirements, source.position)
    # A grammar cannot start in mid-answer, so this one starts at the prefill, within the prompt.
    whole = leg_grammar(source.format, source.vocabulary, requirements, Position.ANSWER)
    return replace(whole, already_written=written)


def _rules(request: TurnRequest, sampling: Sampling, settings: Settings) -> Rules:
    requirements, policy = request.requirements, request.policy
    return Rules(
        replace(requirements, strict=requirements.strict or settings.strict_tools),
        policy.on_truncation or settings.on_truncation,
        "forward" if (policy.invalid_calls or settings.invalid_calls) == "forward" else "error",
        probe=sampling.ignore_eos or _is_probe(request),
        barred=requirements.barred(request.conversation.tools),
        recovery_advice=_RECOVER,
        length_advice=_AS_LENGTH,
    )


def _is_probe(request: TurnRequest) -> bool:
    """Whether the client means to reach its own token limit, and so wants no error for that."""
    # Proxies check a model's health with a few tokens, and take any error for its death.
    most = 1 if request.stream or request.conversation.tools else limits.PROBE_TOKENS
    return request.probe or (request.max_tokens is not None and request.max_tokens <= most)


def _is_eager(request: TurnRequest, rules: Rules, settings: Settings) -> bool:
    if request.parses_arguments and rules.invalid_calls == "forward":
        return False
    return request.stream and (request.policy.tool_deltas or settings.tool_deltas) == "eager"


def _needs_grammar(rules: Rules) -> bool:
    requirements = rules.requirements
    limits_calls = requirements.choice != "auto" or not requirements.parallel
    return checks_schemas(requirements) or bool(
        rules.barred or (requirements.tools and limits_calls)
    )


def _refuse_unsupported(request: TurnRequest, unsupported: Mapping[str, str]) -> None:
    for name, value in request.sampling.items():
        if name in unsupported and value != getattr(_NEUTRAL, name):
            raise RequestError(not_supported(name, unsupported[name]), name)
    if request.constraint and (engine := unsupported.get("structured_outputs")):
        raise RequestError(not_supported(request.constraint, engine), request.constraint)


def _sampling(request: TurnRequest, defaults: Sampling, stops: Sequence[int]) -> Sampling:
    """`stops` are the tokens that end a turn whatever the request says."""
    sampling = replace(defaults, **request.sampling)
    if sampling.ignore_eos and sampling.stop_token_ids:
        raise RequestError("stop_token_ids cannot be used with ignore_eos.", "stop_token_ids")
    if request.max_tokens and sampling.min_tokens > request.max_tokens:
        raise RequestError("min_tokens is above the request's token limit.", "min_tokens")
    return replace(sampling, stop_token_ids=tuple(sorted({*sampling.stop_token_ids} - {*stops})))


def _check_tokens(sampling: Sampling, vocabulary_size: int) -> None:
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        if any(token >= vocabulary_size for token in getattr(sampling, name)):
            raise RequestError(f"{name} names a token outside the vocabulary.", name)
