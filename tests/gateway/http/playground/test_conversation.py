"""The playground's conversation: what its cards say, and what it sends."""

import json
import threading

import pytest

from tests.gateway.conftest import KEY
from tests.gateway.http.playground.user import ask, button, expect, prompt_of, says, send, verdict
from tests.support import turns
from tests.support.checkpoints import vocabulary
from tests.support.scripted import Script
from tests.support.service import wait_until

MARKUP = "<img src=x onerror=alert(1)><script>alert(1)</script>"
SILENT = "Nothing to say."
TOO_LONG = "7" * 33_000  # a digit is a token
HANGS = Script(vocabulary("qwen3").encode("<think>\nStill going"), end="hang")


def contents(body):
    return [message["content"] for message in body["messages"]]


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
    expect(page.locator("#status")).to_have_text("Enter the API key.")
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
    expect(playground.locator(".left-out")).to_be_hidden()
    expect(playground.get_by_role("button", name="Retry")).to_have_count(0)


def test_a_turn_that_was_recovered_or_cut_at_its_budget_says_so(playground, scripted):
    answer = Script(vocabulary("qwen3").encode("Hi<|im_end|>"))
    for label, value, first, reasoning, note in (
        (
            "Recovery tries",
            "1",
            Script(turns.stops_in_reasoning("qwen3", SILENT)),
            SILENT,
            "Recovered",
        ),
        (
            "Thinking budget",
            "4",
            says("one two three four five six seven", "No"),
            "one two",
            "budget",
        ),
    ):
        scripted.play(first, answer)
        playground.get_by_role("button", name="New chat").click()
        playground.get_by_label(label).fill(value)
        send(playground)
        expect(playground.locator(".content pre")).to_have_text("Hi")
        expect(verdict(playground)).to_have_text("stop")
        shown = playground.inner_text(".reasoning pre")
        assert shown.startswith(reasoning) and "seven" not in shown
        expect(playground.locator(".note")).to_contain_text(note)


def test_so_does_one_that_failed_over_or_was_repaired_and_no_other(playground, scripted):
    tokens = turns.turn("qwen3", "Hmm", calls=[("Get_Weather", {"city": "Oslo"})])
    scripted.play(says("So", "Hi"), Script(tokens[:3], end="drop"), Script(tokens[3:]))
    ask(playground)
    assert playground.locator(".note").count() == 0
    ask(playground)
    expect(playground.locator(".note:visible")).to_contain_text(["Failed over", "tool_name"])


def test_edited_tools_are_sent_and_broken_ones_are_not(playground, scripted):
    scripted.play(says("Hmm", calls=[turns.WRITE], burst=1))
    playground.get_by_label("Tools", exact=True).fill("[{")
    send(playground)
    expect(playground.locator("#tools-fault")).to_contain_text("not JSON")
    expect(playground.get_by_label("Message")).to_have_value("Hello")
    playground.get_by_label("Tools", exact=True).fill(json.dumps(turns.TOOLS))
    playground.get_by_label("Tool deltas").select_option("eager")
    send(playground)
    expect(verdict(playground)).to_have_text("tool_calls")
    assert json.loads(playground.inner_text(".call pre")) == turns.WRITE[1]
    assert len(scripted.requests) == 1


def test_text_shows_while_it_streams_and_stop_frees_the_engine(playground, scripted):
    scripted.play(HANGS)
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
    expect(playground.get_by_text("Left without a result.")).to_be_visible()


def test_a_typed_result_goes_with_a_message(playground, scripted):
    scripted.play(says("Hmm", calls=[turns.WEATHER]), says("So", "Hi"))
    ask(playground)
    playground.get_by_label("Result of").fill("snow")
    assert contents(ask(playground, "And tomorrow?")) == ["Hello", "", "snow", "And tomorrow?"]
    expect(playground.locator(".tool pre")).to_have_text("snow")


