"""What a Chat reply and a model's card say in their `burstgate` objects."""

import pytest

from tests.gateway.apis.wire import says
from tests.support.checkpoints import vocabulary
from tests.support.scripted import Script
from tests.support.service import events
from tests.support.turns import TOOLS, stops_in_reasoning

encode = vocabulary("qwen3").encode
SILENT = Script(stops_in_reasoning("qwen3", "Hm."))
SLIPPED = (
    '<tool_call>\n{"name": "Get_Weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
)


@pytest.mark.parametrize("stream", [False, True])
def test_a_report_names_the_legs_and_the_repairs(qwen, scripted, stream):
    scripted.play(SILENT, Script(encode(SLIPPED)))
    response = qwen.post(stream=stream, tools=TOOLS, burstgate={"recover": 1, "report": True})
    body = events(response)[-3] if stream else response.json()
    report = body["choices"][0]["burstgate"]
    assert report["legs"] == ["start", "recovery"] and len(report["repairs"]) == 1


def test_a_stream_that_fails_has_its_report_before_the_error(qwen, scripted):
    scripted.play(SILENT, Script(encode("<|im_end|>")))
    *_, report, error, _ = events(qwen.post(stream=True, burstgate={"recover": 1, "report": True}))
    assert report["choices"][0]["burstgate"] == {"legs": ["start", "recovery"], "repairs": []}
    assert error["error"]["code"] == "reasoning_without_output"


def test_there_is_no_report_unless_it_is_asked_for(qwen, scripted):
    scripted.play(says("Hm.", "Fine."))
    assert '"burstgate"' not in qwen.post(stream=True).text + qwen.post().text


def test_a_card_says_that_a_model_is_live_and_blind(qwen):
    [card] = qwen.http.get("/v1/models").json()["data"]
    assert card["burstgate"] == {"pictures": 0, "replay": False}
