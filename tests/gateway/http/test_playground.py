import json
import threading

import pytest

from tests.gateway.conftest import KEY
from tests.support import turns
from tests.support.checkpoints import vocabulary
from tests.support.scripted import Script
from tests.support.service import wait_until

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script>"
SILENT = "Nothing to say."


def says(reasoning, content="", calls=(), **options):
    return Script(turns.turn("qwen3", reasoning, content, calls), **options)


def prompt_of(request):
    return vocabulary("qwen3").decode(request["prompt"])


def send(page, text="Hello"):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def verdict(page):
    return page.locator(".assistant").last.locator("footer b")


@pytest.fixture
def playground(page, service):
    page.goto(service.url)
    page.get_by_label("API key").fill(KEY)
    return page


def test_the_page_is_one_file_that_only_calls_the_public_api(playground, service, scripted):
    scripted.play(says("Hmm", "Hi"))
    send(playground)
    expect(verdict(playground)).to_have_text("stop")
    expect(playground.locator("#model")).to_contain_text("qwen3")
    paths = {url.removeprefix(service.url) for url in playground.urls}
    assert paths == {"/", "/v1/models", "/v1/chat/completions"}


def test_the_browser_refuses_markup_and_foreign_scripts(playground):
    attempt = "() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.name } }"
    assert playground.evaluate(attempt) == "TypeError"
    policy = playground.request.get(playground.url).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_without_the_key_it_shows_the_code_and_a_retry_works(page, service, scripted):
    scripted.play(says("Hmm", "Hi"))
    page.goto(service.url)
    expect(page.locator("#model")).to_have_text("Enter the API key.")
    send(page)
    expect(page.locator(".error code")).to_have_text("invalid_api_key")
    page.get_by_label("API key").fill(KEY)
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".content pre")).to_have_text("Hi")


def test_a_conversation_keeps_its_calls_results_and_answers(playground, scripted):
    call = ("get_weather", {"city": "Tromsø 🦦"})
    scripted.play(says("Use the tool", calls=[call, call]), says("So", "It snows."))
    send(playground, "Weather?")
    expect(verdict(playground)).to_have_text("tool_calls")
    assert json.loads(playground.locator(".call pre").last.inner_text()) == call[1]
    for field, result in zip(playground.get_by_label("Result of").all(), "AB", strict=True):
        field.fill(f"snow {result}")
    playground.get_by_role("button", name="Send results").click()
    expect(verdict(playground)).to_have_text("stop")
    assert "Use the tool" in prompt_of(scripted.requests[-1])
    send(playground, "Thanks")
    expect(playground.locator("footer b")).to_have_count(3)
    prompt = prompt_of(scripted.requests[-1])
    order = [prompt.index(text) for text in ("Weather?", "🦦", "snow A", "snow B", "It snows.")]
    assert order == sorted(order)

    playground.get_by_role("button", name="New chat").click()
    send(playground, "Afresh")
    expect(verdict(playground)).to_have_text("stop")
    assert "Weather?" not in prompt_of(scripted.requests[-1])


def test_a_failed_turn_shows_its_code_and_stays_out_of_the_retry(playground, scripted):
    scripted.play(Script(turns.stops_in_reasoning("qwen3", SILENT)), says("So", "Hi"))
    send(playground)
    expect(playground.locator(".error code")).to_have_text("reasoning_without_output")
    playground.get_by_role("button", name="Retry").click()
    expect(verdict(playground)).to_have_text("stop")
    assert scripted.requests[0]["prompt"] == scripted.requests[1]["prompt"]
    expect(playground.get_by_role("button", name="Retry")).to_have_count(0)


