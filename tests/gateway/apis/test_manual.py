"""The manual's pages on the API, errors and clients say what the code does."""

import json
import re
import subprocess

import pytest

from gateway.apis.chat.request import ChatRequest
from gateway.apis.messages.request import MessagesRequest
from gateway.apis.responses.request import ResponsesRequest
from gateway.apis.wire import SharedFields
from gateway.errors import REQUEST_STATUS, RETRYABLE_STATUS
from tests.gateway.apis.manual import DOCS, block, blocks
from tests.gateway.apis.wire import post, says

ANSWER = "Sunny"


def rows(page, heading):
    """The cells of the first table under a heading."""
    section = (DOCS / page).read_text().partition(f"# {heading}\n")[2]
    table = re.search(r"(?:^\|.*\n)+", section, re.MULTILINE)[0]
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


def headings(page, language):
    return [heading for heading, each, _ in blocks(page) if each == language]


@pytest.mark.parametrize(
    ("heading", "statuses"),
    [("Retryable errors", RETRYABLE_STATUS), ("Request errors", REQUEST_STATUS)],
)
def test_every_code_is_listed_with_its_status_cause_and_remedy(heading, statuses):
    listed = rows("reference/errors.md", heading)
    assert {code.strip("`"): int(status) for code, status, _, _ in listed} == statuses


def test_the_error_that_is_shown_is_the_one_that_is_sent(qwen, scripted):
    scripted.play(says("Hm."))
    shown = json.loads(block("reference/errors.md", "Errors", "json", qwen))
    sent = post(qwen, "chat/completions").json()
    assert sent == {"error": shown | {"tape": sent["error"]["tape"]}}
    assert len(sent["error"]["tape"]) == len(shown["tape"])


@pytest.mark.parametrize(
    ("heading", "model"),
    [
        ("In every API", SharedFields),
        ("Chat Completions", ChatRequest),
        ("Responses", ResponsesRequest),
        ("Messages", MessagesRequest),
    ],
)
def test_every_field_is_listed(heading, model):
    listed = {
        name for row in rows("reference/api.md", heading) for name in re.findall(r"\w+", row[0])
    }
    fields = {field.alias or name for name, field in model.model_fields.items()}
    assert listed == (fields - set(SharedFields.model_fields) or fields)


def test_every_route_that_is_listed_answers(qwen):
    for route, _ in rows("reference/api.md", "API"):
        method, path = route.strip("`").split()
        assert qwen.http.request(method, path).status_code == (
            404 if "/ID" in path else {"GET": 200, "POST": 400}[method]
        )


@pytest.mark.parametrize("heading", headings("reference/api.md", "sh"))
def test_a_curl_example_gets_its_answer(qwen, scripted, heading):
    scripted.play(says("Hm.", ANSWER))
    command = ["sh", "-c", block("reference/api.md", heading, "sh", qwen)]
    assert ANSWER in subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


@pytest.mark.parametrize("heading", headings("guides/clients.md", "python"))
def test_a_client_example_prints_its_answer(qwen, scripted, capsys, heading):
    scripted.play(says("Hm.", ANSWER))
    exec(block("guides/clients.md", heading, "python", qwen), {})
    assert capsys.readouterr().out.endswith(f"{ANSWER}\n")


def test_the_retry_example_gets_past_a_bad_turn(qwen, scripted, capsys):
    scripted.play(says("Hm."), says("Hm.", ANSWER))
    exec(block("guides/recovery.md", "Retry in the client", "python", qwen), {})
    assert capsys.readouterr().out == f"{ANSWER}\n" and len(scripted.requests) == 2


@pytest.mark.node
@pytest.mark.parametrize("heading", headings("guides/clients.md", "js"))
def test_a_node_example_prints_its_answer(qwen, scripted, heading):
    scripted.play(says("Hm.", ANSWER))
    command = [
        "node",
        "--input-type=module",
        "--eval",
        block("guides/clients.md", heading, "js", qwen),
    ]
    modules = DOCS.parent / "tests/gateway/apis/node"
    finished = subprocess.run(command, cwd=modules, capture_output=True, text=True, timeout=120)
    assert finished.stdout == f"{ANSWER}\n", finished.stderr
