"""`burstgate engine` as a process, over HTTP."""

import json
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress

import httpx
import psutil
import pytest
from tokenizers import Tokenizer
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from engine_adapter import batched
from engine_adapter.hosted.model.loading import open_model
from engine_adapter.hosted.options import EngineOptions
from engine_adapter.hosted.server import server
from engine_adapter.pool.connect import attach
from parsers import Vocabulary
from tests.engine_adapter.hosted import rig
from tests.engine_adapter.hosted.grammar.test_compiler import ENDLESS
from tests.engine_adapter.legs import small_vocabulary
from tests.support.service import Service, events, wait_until

ROUTE = "/inference/v1/generate"
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1"}


def start(folder, *flags, **options):
    return Service("engine", folder, *flags, ready="/health", env=ONE_THREAD, **options)


@pytest.fixture(scope="module")
def service(tiny_folder):
    with start(tiny_folder, "--kv-tokens", "1024", "--api-key", "sesame") as running:
        running.http.headers["authorization"] = "Bearer sesame"
        yield running


def body(prompt=(1, 2, 3), stream=False, **params):
    return {
        "token_ids": list(prompt),
        "stream": stream,
        "stream_options": {"include_usage": True},
        "sampling_params": {"temperature": 0, "max_tokens": 8, **params},
    }


def generate(service, *arguments, **params):
    return service.http.post(ROUTE, json=body(*arguments, **params))


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_stream_is_the_whole_response_in_bursts(service):
    request = {"prompt": range(40), "logprobs": 2, "top_k": -1, "seed": None, "unknown": 1}
    (whole,) = generate(service, **request).json()["choices"]
    *chunks, last, done = events(generate(service, stream=True, **request))
    parts = [chunk["choices"][0] for chunk in chunks]
    assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert [entry["token_id"] for entry in whole["logprobs"]["content"]] == whole["token_ids"]
    assert len(parts[0]["logprobs"]["content"][0]["top_logprobs"]) == 2
    assert (last["choices"], done) == ([], "[DONE]")
    assert last["usage"] == {
        "prompt_tokens": 40,
        "completion_tokens": 8,
        "total_tokens": 48,
        "prompt_tokens_details": {"cached_tokens": 32},
    }


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"logit_bias": {rig.STOP: 100}}, ([rig.STOP], "stop", None)),
        ({"logit_bias": {rig.STOP: 100}, "ignore_eos": True}, ([rig.STOP] * 8, "length", None)),
        ({"logit_bias": {7: 1e300}, "stop_token_ids": [7]}, ([7], "stop", 7)),
    ],
)
def test_the_finish_is_reported_as_vllm_does(service, params, expected):
    (choice,) = generate(service, **params).json()["choices"]
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == expected


def test_a_request_goes_by_the_id_in_its_header(service):
    response = service.http.post(ROUTE, json=body(), headers={"x-request-id": "mine"})
    assert response.json()["request_id"] == "generate-tokens-mine"


def test_the_advertised_length_is_what_a_request_can_have(service, tiny_folder):
    (card,) = service.http.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == (str(tiny_folder), 1024)
    reply = generate(service, [1] * 1020, max_tokens=None, ignore_eos=True).json()
    assert reply["usage"]["total_tokens"] == 1024
    refused = generate(service, [1] * 1024, stream=True)
    assert refused.status_code == 400
    assert "longer than the maximum model length" in refused.json()["error"]["message"]


def test_a_grammar_is_enforced_and_its_text_is_drafted(service):
    before = service.metric("burstgate_engine_accepted_tokens_total")
    outputs = {"structural_tag": rig.tag(rig.text("Yes, it does."))}
    (choice,) = generate(service, max_tokens=30, structured_outputs=outputs).json()["choices"]
    assert rig.decode(choice["token_ids"]) == "Yes, it does.<stop>"
    assert service.metric("burstgate_engine_accepted_tokens_total") > before