@pytest.mark.parametrize("how", ["Enter", "button"])
def test_after_a_result_the_focus_is_on_the_message(playground, scripted, how):
    scripted.play(says("Hmm", calls=[turns.WEATHER]), says("So", "Hi"))
    ask(playground)
    playground.get_by_label("Result of").fill("snow")
    if how == "Enter":
        playground.keyboard.press("Enter")
    else:
        button(playground, "Send results").click()
    expect(verdict(playground)).to_have_text("stop")
    expect(playground.get_by_label("Message")).to_be_focused()


def test_a_reload_changes_neither_the_cards_nor_the_next_request(playground, scripted):
    silent = Script(turns.stops_in_reasoning("qwen3", SILENT))
    call = says("So", calls=[turns.WEATHER])
    scripted.play(silent, call, silent, call, says("Ah", "Wet"))
    ask(playground, MARKUP)
    button(playground, "Retry").click()
    for result, cards in (("snow", 3), ("rain", 4)):
        playground.get_by_label("Result of").last.fill(result)
        playground.keyboard.press("Enter")
        expect(playground.locator("footer b")).to_have_count(cards)
        if result == "snow":
            button(playground, "Edit").click()
    playground.get_by_label("Result of").last.fill("hail")
    before = playground.inner_text("#log")
    for _ in range(2):
        playground.reload()
        expect(verdict(playground)).to_be_in_viewport()
        assert playground.inner_text("#log") == before
    playground.get_by_label("API key").fill(KEY)
    assert contents(ask(playground, "Well?")) == [MARKUP, "", "rain", "", "hail", "Well?"]
    button(playground, "New chat").click()
    playground.reload()
    expect(playground.locator("#hint")).to_be_visible()


def test_a_turn_that_a_reload_cuts_off_is_left_out_and_can_be_retried(playground, scripted):
    scripted.play(HANGS, says("So", "Hi"))
    send(playground)
    expect(playground.get_by_text("Still going")).to_be_visible()
    playground.reload()
    expect(playground.locator(".assistant")).to_contain_text("Still going")
    expect(verdict(playground)).to_have_text("left out of the conversation")
    playground.get_by_label("API key").fill(KEY)
    button(playground, "Retry").click()
    expect(verdict(playground)).to_have_text("stop")
    assert scripted.requests[0]["prompt"] == scripted.requests[1]["prompt"]


def test_the_header_says_that_the_gateway_is_down_only_until_it_is_back(playground):
    expect(playground.get_by_label("Model")).to_be_visible()
    playground.route("**/v1/**", lambda route: route.abort("connectionrefused"))
    ask(playground)
    expect(playground.locator("#status")).to_contain_text("does not answer")
    playground.unroute("**/v1/**")
    expect(playground.locator("#status")).to_be_empty()


def test_a_custom_tool_is_called_and_answered(playground, scripted):
    scripted.play(says("Hmm", calls=[("shell", {"input": "ls"})]), says("So", "Hi"))
    tools = [{"type": "custom", "custom": {"name": "shell"}}]
    playground.get_by_label("Tools", exact=True).fill(json.dumps(tools))
    ask(playground)
    expect(playground.locator(".call pre")).to_have_text("ls")
    playground.get_by_label("Result of shell").fill("notes.txt")
    playground.keyboard.press("Enter")
    expect(verdict(playground)).to_have_text("stop")
    assert "notes.txt" in prompt_of(scripted.requests[-1])


def test_a_refused_a_stopped_and_a_failed_prompt_are_not_sent_again(playground, scripted):
    scripted.play(HANGS, Script(turns.stops_in_reasoning("qwen3", SILENT)), says("So", "Hi"))
    ask(playground, TOO_LONG)
    expect(playground.locator(".error")).to_contain_text("Shorten the message")
    send(playground, "Stop me")
    expect(playground.get_by_text("Still going")).to_be_visible()
    button(playground, "Stop").click()
    expect(playground.locator("footer b")).to_have_count(2)
    ask(playground, "Fail me")
    assert contents(ask(playground, "hi")) == ["hi"]
    expect(verdict(playground)).to_have_text("stop")
    marked = [card.is_visible() for card in playground.locator(".user .left-out").all()]
    assert marked == [True, True, True, False]


