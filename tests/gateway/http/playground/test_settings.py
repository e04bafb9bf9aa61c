"""The playground's settings, its models and its images."""

import json
from pathlib import Path

import pytest

from tests.gateway.conftest import KEY
from tests.gateway.http.playground.user import (
    LAPTOP,
    PHONE,
    ask,
    button,
    expect,
    says,
    send,
    verdict,
)
from tests.support import turns
from tests.support.checkpoints import folder
from tests.support.images import BLUE, GREEN, RED, drawn, seeing
from tests.support.nursery import Forked
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import wait_until

DEMO = Path(__file__).parents[4] / "demo/tapes"
LIVE_ONLY = {"system", "thinking", "budget", "temperature", "recover", "choice", "tools"}
HAND_OVER = """async ([kind, url]) => {
    const data = new DataTransfer();
    const bytes = Uint8Array.from(atob(url.split(",")[1]), (each) => each.charCodeAt(0));
    data.items.add(new File([bytes], kind));
    const options = {clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true};
    const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
    document.getElementById("prompt").dispatchEvent(event);
}"""
REFUSE_IMAGES = """() => {
    const { setItem } = Storage.prototype;
    Storage.prototype.setItem = function (key, value) {
        if (value.startsWith("data:")) throw new DOMException("", "QuotaExceededError");
        setItem.call(this, key, value);
    };
}"""


