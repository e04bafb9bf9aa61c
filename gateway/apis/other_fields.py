"""The fields of a request that its API does not read.

A field that would change the reply is refused by name. A field that is known to change nothing is
ignored. An unknown field is ignored too, and its name is logged once.
docs/guides/vllm.md and docs/reference/api.md list the first two kinds.
"""

import logging
import threading
from collections.abc import Collection, Mapping
from typing import Any

from gateway.errors import RequestError

log = logging.getLogger("burstgate")

_TEMPLATE = "the gateway writes the prompt, with the template that it was started with"
_CONSTRAINT = "use structured_outputs"
_CHAT_ONLY = "only Chat Completions has it"
_ENGINE = "it is not passed on to the engine"

# By name: the field's neutral value, and advice. A neutral, null or empty value is accepted.
REFUSED: dict[str, tuple[object, str]] = {
    "add_special_tokens": (False, _TEMPLATE),
    "chat_template": (None, _TEMPLATE),
    "documents": (None, "put them in a message, or in chat_template_kwargs"),
    "echo": (False, "a reply holds only what is new"),
    "truncate_prompt_tokens": (None, "a prompt is never cut, so shorten the messages"),
    "use_beam_search": (False, "there is no beam search"),
    "best_of": (1, "use n, and choose among the replies"),
    "prompt_logprobs": (None, "the prompt is not scored"),
    "logprob_token_ids": (None, "use top_logprobs"),
    "return_tokens_as_token_ids": (False, "use each logprob's bytes, or return_token_ids"),
    **dict.fromkeys(("media_io_kwargs", "mm_processor_kwargs", "watermarking"), (None, _ENGINE)),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), (None, _ENGINE)),
    **dict.fromkeys(("vllm_xargs", "logits_processors"), (None, _ENGINE)),
    "guided_whitespace_pattern": (None, "the gateway's grammar settles the whitespace"),
    # The last four are SGLang's and llama.cpp's.
    **dict.fromkeys(
        ("structural_tag", "regex", "ebnf", "grammar", "json_schema"), (None, _CONSTRAINT)
    ),
    "previous_input_messages": (None, "send the whole history in input"),
    "enable_response_messages": (False, "a response holds only its output items"),
    "lora_path": (None, "name the adapter in model"),
    **dict.fromkeys(("include_reasoning", "add_generation_prompt"), (True, _CHAT_ONLY)),
    **dict.fromkeys(
        (
            "include_stop_str_in_output",
            "return_token_ids",
            "return_prompt_text",
            "continue_final_message",
        ),
        (False, _CHAT_ONLY),
    ),
}

WITHOUT_EFFECT = frozenset(
    {
        # vLLM reads these only beside a field that is refused, or on another route.
        *("length_penalty", "truncation_side", "routed_experts_prompt_start"),
        *("return_token_offsets", "mm_payload", "return_mm_kwargs"),
        # Options for decoding and streaming, which the gateway does itself.
        *("skip_special_tokens", "spaces_between_special_tokens"),
        *("stream_interval", "guided_decoding_backend"),
        # Labels and hints.
        *("user", "session_id", "metadata", "store", "service_tier", "prediction"),
        *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "cache_control"),
    }
)

_SHORTEN = "the gateway does not compact a history, so shorten it in the client"
# As `REFUSED` and `WITHOUT_EFFECT`, for the fields of OpenAI's and Anthropic's own SDKs.
SDK_REFUSED: dict[str, tuple[object, str]] = {
    "function_call": ("auto", "use tool_choice"),
    "moderation": (None, "no moderation model runs here"),
    "multi_agent": ({"enabled": False}, "no agent runs in the gateway"),
    "container": (None, "no hosted tool runs here"),
    "resumption": ({"type": "disabled"}, "send the partial reply back as a prefill"),
    **dict.fromkeys(("compaction", "context_management"), (None, _SHORTEN)),
}
SDK_WITHOUT_EFFECT = frozenset(
    {
        # Billing, routing and access at the provider.
        *("access_programs", "billing_policy", "fallback_credit_token", "fallbacks", "speed"),
        *("inference_geo", "storage_routing", "user_profile_id", "workspace_id", "betas"),
        # Hints, and options for what does not happen here.
        *("background_options", "diagnostics", "image", "prompt_cache_options", "verbosity"),
        *("server_timeout_minutes", "stream_options", "client_metadata"),
    }
)

