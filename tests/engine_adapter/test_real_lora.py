"""LoRA adapters, completions and tokens through the gateway, beside a real vLLM's own answers."""

import json

import httpx
import pytest

from gateway.apis import other_fields
from gateway.apis.completions.request import REFUSED, CompletionRequest
from tests.engine_adapter import models, servers
from tests.engine_adapter.gateways import gateway_for

pytestmark = pytest.mark.engines

RANK = 8
CHAT = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 12}
TEXT = "The capital of Norway is Oslo, and 🦦 is"


def write_lora(folder, seed):
    """Random, and strong enough to change what the model says."""
    import torch
    from safetensors.torch import save_file

    config = json.loads((models.small() / "config.json").read_text())
    width, chance = config["hidden_size"], torch.Generator().manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": 0.1
        * torch.randn(shape, generator=chance)
        for layer in range(config["num_hidden_layers"])
        for side, shape in (("A", (RANK, width)), ("B", (width, RANK)))
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    about = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(about))
    return folder


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Clients of vLLM itself, and of the gateway in front of it."""
    lora = write_lora(tmp_path_factory.mktemp("loras") / "tuned", 0)
    flags = ["--enable-scale-out", "--max-model-len", 256, "--served-model-name", "base"]
    flags += ["--enable-lora", "--max-lora-rank", RANK, "--lora-modules", f"tuned={lora}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        headers = {"authorization": f"Bearer {servers.KEY}"}
        with (
            servers.vllm(models.small(), *flags) as server,
            gateway_for(server, models.small(), None, "--served-model-name", "base") as service,
            httpx.Client(
                base_url=server.url, headers=headers, timeout=120, trust_env=False
            ) as vllm,
        ):
            yield vllm, service.http


def answers(both, path, **body):
    body = {"model": "base", "temperature": 0, **body}
    return [client.post(path, json=body).raise_for_status().json() for client in both]


def said(both, model):
    """By both, which have to agree."""
    theirs, ours = answers(both, "/v1/chat/completions", model=model, **CHAT)
    text = ours["choices"][0]["message"]["content"]
    assert (ours["model"], text.strip()) == (
        model,
        theirs["choices"][0]["message"]["content"].strip(),
    )
    return text


def test_an_adapter_answers_as_it_does_on_vllm_and_not_as_its_base(both):
    assert [card["id"] for card in both[1].get("/v1/models").json()["data"]] == ["base", "tuned"]
    assert said(both, "tuned") != said(both, "base")


def test_an_adapter_can_be_loaded_and_unloaded_while_both_run(both, tmp_path):
    vllm, gateway = both
    late = {"lora_name": "late", "lora_path": str(write_lora(tmp_path / "late", 1))}
    vllm.post("/v1/load_lora_adapter", json=late).raise_for_status()
    at_once = gateway.post("/v1/chat/completions", json={"model": "late", **CHAT}).json()
    assert at_once["model"] == "late"
    assert len({said(both, model) for model in ("late", "tuned", "base")}) == 3
    vllm.post("/v1/unload_lora_adapter", json=late).raise_for_status()
    first, second = (
        gateway.post("/v1/chat/completions", json={"model": "late", **CHAT}) for _ in "12"
    )
    assert first.status_code in (404, 503) and second.status_code in (404, 503)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": TEXT, "max_tokens": 5},
        {"prompt": TEXT, "model": "tuned", "max_tokens": 5, "logprobs": 0},
        {"prompt": "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n", "logprobs": 2},
        {"prompt": ["one two three", "a, b, c,"], "stop": [" five", "e,"]},
        {"prompt": "one two three", "stop": " five", "include_stop_str_in_output": True},
        {"prompt": TEXT, "truncate_prompt_tokens": 3, "max_tokens": 4},
        {"prompt": [[504, 3575, 282], [504]], "echo": True, "logprobs": 1, "max_tokens": 1},
        {"prompt": "High tide is", "model": "tuned", "echo": True, "logprobs": 3, "max_tokens": 0},
    ],
    ids=["text", "lora", "markers", "batch", "with-stop", "cut", "lm-eval", "only-scored"],
)
def test_a_completion_is_vllms_own(both, fields):
    """None ends within a character. There vLLM drops the whole token, and we only that part."""
    theirs, ours = answers(both, "/v1/completions", **fields)
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
    for mine, its in zip(ours["choices"], theirs["choices"], strict=True):
        for name in ("index", "text", "finish_reason", "stop_reason"):
            assert mine[name] == its[name]
        for name, values in (its["logprobs"] or {}).items():
            close = [pytest.approx(value, abs=1e-3) if value else value for value in values]
            assert mine["logprobs"][name] == close


def test_every_field_of_vllms_completions_is_classed_and_its_default_is_taken(both):
    vllm, gateway = both
    fields = vllm.get("/openapi.json").json()["components"]["schemas"]["CompletionRequest"][
        "properties"
    ]
    classed = {"model", *CompletionRequest.model_fields, *REFUSED, *other_fields.REFUSED}
    assert len(fields) > 40 and fields.keys() - classed - other_fields.WITHOUT_EFFECT == set()
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    assert gateway.post("/v1/completions", json=defaults | {"prompt": "a"}).is_success


def test_tokens_are_vllms_own(both):
    for body in ({"prompt": f"<|im_start|>{TEXT}", "return_token_strs": True}, CHAT):
        theirs, ours = answers(both, "/tokenize", **body)
        assert ours == theirs
        theirs, ours = answers(both, "/detokenize", tokens=ours["tokens"])
        assert ours == theirs