def test_a_refused_result_is_left_out_and_can_be_edited(playground, scripted):
    scripted.play(says("Hmm", calls=[turns.WEATHER]), says("So", "Hi"))
    ask(playground)
    playground.get_by_label("Result of").fill(TOO_LONG)
    ask(playground, "Well?")
    expect(playground.locator(".left-out:visible")).to_have_count(2)
    button(playground, "Edit").click()
    expect(playground.get_by_label("Result of")).to_have_value(TOO_LONG)
    expect(playground.get_by_label("Message")).to_have_value("Well?")
    playground.get_by_label("Result of").fill("snow")
    assert contents(ask(playground, "Well?")) == ["Hello", "", "snow", "Well?"]


def test_calls_stay_open_if_the_message_after_them_fails(playground, scripted):
    scripted.play(says("So", calls=[turns.WEATHER]), Script(end="refuse"), says("Ah", "Wet"))
    ask(playground, "Weather?")
    ask(playground, "Be quick")
    playground.get_by_label("Result of get_weather").fill("rain")
    with playground.expect_request("**/v1/chat/completions") as sent:
        button(playground, "Retry").click()
    expect(verdict(playground)).to_have_text("stop")
    assert contents(sent.value.post_data_json) == ["Weather?", "", "rain", "Be quick"]
    kept = playground.locator("article:has(> .left-out[hidden]) pre")
    assert kept.all_inner_texts() == ["Weather?", "rain", "Be quick"]


def test_a_double_click_does_what_one_click_does(playground, scripted):
    silent = Script(turns.stops_in_reasoning("qwen3", SILENT))
    scripted.play(HANGS, silent)
    button(playground, "Send").dblclick(delay=30)
    expect(playground.get_by_text("Still going")).to_be_visible()
    assert playground.locator(".error").count() == 0
    playground.get_by_label("Message").fill("A draft")
    button(playground, "Stop").dblclick(delay=30)
    expect(playground.locator(".error code")).to_have_text("stopped")
    button(playground, "Retry").dblclick(delay=30)
    expect(playground.locator(".error code")).to_have_text(["stopped", "reasoning_without_output"])
    expect(playground.get_by_label("Message")).to_have_value("A draft")
    assert len(scripted.requests) == 2


def test_a_failed_turn_links_to_its_inspector_view_behind_the_key(playground, scripted, service):
    scripted.play(Script(turns.stops_in_reasoning("qwen3", MARKUP)))
    ask(playground)
    with playground.expect_popup() as opened:
        playground.get_by_role("link", name="inspector").click()
    with opened.value as view:
        expect(view.locator("#verdict")).to_have_text("reasoning_without_output")
        expect(view.locator("body")).to_contain_text(MARKUP)
        # Under the playground's own policy it would have no style.
        expect(view.locator(".column").first).to_have_css("position", "absolute")
        assert view.locator(".column").first.evaluate("column => column.style.width")
        address = view.url
    assert KEY not in address

    playground.goto(address)  # as somebody would whom it was sent to
    for key, status in (("", "Enter the API key."), ("wrong", "The API key is wrong.")):
        playground.get_by_label("API key").fill(key)
        playground.keyboard.press("Enter")
        expect(playground.get_by_role("status")).to_have_text(status)
    playground.get_by_label("API key").fill(KEY)
    playground.keyboard.press("Enter")
    expect(playground.locator("#verdict")).to_have_text("reasoning_without_output")


@pytest.mark.parametrize("path", ["/v1/models", "/v1/tapes/../models", ""])
def test_the_inspectors_page_fetches_nothing_but_a_tape(page, service, path):
    page.goto(f"{service.url}/inspector?tape={path}")
    expect(page.get_by_role("status")).to_contain_text("Add ?tape=")
    assert len(page.urls) == 1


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