# Each group has one setting under the names of different APIs, and the value that asks for nothing.
# A name that is sent to the wrong API is refused, since to ignore it would change the reply.
_SYNONYMS: list[tuple[tuple[str, ...], object]] = [
    (("response_format", "text", "output_config", "output_format"), {"type": "text"}),
    (("max_completion_tokens", "max_output_tokens", "max_tokens"), None),
    (("stop", "stop_sequences"), None),
    (("reasoning_effort", "reasoning", "thinking", "thinking_budget"), None),
    (("instructions", "system"), None),
    (("messages", "input", "prompt"), None),
    (("previous_response_id", "conversation", "thread"), None),
    (("tools", "functions", "web_search_options", "mcp_servers"), None),
    (("modalities",), ["text"]),
    (("background",), False),
    (("top_logprobs", "logprobs"), False),
    (("truncation",), "disabled"),
    (("parallel_tool_calls",), True),
    (("n",), 1),
    *(((name,), None) for name in ("logit_bias", "audio")),
]
_OF_OTHER_APIS = {name: (names, neutral) for names, neutral in _SYNONYMS for name in names}
# Tools that the client would run, but that need a model which was trained for them.
_UNAVAILABLE_TOOLS = ("computer", "browser_toolset", "video_read")

_MOST_LOGGED = 256  # names, so that a client can fill neither the log nor the memory
_logged = set[tuple[str, str]]()
_lock = threading.Lock()


def review(body: Mapping[str, Any], read: Collection[str]) -> None:
    """Refuse or ignore each field that is not in `read`, the names that the API looks at."""
    for name, value in body.items():
        if name in read or name in WITHOUT_EFFECT or name == "model":
            continue
        if name == "best_of" and "n" in read and value == body.get("n"):
            continue  # every reply is sent, so none is chosen
        if name == "prompt_cache_options" and isinstance(value, dict) and value.get("prewarm"):
            param = "prompt_cache_options.prewarm"
            raise RequestError(f"{param} is not supported: set a small token limit instead.", param)
        if refused := REFUSED.get(name) or SDK_REFUSED.get(name) or _of_another_api(name, read):
            if value not in (None, "", [], {}) and value != refused[0]:
                raise RequestError(f"{name} is not supported: {refused[1]}.", name)
        elif name not in SDK_WITHOUT_EFFECT:
            warn_once("A request has the unknown field %r, which is ignored.", name)


def _of_another_api(name: str, read: Collection[str]) -> tuple[object, str] | None:
    if name not in _OF_OTHER_APIS:
        return None
    names, neutral = _OF_OTHER_APIS[name]
    advice = next((f", so use {each}" for each in names if each in read), "")
    return neutral, f"it belongs to another API{advice}"


def skip_tool(kind: str, *at: str | int) -> None:
    """Pass over a hosted tool, as agents declare one whether or not they need it. A tool that the
    client would run is refused instead, unless it stands in the history."""
    if at[0] == "tools" and kind.startswith(_UNAVAILABLE_TOOLS):
        raise RequestError(f"tools: the tool type {kind[:80]!r} is not supported.", "tools")
    warn_once("A request has a tool of the type %r, which does not run here and is skipped.", kind)


def warn_once(message: str, name: str) -> None:
    """`message` has a `%r` for `name`, which comes from a client."""
    with _lock:
        if (message, name[:80]) in _logged or len(_logged) >= _MOST_LOGGED:
            return
        _logged.add((message, name[:80]))
    log.warning(message, name[:80])
