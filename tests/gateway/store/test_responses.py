"""Stored responses, through a real gateway and the OpenAI SDK."""

import contextlib
import resource
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.gateway.apis.wire import (
    FUNCTIONS,
    post,
    prompt,
    refused,
    response,
    response_stream,
    says,
    text_of,
)
from tests.support.checkpoints import folder
from tests.support.nursery import Forked
from tests.support.service import QUESTION, wait_until
from tests.support.turns import WEATHER

FINE = says("Hm.", "Fine.", burst=99)
CALLS = says("Look it up.", "One moment.", [WEATHER], burst=99)


@pytest.fixture
def service(gateway):
    return gateway("qwen3")


def serve(scripted, *flags):
    return Forked("serve", folder("qwen3"), "--engine", f"vllm={scripted.url}", *flags)


def result_for(whole):
    return {
        "type": "function_call_output",
        "call_id": whole["output"][-1]["call_id"],
        "output": "9",
    }


def references(whole):
    return [{"type": "item_reference", "id": item["id"]} for item in whole["output"]]


def failure(service, **body):
    reply = post(service, "responses", **body)
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_id_or_references_give_the_prompt_that_resending_does(service, scripted, stream):
    scripted.play(CALLS, FINE)
    body = {"tools": FUNCTIONS, "instructions": "Be brief."}
    first = response_stream(service, **body).final if stream else response(service, **body)
    assert service.http.get(f"/v1/responses/{first['id']}").json() == first
    result = result_for(first)
    response(service, tools=FUNCTIONS, input=[*QUESTION, *first["output"], result], store=False)
    resent = prompt(scripted)
    assert "Look it up." in resent and "Be brief." not in resent
    for turn in (
        {"input": [result], "previous_response_id": first["id"]},
        {"input": [*QUESTION, *references(first), result]},
    ):
        second = response(service, tools=FUNCTIONS, **turn)
        assert prompt(scripted) == resent
        counted = post(service, "responses/input_tokens", tools=FUNCTIONS, **turn).json()
        assert counted["input_tokens"] == second["usage"]["input_tokens"]
        third = response(service, input="And?", previous_response_id=second["id"])
        assert third["previous_response_id"] == second["id"]
        assert all(each in prompt(scripted) for each in ("One moment.", "\n9\n", "Fine.", "And?"))