def test_the_budget_and_recovery_reach_the_gateway(playground, scripted):
    answer = Script(vocabulary("qwen3").encode("Hi<|im_end|>"))
    for label, value, first, reasoning in (
        ("Recovery tries", "1", Script(turns.stops_in_reasoning("qwen3", SILENT)), SILENT),
        ("Thinking budget", "4", says("one two three four five six seven", "No"), "one two"),
    ):
        scripted.play(first, answer)
        playground.get_by_role("button", name="New chat").click()
        playground.get_by_label(label).fill(value)
        send(playground)
        expect(playground.locator(".content pre")).to_have_text("Hi")
        expect(verdict(playground)).to_have_text("stop")
        shown = playground.inner_text(".reasoning pre")
        assert shown.startswith(reasoning) and "seven" not in shown


def test_edited_tools_are_sent_and_broken_ones_are_not(playground, scripted):
    scripted.play(says("Hmm", calls=[turns.WRITE], burst=1))
    playground.get_by_label("Tools", exact=True).fill("[{")
    send(playground)
    expect(playground.locator("#fault")).to_contain_text("not JSON")
    expect(playground.get_by_label("Message")).to_have_value("Hello")
    playground.get_by_label("Tools", exact=True).fill(json.dumps(turns.TOOLS))
    playground.get_by_label("Tool deltas").select_option("eager")
    send(playground)
    expect(verdict(playground)).to_have_text("tool_calls")
    assert json.loads(playground.inner_text(".call pre")) == turns.WRITE[1]
    assert len(scripted.requests) == 1


def test_text_shows_while_it_streams_and_stop_frees_the_engine(playground, scripted):
    scripted.play(Script(vocabulary("qwen3").encode("<think>\nStill going"), end="hang"))
    send(playground)
    expect(playground.locator(".reasoning pre")).to_have_text("Still going")
    playground.get_by_role("button", name="Stop").click()
    expect(playground.locator(".error code")).to_have_text("stopped")
    wait_until(lambda: not scripted.active)


def test_a_new_chat_during_a_turn_leaves_nothing_of_it(playground, scripted):
    scripted.play(says("Hmm", "Late", gate=threading.Event()), says("So", "Hi"))
    send(playground, "First question")
    wait_until(lambda: scripted.active)
    playground.get_by_role("button", name="New chat").click()
    send(playground, "Second question")
    expect(verdict(playground)).to_have_text("stop")
    assert playground.locator("article").count() == 2
    assert "First question" not in prompt_of(scripted.requests[-1])


def test_a_long_stream_is_laid_out_in_passages_and_loses_no_character(playground, scripted):
    text = "Count the ferries,\n\n  one by one.\n" * 300 + "Done."
    scripted.play(says("Hmm", text, burst=7))
    send(playground)
    expect(verdict(playground)).to_have_text("stop")
    assert playground.inner_text(".content pre") == text
    assert playground.locator(".content pre > span").count() > 1
    expect(verdict(playground)).to_be_in_viewport()


def test_a_call_can_be_left_unanswered(playground, scripted):
    scripted.play(says("Hmm", calls=[turns.WEATHER]), says("So", "Hi"))
    send(playground)
    expect(verdict(playground)).to_have_text("tool_calls")
    send(playground, "Never mind")
    expect(verdict(playground)).to_have_text("stop")
    expect(playground.get_by_role("button", name="Send results")).to_have_count(0)


def test_model_text_stays_text_and_fits_a_phone(playground, scripted):
    playground.set_viewport_size({"width": 360, "height": 700})
    text = f"{MARKUP}\u202e{'x' * 300}"
    scripted.play(says(text, text, [(MARKUP, {"city": text})]))
    playground.get_by_role("button", name="Settings").click()
    playground.get_by_label("Tool deltas").select_option("eager")
    playground.get_by_role("button", name="Settings").click()
    send(playground, text)
    expect(playground.locator(".error code")).to_have_text("unknown_tool")
    for part in (".user", ".reasoning", ".content", ".call summary", ".call pre", ".error"):
        expect(playground.locator(part)).to_contain_text(MARKUP)
    assert playground.locator("#log img, #log script").count() == 0
    assert "\u202e" not in playground.text_content("#log")
    assert playground.evaluate("document.getElementById('scroller').scrollWidth") <= 360
