import json
import re
import subprocess
import sys

import pytest

from gateway.verify.tools import TRAVEL
from tests.gateway.verify.messages import calling, solving
from tests.gateway.verify.test_tasks import GUIDE, endpoint
from tests.support.service import unused_port

ONE = ("--only", "single/weather")


def asking(*questions, **fields):
    """Standard input for `--requests -`."""
    bodies = ({"messages": [{"role": "user", "content": q}], "tools": TRAVEL} for q in questions)
    return "\n".join(json.dumps(body | fields) for body in bodies)


def by_question(**replies):
    return lambda body: replies[body["messages"][0]["content"]]


def assert_one_line(result, pattern):
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(f"burstgate: .*{pattern}.*\n", result.stderr)


def test_two_servers_stand_side_by_side_with_the_tasks_on_which_they_differ(serve, verify):
    def leaking(body):
        is_asked = "France" in body["messages"][0]["content"]
        return {"content": "Hmm.</think>Paris"} if is_asked else solving(body)

    result = verify(serve(leaking).url, serve(solving).url, "--only", "no-tool")
    shown = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"Tasks finished 5 of 6 6 of 6", "Broken successes 1 0", "leaked 1 0"} <= set(shown)
    assert shown[-3:] == [
        "Where they differ (1)",
        "no-tool/capital A leaked: </think> is in the content",
        "B finished",
    ]
    assert result.exit_code == 1 and "6 of 6, 1 broken" in result.stderr


def test_saved_requests_differ_by_their_calls_and_not_by_wording(serve, verify):
    oslo, lima = ("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})
    spaced = ("get_weather", '{ "city":"Oslo" }')
    first = serve(by_question(a={"content": "Yes."}, b=calling(oslo, lima), c=calling(oslo)))
    second = serve(by_question(a={"content": "Sure."}, b=calling(lima, spaced), c=calling(lima)))
    result = verify(first.url, second.url, "--requests", "-", "--json", input=asking(*"abc"))
    assert (result.exit_code, json.loads(result.stdout)["differences"]) == (0, ["line 3"])


def events(*payloads, end="\n\n"):
    return "".join(f"data: {json.dumps(each, ensure_ascii=False)}{end}" for each in payloads)


def chunk(delta, finish=None, index=0):
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def piece(**call):
    return chunk({"tool_calls": [call]})


MILD = (chunk({"content": "Mi"}), chunk({"content": "ld"}, "stop"))
OSLO = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
CALLED = 'get_weather {"city": "Oslo"}'


def whole_call(call_id):
    function = {"name": "get_weather", "arguments": "{}"}
    return chunk({"tool_calls": [{"index": 0, "id": call_id, "function": function}]})


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (
            ": ping\r\n\r\n" + events(chunk({"content": "a\u2028b"}, "stop"), end="\r\n\r\n"),
            "answer: a",
        ),
        (events(chunk({"content": "Mi"})), "error: the stream broke off"),
        (events(chunk({}), {"error": {"code": "bad", "message": "No."}}), "error: bad: No."),
        (events(whole_call("a"), whole_call("b"), chunk({}, "tool_calls")), "off_schema: "),
        (events(chunk({"content": "A"}, "stop"), chunk({}, "stop", 1)), "answer: A; empty: "),
        ((502, '{"error": {"message": "No."}}'), "error: HTTP 502: No."),
        ((200, "<html>"), "error: not a Chat Completions reply"),
        ((200, '{"choices": [{"message": {"content": 5}}]}'), "error: not a Chat Completions"),
        ((200, '{"choices": []}'), "empty: "),
        (events(*MILD, end="\r\r"), "answer: Mild"),
        ("\ufeff" + events(*MILD), "answer: Mild"),
        ((200, events(*MILD)), "answer: Mild"),
        ('event: error\ndata: {"message": "No."}\n\ndata: [DONE]\n\n', "error: No."),
        ("event: error\ndata: No.\n\ndata: [DONE]\n\n", "error: No."),
        (events(chunk({"content": [{"type": "thinking"}]}), *MILD), "answer: Mild"),
        (events(*[piece(function=OSLO)] * 2, chunk({}, "stop")), f"call: {CALLED}, {CALLED}"),
        (events(*[piece(index=0, function=OSLO)] * 2, chunk({}, "stop")), "invalid_call"),
        (
            events(
                piece(index=0, function={"name": OSLO["name"]}),
                piece(function={"arguments": OSLO["arguments"]}),
                chunk({}, "stop"),
            ),
            f"call: {CALLED}",
        ),
    ],
    ids=range(18),
)
def test_whatever_a_server_sends_is_counted(serve, verify, reply, outcome):
    result = verify(serve(lambda _: reply).url, "--requests", "-", "--json", input=asking("a"))
    assert endpoint(result)["results"][0]["outcome"].startswith(outcome)


