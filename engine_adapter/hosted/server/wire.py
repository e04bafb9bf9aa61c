"""vLLM's `/inference/v1/generate`: what a request may say, and how results are written."""

from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from engine_adapter.protocol import Burst, Logprob, Sampling

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Word = Annotated[str, Field(pattern=r"\S", max_length=1024)]
_SERVER_ERRORS = {500: "InternalServerError", 503: "ServiceUnavailableError"}

# The `protocol.EXTRAS` that this engine has, as listed in /v1/models.
OWN_EXTRAS = ("cache_salt", "priority", "min_tokens", "bad_words")


class Refusal(Exception):
    """An error in the form that the client gets."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = _SERVER_ERRORS.get(status, "BadRequestError")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class _Wire(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


class StructuredOutputs(_Wire):
    structural_tag: str  # required, so that another kind of grammar is never silently ignored
    already_written: StrictInt = Field(default=0, ge=0)  # see `Grammar.already_written`


class SamplingParams(_Wire):
    n: Literal[1] = 1
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=1e6)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    logit_bias: dict[int, float] = {}
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    logprobs: int | None = Field(default=None, ge=0, le=20)
    ignore_eos: bool = False
    stop_token_ids: list[int] = Field(default=[], max_length=256)
    min_tokens: int = Field(default=0, ge=0)
    bad_words: list[_Word] = Field(default=[], max_length=1024)
    structured_outputs: StructuredOutputs | None = None

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={
                token: min(max(bias, -100), 100) for token, bias in self.logit_bias.items()
            },
            seed=self.seed,
            logprobs=self.logprobs,
            ignore_eos=self.ignore_eos,
        )


class _StreamOptions(_Wire):
    include_usage: bool = False


class GenerateRequest(_Wire):
    token_ids: list[StrictInt] = Field(min_length=1, fail_fast=True)
    sampling_params: SamplingParams = SamplingParams()
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    request_id: str | None = Field(default=None, max_length=256)
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)
    priority: int = 0

    def sampling(self) -> Sampling:
        own = self.sampling_params.sampling()
        return replace(own, cache_salt=self.cache_salt, priority=self.priority)


class TokenizeRequest(_Wire):
    prompt: str = Field(max_length=1 << 14)  # only for the gateway's tokenizer check
    add_special_tokens: bool = True


_Request = TypeVar("_Request", bound=_Wire)


def read(kind: type[_Request], body: bytes) -> _Request:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        path = [str(part) for part in first["loc"] if part != "sampling_params"]
        where = ".".join(path) or "the body"
        raise Refusal(f"{where}: {first['msg']}", path[0] if path else None) from None


def read_request(body: bytes, vocabulary_size: int, max_length: int) -> GenerateRequest:
    request = read(GenerateRequest, body)
    if (length := len(request.token_ids)) >= max_length:
        raise Refusal(
            f"The prompt ({length} tokens) and one token of output are "
            f"longer than the maximum model length of {max_length}.",
            "token_ids",
        )
    outputs = request.sampling_params.structured_outputs
    if outputs and outputs.already_written > length:
        raise Refusal(f"already_written is over the prompt's {length} tokens", "structured_outputs")
    for name, tokens in (
        ("token_ids", request.token_ids),
        ("stop_token_ids", request.sampling_params.stop_token_ids),
        ("logit_bias", request.sampling_params.logit_bias),
    ):
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < vocabulary_size:
                raise Refusal(f"Token id {token} is out of vocabulary", name)
    return request


def choice(burst: Burst, eos: frozenset[int]) -> dict[str, Any]:
    by_request = burst.finish == "stop" and burst.tokens[-1] not in eos
    logprobs = burst.logprobs and {"content": [_logprob(entry) for entry in burst.logprobs]}
    return {
        "index": 0,
        "token_ids": burst.tokens,
        "finish_reason": burst.finish,
        "stop_reason": burst.tokens[-1] if by_request else None,
        "logprobs": logprobs,
    }


def usage(prompt: int, completion: int, cached: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _logprob(entry: Logprob) -> dict[str, Any]:
    top = [
        {"token_id": token, "logprob": value, "rank": rank}
        for rank, (token, value) in enumerate(entry.top, 1)
    ]
    return {"token_id": entry.token, "logprob": entry.logprob, "top_logprobs": top}
