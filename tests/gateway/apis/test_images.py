"""Images in every API, for a model that can see and for one that cannot."""

import httpx
import pytest

from tests.gateway.apis.manual import block
from tests.gateway.apis.wire import post, prompt, refused, says, writes
from tests.support.checkpoints import vocabulary
from tests.support.images import (
    BLUE,
    GREEN,
    PLACEHOLDER,
    RED,
    data_url,
    drawn,
    history,
    looked,
    parts,
    seeing,
    user,
)
from tests.support.nursery import Forked
from tests.support.service import wait_until

XML, CHAT = "qwen3_xml", "chat/completions"
ROUTES = [CHAT, "responses", "messages"]
BROKEN = data_url(drawn()[:-40])
NOTE = "[An image was here, but you cannot be shown it: "
ANSWER = {"role": "assistant", "content": "I see."}


@pytest.fixture(scope="module")
def tapes(tmp_path_factory):
    return tmp_path_factory.mktemp("tapes")


@pytest.fixture(scope="module")
def sighted(scripted, tapes):
    flags = ["--engine", f"vllm={scripted.url}", "--record", tapes, "--record-prompts"]
    with Forked("serve", seeing(XML), *flags) as service:
        yield service


def sent(request):
    return [part["url"] for part in request.get("content_parts", ())]


def ask(service, engine, route, *messages, format=XML):
    engine.play(says("Hm.", "Fine.", format=format))
    response = post(service, route, **history(route, *messages))
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("route", ROUTES)
def test_images_from_users_and_tools_reach_the_engine_and_are_counted(sighted, scripted, route):
    messages = [user(route, "Is it", RED, "or not?"), *looked(route, ["Loaded.", GREEN], [BLUE])]
    usage = ask(sighted, scripted, route, *messages)["usage"]
    text, [request] = prompt(scripted, XML), scripted.requests
    assert f"Is it{PLACEHOLDER}or not?" in text and f"Loaded.{PLACEHOLDER}\n" in text
    assert sent(request) == [RED, GREEN, BLUE] and text.count(PLACEHOLDER) == 3
    tokens = len(request["prompt"]) + 3 * 79
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == tokens
    assert request["max_tokens"] == (4096 if route == "messages" else 32768 - tokens)
    if route == CHAT:
        listed = sighted.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
        placeholder = vocabulary(XML).markers["<|image_pad|>"]
        assert (len(listed), listed.count(placeholder)) == (tokens, 3 * 80)
    if route == "messages":
        counted = post(sighted, "messages/count_tokens", messages=messages)
        assert counted.json() == {"input_tokens": tokens}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("url", "why"), [(BROKEN, "cut short"), ("link", "no link or file")], ids=["broken", "link"]
)
def test_a_bad_image_is_a_400_when_it_is_sent_and_a_note_ever_after(
    sighted, scripted, route, url, why
):
    bad = user(route, "See.", url.replace("link", f"{scripted.url}/image.png"))
    scripted.play(says("Hm.", "Fine."))
    reminder = {"role": "system", "content": "Be brief."}
    error = refused(sighted, route, **history(route, bad, reminder))
    assert error["param"].endswith("[0].content[1]") and why in error["message"]
    assert scripted.requests == []
    ask(sighted, scripted, route, bad, user(route, "Then this.", BLUE))
    assert f"See.\n{NOTE}" in prompt(scripted, XML) and why in prompt(scripted, XML)
    assert sent(scripted.requests[0]) == [BLUE] and scripted.url not in prompt(scripted, XML)


@pytest.mark.parametrize("route", ROUTES)
def test_no_image_ends_a_conversation_with_a_blind_model(qwen, scripted, route):
    loop = [user(route, "Go."), *looked(route, ["Loaded.", RED, "Done."])]
    for messages in [
        loop,
        [*loop, ANSWER, user(route, "And?")],
        [user(route, RED), *looked(route, ["Loaded."])],
        [user(route, "Go."), *looked(route, ["Attached."]), user(route, RED)],  # as in Chat
        [{"role": "system", "content": parts(route, RED)}, user(route, "Go.")],
        [user(route, "Go."), ANSWER | {"content": parts(route, RED)}, user(route, "And?")],
    ]:
        ask(qwen, scripted, route, *messages, format="qwen3")
        assert prompt(scripted).count(NOTE) == 1 and sent(scripted.requests[0]) == []
        assert "<|image_pad|>" not in prompt(scripted) and RED[30:60] not in prompt(scripted)
    error = refused(qwen, route, **history(route, *loop, ANSWER, user(route, RED)))
    assert "without vision" in error["message"]


