"""The routes that only tokenise, and ask nothing of an engine."""

from typing import Any

from pydantic import Field

from gateway import limits
from gateway.apis import chat, messages, responses
from gateway.apis.completions.request import TokenId
from gateway.apis.responses.request import Recalled
from gateway.models.registry import ServedModel
from gateway.request.request import check_request
from parsers.chat.fields import Wire, refusal, validated
from parsers.prompts import PromptTooLong


class _Tokenize(Wire):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class _Detokenize(Wire):
    tokens: list[TokenId] = Field(max_length=limits.TEXT_TOKENS, fail_fast=True)


def count_tokens(body: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    request = messages.read_count(body, model.backend.settings)
    check_request(request)
    return {"input_tokens": model.backend.count_tokens(request)}


def input_tokens(
    body: dict[str, Any], model: ServedModel, recalled: Recalled | None
) -> dict[str, Any]:
    request = responses.read_count(body, model.backend.settings, recalled)
    check_request(request)
    return {"object": "response.input_tokens", "input_tokens": model.backend.count_tokens(request)}


def tokenize(body: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    """The tokens of `prompt`, or of the prompt that Chat Completions writes for `messages`."""
    fields, backend = validated(_Tokenize, body), model.backend
    tokenizer = backend.tokenizer
    if (fields.prompt is None) == (body.get("messages") is None):
        raise refusal("prompt", "give either this or messages")
    if fields.prompt is None:
        asked = {name: value for name, value in body.items() if name != "return_token_strs"}
        request, _ = chat.read(asked, model.name, backend.settings)
        check_request(request)
        tokens = list(backend.tokenize(request))
    else:
        try:
            special = fields.add_special_tokens is not False
            tokens = tokenizer.encode(fields.prompt, special, limits.TEXT_TOKENS)
        except PromptTooLong:
            raise refusal("prompt", f"it has more than {limits.TEXT_TOKENS:,} tokens") from None
    return {
        "count": len(tokens),
        "max_model_len": backend.context_length,
        "tokens": tokens,
        "token_strs": tokenizer.names(tokens) if fields.return_token_strs else None,
    }


def detokenize(body: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    tokens, tokenizer = validated(_Detokenize, body).tokens, model.backend.tokenizer
    tokenizer.check(tokens, "tokens")
    return {"prompt": tokenizer.decode(tokens)}
