"""The failure that the README shows, and what it says that each server makes of it."""

import json
import re
from pathlib import Path

import httpx
import pytest

from tests.engine_adapter import models, servers
from tests.engine_adapter.gateways import asking, gateway_for
from tests.support import tiny
from tests.support.checkpoints import vocabulary
from tests.support.scripted import Script

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
WRITTEN = re.search(r"(?s)```text\n(.*?)\n```", README)[1]
VLLM, GATEWAY, RECOVERED = (
    (int(status), json.loads(f"{{{fields}}}"))
    for status, fields in re.findall(r"(?m)^\| .* \| (\d{3}) \| `(.*)` \|$", README)
)


def check(shown, url, **extra):
    body = {"messages": asking(tiny.RIDDLE), "temperature": 0, "max_tokens": 200, **extra}
    body["chat_template_kwargs"] = {"enable_thinking": True}
    key = {"authorization": f"Bearer {servers.KEY}"}
    response = httpx.post(
        f"{url}/v1/chat/completions", json=body, headers=key, timeout=120, trust_env=False
    )
    if response.is_success:
        [choice] = response.json()["choices"]
        fields = choice | choice["message"]
        assert fields["reasoning"].strip() in WRITTEN and not fields.get("tool_calls")
    else:
        fields = response.json()["error"]
    assert (response.status_code, {name: fields[name] for name in shown[1]}) == shown


def test_the_gateway_replies_as_shown(gateway, scripted):
    url, encode = gateway("qwen3").url, vocabulary("qwen3").encode
    stuck, answer = Script(encode(WRITTEN)), Script(encode(f"{tiny.RIDDLE.answer}<|im_end|>"))
    scripted.play(stuck, stuck, answer)
    check(GATEWAY, url)
    check(RECOVERED, url, burstgate={"recover": 1})


@pytest.mark.engines
def test_one_real_vllm_gives_all_three_replies():
    flags = ("--max-model-len", "2048", "--enable-scale-out", "--reasoning-parser", "qwen3")
    with (
        servers.vllm(models.reasoner(), *flags) as vllm,
        gateway_for(vllm, models.reasoner(), None) as service,
    ):
        check(VLLM, vllm.url)
        check(GATEWAY, service.url)
        check(RECOVERED, service.url, burstgate={"recover": 1})