def test_a_task_survives_a_call_of_the_wrong_type(serve, verify):
    server = serve(lambda _: {"tool_calls": [{"custom": OSLO}]})
    result = verify(server.url, *ONE, "--no-stream", "--json")
    assert endpoint(result)["results"][0]["outcome"].startswith("still calling")


def test_a_servers_text_cannot_drive_the_terminal(serve, verify):
    result = verify(serve(lambda _: (500, "\x1b[2J[bold]:smile:")).url, *ONE)
    assert "\x1b" not in result.stdout and "[2J[bold]:smile:" in result.stdout


def test_a_server_that_is_down_gets_one_line(serve, verify):
    up, down = serve(solving), f"127.0.0.1:{unused_port()}"
    assert_one_line(verify(up.url, down), f"{down}/v1 does not answer: Connection refused")
    assert up.bodies == []


def test_a_server_that_goes_down_leaves_a_partial_report(serve, verify):
    def last_reply(body):
        server.shutdown()
        server.socket.close()
        return solving(body)

    server = serve(last_reply)
    result = verify(server.url, "--only", "no-tool", "--concurrency", 1, "--json")
    assert (result.exit_code, endpoint(result)["tasks"]["total"]) == (2, 1)
    assert "no longer answers" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("named", [(), ("--model", "m")])
def test_a_server_that_wants_a_key_gets_one_line(serve, verify, named):
    url = serve(solving, key="secret").url
    assert_one_line(verify(url, *named), "wants a key. Give it with --api-key")
    assert_one_line(verify(url, *named, "--api-key", "other"), "refuses the key")
    assert verify(url, *named, *ONE, env={"VERIFY_API_KEY": "secret"}).exit_code == 0


def test_each_url_can_have_its_own_model_and_key(serve, verify):
    first, second = serve(solving, ("a", "b"), key="1"), serve(solving, ("c",), key="2")
    flags = ("--model", "b", "--model", "", "--api-key", "1", "--api-key", "2")
    assert verify(first.url, second.url, *flags, *ONE).exit_code == 0
    assert (first.bodies[0]["model"], second.bodies[0]["model"]) == ("b", "c")


def test_a_saved_request_keeps_its_model_only_if_the_server_has_it(serve, verify):
    one, two = (serve(by_question(a={"content": "Yes."}), names) for names in (["m"], ["m", "n"]))
    verify(one.url, two.url, "--requests", "-", input=asking("a", model="n"))
    assert (one.bodies[0]["model"], two.bodies[0]["model"]) == ("m", "n")


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_a_url_may_be_given_in_any_usual_way(serve, verify, path):
    result = verify(serve(solving).url.removesuffix("/v1") + path, *ONE, "--json")
    assert endpoint(result)["tasks"]["finished"] == 1


def test_a_mistake_in_the_command_gets_one_line(serve, verify, tmp_path):
    url, file = serve(solving, ("a", "b")).url, tmp_path / "mine.jsonl"
    file.write_text(asking("a"))
    for arguments, pattern in [
        ([url], r"several models \(a, b\). Name one with --model"),
        ([url.replace("/v1", "/v2"), "--model", "a"], "Check the URL .* HTTP 404"),
        (["ftp://127.0.0.1"], "is not a URL"),
        ([url, "--model", "a", "--model", "b"], "once for each URL"),
        ([url, "--only", "singel"], "not singel"),
        ([url, "--body", "temperature=0"], "--body takes a JSON object"),
        ([url, "--requests", tmp_path / "none"], "No such file"),
        ([url, "--requests", file, "--save", file], "would overwrite"),
    ]:
        assert_one_line(verify(*arguments), pattern)


def test_the_flags_reach_every_request_and_a_saved_run_can_be_sent_again(serve, verify, tmp_path):
    server, file = serve(solving), tmp_path / "run.jsonl"
    flags = ("--body", '{"temperature": 0}', "--strict-tools", "--sample", 3, "--save", file)
    names = [each["name"] for each in endpoint(verify(server.url, *flags, "--json"))["results"]]
    assert [name.partition("/")[0] for name in names] == ["single", "steps", "nested"]
    assert all(b["temperature"] == 0 and b["tools"][0]["function"]["strict"] for b in server.bodies)
    assert endpoint(verify(server.url, "--requests", file, "--json"))["counts"]["answer"] == 3


def test_it_runs_with_no_torch(serve):
    program = "import sys; sys.modules['torch'] = None; from gateway.commands.cli import app; app()"
    command = [sys.executable, "-c", program, "verify", serve(solving).url, *ONE]
    assert "1 of 1" in subprocess.check_output(command, text=True)


def test_the_guide_names_every_flag(verify):
    flags = set(re.findall(r"--[a-z-]+", verify("--help").stdout)) - {"--help"}
    assert flags <= set(re.findall(r"--[a-z-]+", GUIDE.read_text(encoding="utf-8")))
