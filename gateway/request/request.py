"""What a request asks for, whatever its API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field

from gateway import limits
from gateway.errors import RequestError
from parsers.caches import salted
from parsers.chat.tools import check_names, check_schemas
from parsers.conversation import Conversation, Message, Requirements
from parsers.json_text import json_bytes


class Policy(BaseModel, extra="forbid"):
    """A request's `"burstgate"` object. What it leaves out comes from the flags."""

    recover: int | None = Field(default=None, ge=0, le=limits.RECOVERIES)
    tool_deltas: Literal["held", "eager"] | None = None
    on_truncation: Literal["error", "length"] | None = None
    invalid_calls: Literal["rewrite", "error", "forward"] | None = None
    report: bool | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    """Prompts to be continued as they stand, with no template and no parsing."""

    prompts: Sequence[str | list[int]]
    add_special_tokens: bool = True  # those that the tokenizer puts around a text, such as BOS
    skip_special_tokens: bool = True  # leave them out of the output's text
    truncate_to: int | None = None  # tokens of each prompt; -1 is as many as fit
    truncation_side: Literal["left", "right"] = "left"
    echo: bool = False
    only_echo: bool = False  # the client asks for no new token


@dataclass(frozen=True, slots=True)
class TurnRequest:
    conversation: Conversation
    requirements: Requirements
    stream: bool = False
    sampling: Mapping[str, Any] = field(default_factory=dict)  # some fields of `Sampling`
    max_tokens: int | None = None
    thinking_budget: int | None = None
    stop: Sequence[str] = ()
    choices: int = 1
    truncates: bool = False  # the oldest messages are dropped if the prompt is too long
    question: Message | None = None  # the user's newest message, which truncation never drops
    constraint: str | None = None  # the name of the vLLM field that constrains the answer, if any
    policy: Policy = field(default_factory=Policy)
    parses_arguments: bool = False  # the client parses streamed arguments, and crashes on bad JSON
    hides_reasoning: bool = False  # the client has asked not to be shown the reasoning
    probe: bool = False  # a tape says that the request was a health check or a load test
    completion: Completion | None = None  # for /v1/completions, whose conversation is empty

    @property
    def cache_salt(self) -> str | None:
        """Requests with different salts share no cache, here or in the engine."""
        return self.sampling.get("cache_salt")


def check_request(request: TurnRequest, *, strict: bool = False) -> None:
    """Every declared tool is checked, since the prompt lists those that cannot be called too."""
    tools = request.conversation.tools
    if len(tools) > limits.TOOLS:
        raise RequestError(f"There are more than {limits.TOOLS} tools.", "tools")
    if len(json_bytes(tools)) > limits.ALL_SCHEMAS_BYTES:
        raise RequestError(f"The tools take more than {limits.ALL_SCHEMAS_BYTES:,} bytes.", "tools")
    check_names(tools, request.requirements)
    with salted(request.cache_salt):
        check_schemas(tools, request.requirements, strict)