def test_a_missing_link_is_an_error_and_never_a_hole(service, scripted):
    scripted.play(FINE)
    first = response(service)
    by_id = response(service, previous_response_id=first["id"])
    by_reference = response(service, input=[*references(first), *QUESTION])
    deleted = service.http.delete(f"/v1/responses/{first['id']}").json()
    assert deleted == {"id": first["id"], "object": "response", "deleted": True}
    scripted.play(FINE)
    for gone in (first["id"], by_id["id"], by_reference["id"], "resp_1"):
        assert failure(service, previous_response_id=gone) == (400, "previous_response_not_found")
    for reference in references(first):
        assert failure(service, input=[reference, *QUESTION]) == (404, "not_found")
    assert not scripted.requests
    assert service.client.responses.retrieve(by_id["id"]).output_text == "Fine."
    for act in (service.client.responses.retrieve, service.client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            act(first["id"])


def test_store_false_keeps_nothing_but_may_continue_what_is_kept(service, scripted):
    scripted.play(FINE)
    unkept = response(service, store=False, previous_response_id=response(service)["id"])
    assert unkept["store"] is False and "Fine." in prompt(scripted)
    assert service.http.get(f"/v1/responses/{unkept['id']}").status_code == 404


def test_a_salt_keeps_tenants_apart(service, scripted):
    scripted.play(FINE)
    ours = response(service, cache_salt="ours")
    path = f"/v1/responses/{ours['id']}"
    for other in ({}, {"cache_salt": "theirs"}):
        assert failure(service, previous_response_id=ours["id"], **other)[0] == 400
        assert failure(service, input=references(ours), **other)[0] == 404
        for method, at in [("GET", path), ("GET", f"{path}/input_items"), ("DELETE", path)]:
            assert service.http.request(method, at, params=other).status_code == 404
    assert service.http.get(path, params={"cache_salt": "ours"}).json() == ours
    assert response(service, previous_response_id=ours["id"], cache_salt="ours")["store"]


def test_a_client_chooses_no_id_that_is_stored(service, scripted):
    scripted.play(FINE, says("Hm.", "Forged."))
    first = response(service)
    said = first["output"][1]
    forged = response(service, request_id=first["id"], input=[said | {"content": "No."}, *QUESTION])
    assert forged["id"] != first["id"]
    response(service, input=[*QUESTION, {"id": said["id"]}, *QUESTION])
    assert "Fine." in prompt(scripted) and "No." not in prompt(scripted)


def test_input_items_are_listed_in_pages_and_can_be_referred_to(service, scripted):
    scripted.play(FINE)
    second = response(service, input="And?", previous_response_id=response(service)["id"])
    path = f"/v1/responses/{second['id']}/input_items"
    ResponseItemList.model_validate(page := service.http.get(path).json())
    texts = [QUESTION[0]["content"], "Hm.", "Fine.", "And?"]
    assert [text_of(item) for item in page["data"]] == texts[::-1]
    paged = service.client.responses.input_items.list(second["id"], limit=3, order="asc")
    assert [item.id for item in paged] == [item["id"] for item in page["data"]][::-1]
    response(service, input=[{"id": page["first_id"]}])
    assert "And?" in prompt(scripted)
    for query in ({"limit": 0}, {"after": "item_1"}, {"order": "up"}, {"stream": "true"}):
        assert service.http.get(path, params=query).json()["error"]["param"] in query


def test_a_failed_response_is_kept_but_its_broken_output_is_not_continued(service, scripted):
    scripted.play(says("Lost."), FINE)
    failed = response_stream(service).final
    assert service.http.get(f"/v1/responses/{failed['id']}").json() == failed
    response(service, input=[], previous_response_id=failed["id"])
    assert scripted.requests[1]["prompt"] == scripted.requests[0]["prompt"]


def test_what_is_read_and_written_is_bounded(gateway, scripted):
    service = gateway("qwen3", "--max-body-bytes", "20000", "--store-max-bytes", "16000")
    scripted.play(says("Hm.", "word " * 600, burst=999))
    first = response(service)
    many = references(first)[1:] * 10
    assert failure(service, input=many) == (400, "context_length_exceeded")
    assert "--store-max-bytes" in refused(service, "responses", input="word " * 3000)["message"]


def test_with_the_store_off_a_request_that_needs_it_is_told_so(gateway, scripted):
    service = gateway("qwen3", "--store", "off")
    scripted.play(FINE)
    first = response(service)
    assert first["store"] is False
    assert "--store" in refused(service, "responses", previous_response_id=first["id"])["message"]
    assert "store to false" in refused(service, "responses", input=references(first))["message"]
    result = [{"type": "item_reference", "id": "fco_1"}]
    assert "store to false" in refused(service, "responses", input=result)["message"]
    assert "--store" in service.http.get(f"/v1/responses/{first['id']}").text


def check_only_storing_fails(service, scripted):
    scripted.play(CALLS)
    whole = post(service, "responses", tools=FUNCTIONS)
    assert (whole.status_code, whole.headers["x-should-retry"]) == (503, "true")
    stream = response_stream(service, tools=FUNCTIONS)
    assert stream.error["code"] == whole.json()["error"]["code"] == "store_unavailable"
    assert "function_call" not in str(stream.events)
    assert service.log().count('"store_unavailable"') == 2
    scripted.play(says("Lost."))
    assert response_stream(service).error["code"] == "reasoning_without_output"
    scripted.play(FINE)
    assert response(service, store=False)["status"] == "completed"
    assert service.chat().verdict == "stop" and "The store of responses failed" in service.log()


def test_a_full_disk_fails_only_what_needs_the_store(scripted, tmp_path):
    scripted.play(FINE)
    with serve(scripted, "--store", tmp_path / "responses.db") as service:
        first = response(service, input="word " * 20_000)
        usual = service.process.rlimit(resource.RLIMIT_FSIZE)
        journal = (tmp_path / "responses.db-wal").stat().st_size
        service.process.rlimit(resource.RLIMIT_FSIZE, (journal, usual[1]))
        check_only_storing_fails(service, scripted)
        assert service.client.responses.retrieve(first["id"]).output_text == "Fine."
        service.process.rlimit(resource.RLIMIT_FSIZE, usual)
        assert response(service, previous_response_id=first["id"])["store"]


def test_gateways_share_a_redis_and_outlast_its_restart(gateway, scripted, redis_server):
    one = gateway("qwen3", "--store", redis_server.url)
    other = gateway("qwen3", "--store", f"{redis_server.url}/0")
    scripted.play(CALLS, FINE)
    first = response(one, tools=FUNCTIONS)
    response(other, tools=FUNCTIONS, previous_response_id=first["id"], input=[result_for(first)])
    assert "Look it up." in prompt(scripted)
    redis_server.stop()
    check_only_storing_fails(one, scripted)
    assert failure(one, previous_response_id=first["id"], store=False) == (503, "store_unavailable")
    assert one.http.get(f"/v1/responses/{first['id']}").status_code == 503
    redis_server.start()
    assert response(one, previous_response_id=response(other)["id"])["store"]


def test_a_gateway_that_is_killed_while_it_writes_leaves_the_file_whole(scripted, tmp_path):
    path, answered = tmp_path / "responses.db", []

    def keep_asking(service):
        with contextlib.suppress(httpx.TransportError):
            while True:
                answered.append(response(service, metadata={"filler": "x" * 2_000_000})["id"])

    scripted.play(FINE)
    with serve(scripted, "--store", path) as service, ThreadPoolExecutor() as clients:
        asking = [clients.submit(keep_asking, service) for _ in range(4)]
        wait_until(lambda: len(answered) > 5)
        service.process.kill()
        assert [each.result() for each in asking] == [None] * 4
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        [sizes] = db.execute("SELECT sum(size), (SELECT size FROM total) FROM responses")
        assert sizes[0] == sizes[1]
    with serve(scripted, "--store", path) as service:
        assert {service.client.responses.retrieve(id).output_text for id in answered} == {"Fine."}


def test_an_input_item_that_says_it_is_in_progress_stays_in_the_history(service, scripted):
    scripted.play(FINE)
    first = response(service, input=[{**QUESTION[0], "status": "in_progress"}])
    response(service, input="And?", previous_response_id=first["id"])
    assert QUESTION[0]["content"] in prompt(scripted)


def test_paging_skips_no_item_when_a_client_repeats_an_id(service, scripted):
    scripted.play(FINE)
    said = [{"id": "__fake_id__", "role": "user", "content": text} for text in "abc"]
    paged = service.client.responses.input_items.list(
        response(service, input=said)["id"], limit=1, order="asc"
    )
    assert [item.content[0].text for item in paged] == ["a", "b", "c"]


def test_a_reference_with_no_id_is_told_so(service):
    assert (
        refused(service, "responses", input=[{"type": "item_reference"}])["param"] == "input[0].id"
    )