@pytest.mark.parametrize(
    ("route", "part"),
    [
        (CHAT, {"type": "file", "file": {"file_data": "data:application/pdf;base64,AA=="}}),
        ("responses", {"type": "input_file", "file_id": "file_1"}),
        ("messages", {"type": "document", "source": {"type": "base64", "data": "AA=="}}),
    ],
)
def test_nor_does_a_pdf(sighted, scripted, route, part):
    pdf = {"role": "user", "content": [part]}
    assert "only text and images" in refused(sighted, route, **history(route, pdf))["message"]
    ask(sighted, scripted, route, user(route, "Go."), *looked(route, ["Read."]), pdf)
    assert "[A file was here" in prompt(scripted, XML)


def test_an_image_keeps_its_place_in_a_failed_result_and_in_a_document(sighted, scripted):
    turn, results = looked("messages", ["No such button.", RED])
    results["content"][0]["is_error"] = True
    source = {"type": "content", "content": parts("messages", "Figure one", BLUE)}
    question = {"role": "user", "content": [{"type": "document", "title": "T", "source": source}]}
    ask(sighted, scripted, "messages", question, turn, results)
    text = prompt(scripted, XML)
    assert f"T\nFigure one{PLACEHOLDER}" in text and f"Error: No such button.{PLACEHOLDER}" in text


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (says("It is dark.", format=XML), {"burstgate": {"recover": 1}}),
        (says("It is dark and deep.", "No.", format=XML), {"thinking_token_budget": 3}),
        (writes("It is<|image_pad|><|video_pad|>", format=XML, end="drop"), {}),
    ],
    ids=["recovery", "budget", "failover"],
)
def test_every_leg_of_a_turn_has_the_images(sighted, scripted, first, options):
    rest = "</think>\n\n" * (not options) + "Red.<|im_end|>"
    scripted.play(first, writes(rest, format=XML))
    assert sighted.chat([user(CHAT, RED, BLUE)], **options).content == "Red."
    one, two = scripted.requests
    assert sent(one) == sent(two) == [RED, BLUE]
    assert two["prompt"][: len(one["prompt"])] == one["prompt"] != two["prompt"]
    assert prompt(scripted, XML).count("_pad|>") == 2


def test_images_that_overflow_the_context_tell_the_agent_to_compact(sighted):
    large = data_url(drawn(0, (4096, 4096), mode="1"))
    error = refused(sighted, CHAT, messages=[user(CHAT, "Go."), *looked(CHAT, [large, large])])
    assert error["code"] == "context_length_exceeded"


def test_the_manuals_example_shows_its_image(sighted, scripted, tmp_path, monkeypatch, capsys):
    (tmp_path / "screenshot.png").write_bytes(drawn())
    monkeypatch.chdir(tmp_path)
    scripted.play(says("Hm.", "It is red.", format=XML))
    exec(block("reference/api.md", "Images", "python", sighted), {})
    assert capsys.readouterr().out == "It is red.\n" and sent(scripted.requests[0]) == [RED]


def test_nothing_of_an_image_is_in_the_log_or_on_a_tape(sighted, scripted, tapes):
    link = "https://example.invalid/private.png"
    body = {"messages": [user(CHAT, "Go."), *looked(CHAT, [RED, BROKEN, link])]}
    scripted.play(says("Nothing to say.", format=XML))
    headers = httpx.Headers({"x-request-id": "with-images"})
    assert sighted.http.post(f"/v1/{CHAT}", json=body, headers=headers).status_code == 502

    def taped():
        texts = [path.read_text() for path in tapes.glob("*.jsonl")]
        return next((text for text in texts if "with-images" in text), None)

    kept = wait_until(taped) + wait_until(lambda: "with-images" in sighted.log() and sighted.log())
    assert str(vocabulary(XML).markers["<|image_pad|>"]) in kept
    assert [each for each in (RED[22:60], ";base64", "private.png") if each in kept] == []
    assert kept.count("a note in place of an image: it is damaged") == 1
