"""The fields of a request that its dialect does not read.

One that would change the reply is refused by name. One that is known to change nothing is passed
over. So is one that nobody knows, but its name is logged once.
docs/guides/vllm.md lists the first two.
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

# Each with the value, beside null and an empty one, that asks for nothing.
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
        # How vLLM goes about its work, which is the gateway's here.
        *("skip_special_tokens", "spaces_between_special_tokens"),
        *("stream_interval", "guided_decoding_backend"),
        # Labels and hints.
        *("user", "session_id", "metadata", "store", "service_tier", "prediction"),
        *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "cache_control"),
    }
)

_MOST_LOGGED = 256  # names, so that a client can fill neither the log nor the memory
_logged = set[str]()
_lock = threading.Lock()


def review(body: Mapping[str, Any], read: Collection[str]) -> None:
    """Raises `RequestError`. `read` has the names that the dialect looks at."""
    for name, value in body.items():
        if name in read or name in WITHOUT_EFFECT or name == "model":
            continue
        if name == "best_of" and "n" in read and value == body.get("n"):
            continue  # every reply is sent, so none is chosen
        if name not in REFUSED:
            _log_once(name[:80])
        elif value not in (None, "", [], {}) and value != REFUSED[name][0]:
            raise RequestError(f"{name} is not supported: {REFUSED[name][1]}.", name)


def _log_once(name: str) -> None:
    with _lock:
        if name in _logged or len(_logged) >= _MOST_LOGGED:
            return
        _logged.add(name)
    log.warning("A request has the unknown field %r, which is ignored.", name)
