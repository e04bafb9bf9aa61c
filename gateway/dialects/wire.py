"""What the dialects' requests and frames have in common."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gateway import limits
from gateway.errors import RequestError
from gateway.order import Policy
from parsers.conversation import Conversation, Message, Tool

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TokenCount: TypeAlias = Annotated[int, Field(ge=1)]

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def _joined(content: object) -> object:
    if content is None:
        return ""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        if isinstance(part, dict):
            kind = str(part.get("type", "text"))
            if kind not in _TEXT_KEYS:
                raise ValueError(f"only text is supported, and this has a {kind[:40]!r} part")
            part = part.get(_TEXT_KEYS[kind])
        if not isinstance(part, str):
            raise ValueError("a text part has no text")
        texts.append(part)
    return "\n".join(texts)


Text: TypeAlias = Annotated[str, BeforeValidator(_joined)]
"""A string, null, or a list of text parts, as one string."""

Stops: TypeAlias = Annotated[
    list[Annotated[str, Field(max_length=limits.STOP_STRING)]],
    Field(max_length=limits.STOP_STRINGS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop or []),
]


class Wire(BaseModel):
    """Unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)


class SharedFields(Wire):
    """The fields that every dialect takes, whether or not its own API has them."""

    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0, le=100)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 63)
    ignore_eos: bool | None = None
    thinking_token_budget: int | None = Field(default=None, ge=0)
    chat_template_kwargs: dict[str, Any] | None = None
    burstgate: Policy | None = None

    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that the request sets."""
        chosen = {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        if chosen.get("top_k") == -1:
            chosen["top_k"] = 0
        if chosen.get("top_p") == 0:  # OpenAI takes it as greedy, and engines refuse it
            chosen |= {"top_p": 1.0, "temperature": 0.0}
        return chosen

    def conversation(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        *,
        effort: Effort | None = None,
        thinking: bool | None = None,
        answer_schema: Mapping[str, Any] | None = None,
    ) -> Conversation:
        """`thinking` is the dialect's own switch, which `chat_template_kwargs` overrides."""
        options = dict(self.chat_template_kwargs or {})
        for name in ("thinking", "enable_thinking"):
            if (switch := options.pop(name, None)) is None:
                continue
            if not isinstance(switch, bool):
                param = f"chat_template_kwargs.{name}"
                raise RequestError(f"{param}: must be true or false.", param)
            thinking = switch
        if effort == "none":
            thinking, effort = False, None
        return Conversation(messages, tools, thinking, effort, answer_schema, options)


_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_Model = TypeVar("_Model", bound=BaseModel)


def validated(model: type[_Model], value: object, *at: str | int) -> _Model:
    """`value` as a `model`, or a `RequestError` that names the field. `at` is where it stands."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        steps = (f"[{s}]" if isinstance(s, int) else f".{s[:80]}" for s in (*at, *first["loc"]))
        param = "".join(steps).removeprefix(".")
        message = first["msg"].removeprefix("Value error, ")
        raise RequestError(f"{param}: {message}.", param) from None


def dumps(value: object) -> bytes:
    """JSON that stays on one line even for readers that split at Unicode's line separators."""
    data = orjson.dumps(value)
    if data.isascii():
        return data
    return (
        data.replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
        .replace(b"\xc2\x85", b"\\u0085")
    )


def frame(data: object, event: str | None = None) -> bytes:
    name = b"" if event is None else b"event: %b\n" % event.encode()
    return b"%bdata: %b\n\n" % (name, dumps(data))