def test_a_grammar_resumes_after_the_tokens_already_written(service):
    def resume(prompt, written):
        outputs = {"structural_tag": rig.tag(rig.text("Yes, it does.")), "already_written": written}
        return generate(service, prompt, max_tokens=30, structured_outputs=outputs).json()

    whole = resume([1], 0)["choices"][0]["token_ids"]
    assert resume([1, *whole[:4]], 4)["choices"][0]["token_ids"] == whole[4:]
    assert "already written" in resume([1, *whole[:4]], 3)["error"]["message"]
    assert "already_written" in resume([1], 2)["error"]["message"]


@pytest.mark.parametrize("tag", [rig.tag({"type": "nope"}), rig.tag(rig.text("~"))])
def test_a_grammar_that_cannot_start_is_a_real_400(service, tag):
    response = generate(service, stream=True, structured_outputs={"structural_tag": tag})
    assert response.status_code == 400
    assert "structural tag" in response.json()["error"]["message"]


def test_a_dead_end_in_a_stream_is_an_error_event(service):
    outputs = {"structural_tag": rig.tag(rig.text("a~"))}
    *_, error, done = events(generate(service, stream=True, structured_outputs=outputs))
    assert (error["error"]["code"], done) == (400, "[DONE]")


@pytest.mark.parametrize(
    ("request_body", "param"),
    [
        (body([]), "token_ids"),
        (body([96]), "token_ids"),
        (body([-1]), "token_ids"),
        (body(["1"]), "token_ids"),
        (body(temperature=-1), "temperature"),
        (body(top_p=0), "top_p"),
        (body(max_tokens=0), "max_tokens"),
        (body(logprobs=21), "logprobs"),
        (body(repetition_penalty=0), "repetition_penalty"),
        (body(logit_bias={10**30: 1}), "logit_bias"),
        (body(stop_token_ids=[96]), "stop_token_ids"),
        (body(structured_outputs={"regex": "a+"}), "structured_outputs"),
        (body(n=2), "n"),
        ([], None),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(service, request_body, param):
    response = service.http.post(ROUTE, json=request_body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param


def batched_connection(service, **options):
    options.setdefault("additional_headers", {"authorization": "Bearer sesame"})
    return connect(f"ws://127.0.0.1:{service.port}{batched.PATH}", proxy=None, **options)


def test_one_message_has_a_step_of_every_leg_and_a_bad_leg_fails_alone(service):
    bodies = [body(range(n, n + 5), max_tokens=60, ignore_eos=True) for n in range(3)]
    tokens, errors, widest, ended = [[], [], []], {}, 0, 0
    with batched_connection(service) as socket:
        for number, each in enumerate([*bodies, body([96]), "no request"]):
            socket.send(batched.write_request(number, json.dumps(each).encode()))
        while ended < len(bodies):
            step = json.loads(socket.recv(60))
            widest = max(widest, len({number for number, _ in step if number < len(bodies)}))
            for number, result in step:
                if isinstance(result, list):
                    tokens[number] += result
                elif "error" in result:
                    errors[number] = result["error"]["code"]
                else:
                    tokens[number] += result["tokens"]
                    ended += result["finish"] == "length"
    alone = [service.http.post(ROUTE, json=each).json()["choices"][0] for each in bodies]
    assert tokens == [choice["token_ids"] for choice in alone]
    assert (widest, errors) == (3, {3: 400, 4: 400})


@pytest.mark.parametrize("leaving", ["cancels", "hangs up", "sends nonsense"])
def test_a_batched_leg_ends_when_its_gateway(service, leaving):
    """The engine is paused meanwhile, so that the leg cannot finish first."""
    before = service.metric("burstgate_engine_generated_tokens_total")
    with batched_connection(service) as socket:
        request = json.dumps(body(max_tokens=1000, ignore_eos=True)).encode()
        socket.send(batched.write_request(7, request))
        socket.recv(60)
        service.process.send_signal(signal.SIGSTOP)
        if leaving == "hangs up":
            socket.close_socket()
        else:
            socket.send(batched.write_request(7) if leaving == "cancels" else "seven")
        service.process.send_signal(signal.SIGCONT)
        wait_until(lambda: service.metric("burstgate_engine_running_requests") == 0)
    assert service.metric("burstgate_engine_generated_tokens_total") - before < 1000
    assert "Traceback" not in service.log()


@pytest.mark.parametrize(
    ("options", "status"), [({"additional_headers": {}}, 401), ({"origin": "http://a.test"}, 403)]
)
def test_a_batched_connection_needs_the_key_and_is_not_for_web_pages(service, options, status):
    with pytest.raises(InvalidStatus) as refusal:
        batched_connection(service, **options)
    assert refusal.value.response.status_code == status


def test_the_key_guards_all_but_health_and_metrics(service):
    wrong = {"authorization": "Bearer sésame".encode()}
    statuses = [
        service.http.get(path, headers=wrong).status_code for path in ("/health", "/metrics")
    ]
    assert statuses == [200, 200]
    assert service.http.get("/v1/models", headers=wrong).status_code == 401
    assert service.http.post(ROUTE, json=body(), headers=wrong).json() == {"error": "Unauthorized"}


@pytest.mark.anyio
async def test_a_gateway_with_another_tokenizer_turns_the_engine_away(service, tiny_folder):
    async def is_used(vocabulary):
        markers = dict(list(vocabulary.markers.items())[:3])
        options = {"vocabulary": vocabulary, "markers": markers, "stall_timeout": 9}
        pool = await attach([(f"hosted={service.url}", "sesame")], model="tiny", **options)
        async with aclosing(pool):
            return await pool.healthy()

    assert await is_used(Vocabulary.from_file(tiny_folder / "tokenizer.json"))
    assert not await is_used(small_vocabulary())


def test_a_tokenizer_that_was_saved_from_training_neither_cuts_nor_pads(tiny_folder, tmp_path):
    tokenizer = Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    whole = tokenizer.encode("Yes, it does.").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    shutil.copy(tiny_folder / "config.json", tmp_path)
    assert open_model(str(tmp_path)).tokenizer.encode("Yes, it does.").ids == whole


def test_the_tokenizer_takes_only_a_short_text_and_the_key(service):
    assert service.http.post("/tokenize", json={"prompt": "a" * 20_000}).status_code == 400
    refused = service.http.post("/tokenize", json={"prompt": "a"}, headers={"authorization": ""})
    assert refused.status_code == 401


@pytest.mark.parametrize("route", [ROUTE, "/tokenize"])
def test_a_web_page_cannot_drive_the_engine(service, route):
    assert service.http.post(route, json=body(), headers={"origin": "null"}).status_code == 403


def test_a_client_that_leaves_stops_its_request(service):
    """The engine is paused meanwhile, so that the request cannot finish first."""
    before = service.metric("burstgate_engine_generated_tokens_total")
    request = body(stream=True, max_tokens=1000, ignore_eos=True, temperature=5)
    with service.http.stream("POST", ROUTE, json=request) as response:
        lines = response.iter_lines()
        next(lines)
        service.process.send_signal(signal.SIGSTOP)
    service.process.send_signal(signal.SIGCONT)
    wait_until(lambda: service.metric("burstgate_engine_running_requests") == 0)
    assert service.metric("burstgate_engine_generated_tokens_total") - before < 1000
    assert service.metric("burstgate_engine_cache_usage_ratio") == 0


def test_sigterm_ends_a_stream_with_an_error_and_leaves_nothing(service):
    """This one must stay last of those that share the service."""
    family = service.descendants()
    request = body(stream=True, max_tokens=1000, ignore_eos=True, temperature=5)
    with service.http.stream("POST", ROUTE, json=request) as response:
        lines = response.iter_lines()
        next(lines)
        service.process.terminate()
        *_, error, done = filter(None, lines)
    assert '"code":503' in error and done == "data: [DONE]"
    assert service.process.wait(60) == 0
    assert family and all(map(gone, family))
    assert "Traceback" not in service.log()


def test_compilers_die_with_an_engine_that_is_killed(tiny_folder):
    with start(tiny_folder) as doomed:
        request = body(structured_outputs={"structural_tag": ENDLESS})
        with ThreadPoolExecutor(1) as pool:
            pool.submit(doomed.http.post, ROUTE, json=request)
            family = wait_until(lambda: len(found := doomed.descendants()) == 2 and found, 120)
            doomed.process.kill()
        wait_until(lambda: all(map(gone, family)), 10)


def test_health_fails_while_a_step_hangs_and_not_while_slow_steps_go_on(tiny_folder, tmp_path):
    """Each step waits for a byte on a pipe. The first four together outlast the limit of 3 s."""
    os.mkfifo(pipe := tmp_path / "pipe")
    sabotage = (
        "from engine_adapter.hosted.server import routes; routes._HUNG_SECONDS['cpu'] = 3\n"
        "from engine_adapter.hosted.scheduling.scheduler import Scheduler as S; real = S.schedule\n"
        f"pipe = open({str(pipe)!r}, 'r+b', 0)\n"
        "S.schedule = lambda s: ((s.waiting or s.running) and pipe.read(1), real(s))[1]\n"
        "from gateway.commands.cli import main; main()"
    )
    with (
        pipe.open("r+b", 0) as steps,
        ThreadPoolExecutor(1) as pool,
        start(tiny_folder, program=(sys.executable, "-c", sabotage)) as slow,
    ):
        reply = pool.submit(generate, slow, [1] * 1500, max_tokens=1)
        for _ in range(4):
            time.sleep(1)
            assert slow.answers("/health")
            steps.write(b".")
        wait_until(lambda: not slow.answers("/health"))
        assert "a step has been running" in slow.http.get("/health").text
        steps.write(b"." * 100)
        assert reply.result().is_success
        assert slow.answers("/health")


def test_requests_that_leave_take_their_grammars_out_of_a_full_queue(tiny_folder):
    """No compiler ever takes a tag, and there is room for one."""
    sabotage = (
        "from engine_adapter.hosted.grammar import compiler; compiler._MOST_PENDING = 1\n"
        "compiler.Compiler._serve = lambda *_: None\n"
        "from gateway.commands.cli import main; main()"
    )

    def status(text, seconds):
        request = body(structured_outputs={"structural_tag": rig.tag(rig.text(text))})
        with suppress(httpx.ReadTimeout):
            return stuck.http.post(ROUTE, json=request, timeout=seconds).status_code
        return "queued"

    with start(tiny_folder, program=(sys.executable, "-c", sabotage)) as stuck:
        with ThreadPoolExecutor(2) as pool:
            assert set(pool.map(status, "ab", [2, 2])) == {"queued", 503}
        wait_until(lambda: status("c", 1) == "queued")


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", "sesame", False), ("127.0.0.1", None, False)],
)
def test_a_public_address_with_no_key_gets_a_warning(host, key, warns, caplog):
    with server._bind(EngineOptions("any", host=host, port=0, api_key=key)):  # it never listens
        assert ("anybody may call" in caplog.text) == warns


def test_the_process_exits_when_its_step_loop_dies(tiny_folder):
    sabotage = (
        "from engine_adapter.hosted.scheduling.scheduler import Scheduler as S; real = S.schedule\n"
        "S.schedule = lambda self: 1 / 0 if self.waiting else real(self)\n"
        "from gateway.commands.cli import main; main()"
    )
    with start(tiny_folder, program=(sys.executable, "-c", sabotage)) as doomed:
        assert generate(doomed).status_code == 503
        assert doomed.process.wait(60) != 0