@pytest.fixture(scope="module")
def sighted():
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture(scope="module")
def service(scripted, sighted, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "models.toml"
    path.write_text(f"""
        [models.blind]
        model = "{folder("qwen3")}"
        engine = ["vllm={scripted.url}"]

        [models.sighted]
        model = "{seeing("qwen3")}"
        engine = ["vllm={sighted.url}"]
    """)
    flags = ("--models", path, "--api-key", KEY, "--max-body-bytes", "40000")
    with Forked("serve", *flags, key=KEY) as service:
        yield service


def file(name, data):
    return {"name": name, "mimeType": "image/png", "buffer": data}


def attach(page, *names):
    page.set_input_files("#files", [file(name, drawn(name)) for name in names])
    expect(page.locator("#images img")).to_have_count(len(names))


def withheld(page):
    marked = page.locator(".user figure", has_text="not shown to the model").locator("img")
    return [image.get_attribute("alt") for image in marked.all()]


def test_on_a_laptop_the_message_for_invalid_json_is_in_sight(playground):
    playground.set_viewport_size(LAPTOP)
    playground.get_by_label("Tools", exact=True).fill("[{")
    expect(playground.locator("#tools-fault")).to_be_in_viewport(ratio=1)
    playground.get_by_label("System prompt").evaluate("field => field.style.height = '40rem'")
    playground.get_by_label("API key").scroll_into_view_if_needed()
    send(playground)
    expect(playground.locator("#tools-fault")).to_be_in_viewport(ratio=0.9)
    expect(playground.locator("#tools-fault")).to_contain_text("not JSON")


def test_a_reload_keeps_the_settings_and_never_the_key(playground):
    typed = {"Tools": json.dumps(turns.TOOLS), "System prompt": "Be brief. 🦦", "Max tokens": "99"}
    fields = [playground.get_by_label(label, exact=True) for label in typed]
    defaults = [field.input_value() for field in fields]
    for field, value in zip(fields, typed.values(), strict=True):
        field.fill(value)
    playground.get_by_label("Tool choice").select_option("none")
    playground.reload()
    assert [field.input_value() for field in fields] == [*typed.values()]
    expect(playground.get_by_label("Tool choice")).to_have_value("none")
    expect(playground.get_by_label("API key")).to_have_value("")
    stored = "JSON.stringify([localStorage, sessionStorage, document.cookie, history.state])"
    assert KEY not in playground.evaluate(stored)

    button(playground, "Restore defaults").click()
    button(playground, "Undo").click()
    assert [field.input_value() for field in fields] == [*typed.values()]
    button(playground, "Restore defaults").click()
    playground.reload()
    assert [field.input_value() for field in fields] == defaults


def test_a_reload_keeps_a_message_that_is_not_sent_yet(playground):
    playground.get_by_label("Message").fill("Half a\nthought")
    playground.reload()
    expect(playground.get_by_label("Message")).to_have_value("Half a\nthought")


def test_the_narrowest_phone_has_its_buttons_in_one_row_and_room_to_type(playground, scripted):
    scripted.play(Script(end="hang"))
    playground.set_viewport_size({"width": 320, "height": 568})
    playground.get_by_label("Message").press("Enter")
    expect(button(playground, "Stop")).to_be_visible()
    assert len({button(playground, n).bounding_box()["y"] for n in ("New chat", "Settings")}) == 1
    assert playground.get_by_label("Message").bounding_box()["width"] > 120


def test_too_large_a_request_gets_advice_that_the_page_can_follow(playground):
    ask(playground, "word " * 10_000)
    advice = playground.inner_text(".error p")
    assert "smaller images" in advice
    assert "Compact" not in advice


def test_damaged_or_forbidden_storage_does_not_break_the_page(playground, scripted):
    scripted.play(says("Hmm", "Hi"))
    stored = {"choice": "any", "limit": "{", "tools": "[{", "model": "retired", "unknown": "1"}
    store = (
        "(all) => { for (const id in all) localStorage['burstgate.playground.' + id] = all[id] }"
    )
    playground.evaluate(store, stored)
    playground.reload()
    playground.get_by_label("API key").fill(KEY)
    expect(playground.locator("#status")).to_contain_text("retired is no longer served")
    expect(playground.get_by_label("Tool choice")).to_have_value("auto")
    expect(playground.locator("#tools-fault")).to_contain_text("not JSON")

    forbid = "Object.defineProperty(window, 'localStorage', {get() { throw new Error() }})"
    playground.evaluate("localStorage.clear()")
    playground.add_init_script(forbid)
    playground.reload()
    playground.get_by_label("API key").fill(KEY)
    playground.get_by_label("Max tokens").fill("99")
    expect(playground.locator("#kept")).to_contain_text("a reload will lose it")
    assert ask(playground)["max_tokens"] == 99


def test_on_a_phone_the_keys_status_is_whole_and_leads_to_its_field(tab, service):
    tab.set_viewport_size(PHONE)
    tab.goto(service.url)
    for status, key in (("Enter the API key.", "wrong"), ("The API key is wrong.", KEY)):
        expect(button(tab, status)).to_be_in_viewport(ratio=1)
        assert tab.locator("#status").evaluate("line => line.scrollWidth <= line.clientWidth")
        button(tab, status).click()
        expect(tab.get_by_label("API key")).to_be_focused()
        tab.get_by_label("API key").fill(key)
    expect(tab.get_by_label("Model")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(
    ("label", "value", "words"),
    [
        ("Recovery tries", "99", "Recovery tries: "),
        ("Temperature", "101", "Temperature: "),
        ("Tools", '[{"function": {}}]', "Tools, entry 1, function.name: "),
        ("Tools", json.dumps([turns.tool("max_tokens")] * 2), "named 'max_tokens'"),
    ],
)
def test_a_refusal_names_and_marks_the_pages_own_field(playground, label, value, words):
    field = playground.get_by_label(label, exact=True)
    field.fill(value)
    ask(playground)
    expect(playground.locator(".error")).to_contain_text(words)
    expect(field).to_have_attribute("aria-invalid", "true")
    button(playground, f"Go to {label}").click()
    expect(field).to_be_focused()
    field.fill("")
    expect(field).not_to_have_attribute("aria-invalid", "true")


def test_a_failures_advice_names_the_pages_fields_and_no_flag(playground, scripted):
    scripted.play(says("one two three four five", "Hi"))
    playground.get_by_label("Max tokens").fill("4")
    ask(playground)
    advice = playground.inner_text(".error p")
    assert all(label in advice for label in ("Max tokens", "Thinking budget", "Recovery tries"))
    assert "--" not in advice

    scripted.play(Script(turns.stops_in_reasoning("qwen3", "Hmm")), Script(end="stop"))
    playground.get_by_label("Max tokens").fill("")
    playground.get_by_label("Recovery tries").fill("1")
    ask(playground)
    expect(playground.locator(".note")).to_contain_text("tried a recovery")
    expect(playground.locator(".error").last).not_to_contain_text("Recovery tries")
    with playground.expect_popup() as opened:
        playground.get_by_role("link", name="inspector").last.click()
    with opened.value as view:
        expect(view.locator("body")).to_contain_text("made one try")
        expect(view.locator("body")).not_to_contain_text("--recover 1")

    scripted.play(says("So", calls=[turns.WEATHER]))
    playground.get_by_label("Recovery tries").fill("")
    playground.get_by_label("Tool choice").select_option("none")
    ask(playground)
    expect(playground.locator(".error").last).to_contain_text("against Tool choice")


def test_a_tool_choice_with_no_tools_is_not_dropped(playground, scripted):
    scripted.play(says("Hmm", "Hi"))
    playground.get_by_label("Tool choice").select_option("required")
    playground.get_by_label("Tools", exact=True).fill("")
    send(playground)
    expect(playground.get_by_label("Tool choice")).to_be_focused()
    expect(playground.locator("#choice-fault")).to_contain_text("no tools")
    assert not scripted.requests
    playground.get_by_label("Tool choice").select_option("none")
    assert ask(playground)["tool_choice"] == "none"


def test_a_message_right_after_the_key_names_a_model(tab, service, scripted):
    scripted.play(says("Hmm", "Hi"))
    tab.goto(service.url)
    tab.get_by_label("API key").fill(KEY)
    tab.evaluate("document.getElementById('composer').requestSubmit()")
    expect(verdict(tab)).to_have_text("stop")


def test_the_picker_learns_of_an_adapter_and_remembers_the_choice(playground, service, sighted):
    picker = playground.get_by_label("Model")
    expect(picker.locator("option")).to_have_text(["blind", "sighted"])
    sighted.play(says("Hmm", "Hi"))
    sighted.loras = ["tuned"]
    wait_until(lambda: "tuned" in [card.id for card in service.client.models.list()])
    picker.focus()
    picker.select_option(label="tuned (adapter of sighted)")
    playground.reload()
    playground.get_by_label("API key").fill(KEY)
    ask(playground)
    assert sighted.requests[0]["model"] == "tuned"
    expect(playground.locator("footer")).to_contain_text("tuned")


def test_an_image_is_chosen_pasted_or_dropped_and_can_be_removed(playground, sighted):
    sighted.play(says("Hmm", "Hi"))
    playground.get_by_label("Model").select_option("sighted")
    with playground.expect_file_chooser() as chooser:
        button(playground, "Attach an image").click()
    chooser.value.set_files([file("red.png", drawn()), file("spare.png", drawn(format="JPEG"))])
    playground.evaluate(HAND_OVER, ["paste", GREEN])
    playground.evaluate(HAND_OVER, ["drop", BLUE])
    expect(playground.locator("#images img")).to_have_count(4)
    button(playground, "Remove spare.png").click()
    ask(playground, "")
    assert [part["url"] for part in sighted.requests[0]["content_parts"]] == [RED, GREEN, BLUE]
    assert playground.locator(".user img").count() == 3
    assert playground.locator("#images img").count() == 0
    assert RED not in playground.text_content(".request")


def test_it_says_when_a_file_is_no_image_or_the_model_is_blind(playground, scripted, sighted):
    for engine in (scripted, sighted):
        engine.play(says("Hmm", "Hi"))
    trouble = playground.locator("#trouble")
    unfit = [
        file("notes.png", b"Dear diary"),
        file("empty.png", b""),
        file("cut.png", drawn()[:40]),
    ]
    playground.set_input_files("#files", [*unfit, file("red.png", drawn())])
    for words in ("notes.png is not a", "empty.png is not a", "cut.png is damaged"):
        expect(trouble).to_contain_text(words)
    expect(trouble).to_contain_text("blind cannot see images")
    send(playground)
    expect(playground.get_by_label("Model")).to_be_focused()
    playground.get_by_label("Model").select_option("sighted")
    expect(trouble).not_to_contain_text("blind")
    expect(trouble).to_contain_text("notes.png")
    ask(playground)
    expect(trouble).to_be_hidden()
    assert len(sighted.requests[0]["content_parts"]) == 1 and not scripted.requests

    playground.get_by_label("Model").select_option("blind")
    ask(playground, "And now?")
    expect(playground.locator(".note")).to_contain_text("blind cannot see images")
    assert withheld(playground) == ["red.png"]
    playground.get_by_label("Model").select_option("sighted")
    ask(playground, "And again?")
    assert withheld(playground) == []


def test_the_images_marked_as_withheld_are_those_that_the_engine_lacks(playground, sighted):
    limit = Script(end="refuse", reason="At most 4 image(s) may be provided in one prompt.")
    sighted.play(says("Hmm", "Hi"), limit, says("Hmm", "Hi"))
    playground.get_by_label("Model").select_option("sighted")
    for colours in (("black", "white", "red"), ("lime", "blue")):
        attach(playground, *colours)
        ask(playground)
    button(playground, "Retry").click()
    expect(verdict(playground)).to_have_text("stop")
    assert [part["url"] for part in sighted.requests[-1]["content_parts"]] == [RED, GREEN, BLUE]
    assert withheld(playground) == ["black", "white"]
    playground.reload()
    expect(playground.locator(".user img")).to_have_count(5)
    assert withheld(playground) == ["black", "white"]


def test_an_unfit_image_is_refused_even_if_it_goes_with_a_result(playground, sighted):
    sighted.play(says("Hmm", calls=[turns.WEATHER]))
    playground.get_by_label("Model").select_option("sighted")
    ask(playground)
    playground.get_by_label("Result of").fill("snow")
    playground.set_input_files("#files", [file("line.png", drawn(size=(900, 1)))])
    send(playground)
    expect(playground.locator(".error")).to_contain_text("Image 1: Could not process image")
    assert len(sighted.requests) == 1


def test_a_full_storage_loses_an_image_and_not_the_chat_and_says_so(playground, sighted):
    sighted.play(says("Hmm", "Hi"))
    playground.get_by_label("Model").select_option("sighted")
    playground.evaluate(REFUSE_IMAGES)
    attach(playground, "red")
    ask(playground)
    expect(playground.locator("#unsaved")).to_contain_text("all but one image")
    playground.reload()
    expect(playground.locator(".user")).to_contain_text("red was too large to keep")
    expect(playground.locator(".content pre")).to_have_text("Hi")

    playground.add_init_script("sessionStorage['burstgate.playground.session'] = '[{'")
    playground.reload()
    expect(playground.locator("#unsaved")).to_contain_text("could not be read")


def test_a_message_does_not_go_to_another_model_than_was_chosen(playground):
    playground.get_by_label("Model").select_option("sighted")
    playground.get_by_label("Message").focus()
    playground.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "blind"}]}))
    send(playground)
    expect(playground.locator("#status")).to_contain_text("sighted is no longer served")
    expect(button(playground, "Stop")).to_be_hidden()
    assert playground.locator("article").count() == 0


def test_a_replay_marks_what_it_ignores_and_tells_of_its_tapes(playground):
    expect(playground.get_by_label("Model")).to_be_visible()
    assert playground.locator(".ignored:visible").count() == 0
    with Forked("serve", "--engine", f"replay={DEMO}") as replay:
        playground.goto(replay.url)
        expect(playground.locator("#replay")).to_be_visible()
        marked = playground.locator(".field:has(.ignored:visible) [name]").all()
        assert {field.get_attribute("id") for field in marked} == LIVE_ONLY
        for _ in range(3):
            ask(playground)
        expect(playground.locator(".assistant").last).to_contain_text("Recovered")
        with playground.expect_popup() as opened:
            playground.get_by_role("link", name="inspector").click()
        with opened.value as view:
            expect(view.locator("#verdict")).to_have_text("reasoning_without_output")
            view.goto(f"{replay.url}/inspector?tape=/v1/tapes/{'0' * 32}")
            expect(view.get_by_role("status")).to_contain_text("no such tape")
