import os
import subprocess
import sys
from pathlib import Path

from gateway.tapes.tape import read_tape
from tests.gateway.conftest import KEY
from tests.support.scripted import Script

ROOT = Path(__file__).parents[1]


def test_the_demo_shows_its_three_turns_with_no_model_and_no_torch(tmp_path):
    for module in ("torch", "transformers", "xgrammar"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('the demo needs the extra')")
    bare = {"PYTHONPATH": str(tmp_path), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    own = {"BURSTGATE_API_KEY": "for-another-gateway", "COLUMNS": "100"}
    result = subprocess.run(
        [sys.executable, "-m", "demo"],
        cwd=ROOT,
        env=os.environ | bare | own,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert (result.returncode, result.stderr) == (0, "")
    call, error, recovered = (
        " ".join(part.partition("───")[0].split())
        for part in result.stdout.split("the OpenAI SDK gets:")[1:]
    )
    called = 'tool_calls[0] get_weather {"city": "Paris"} finish_reason tool_calls'
    assert called in call and called in recovered
    assert "code=reasoning_without_output retryable=True" in error and "finish_reason" not in error
    assert "Leg 2: recovery" in result.stdout


def test_the_recovered_tape_holds_what_the_gateway_does_today(gateway, scripted):
    """A replay starts no leg, so this is what keeps the third scene true."""
    service = gateway("qwen3", "--api-key", KEY)
    tape = read_tape(ROOT / "demo" / "tapes" / "3-recovered.jsonl")
    first, second = ([token for _, burst in leg.bursts for token in burst] for leg in tape.legs)
    scripted.play(Script(first), Script(second))
    client = service.client.with_options(api_key=KEY)
    reply = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Weather?"}],
        tools=tape.header.tools,
        extra_body={"burstgate": {"recover": 1}},
    )
    assert reply.choices[0].finish_reason == tape.verdict
    before, after = (request["prompt"] for request in scripted.requests)
    assert after == [*before, *first[: tape.legs[1].keep], *tape.legs[1].injected]
