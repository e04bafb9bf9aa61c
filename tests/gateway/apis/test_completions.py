import openai
import pytest
from tokenizers import Tokenizer

from tests.engine_adapter.fakes import Sglang
from tests.gateway.conftest import KEY
from tests.support.checkpoints import folder, vocabulary
from tests.support.nursery import Forked
from tests.support.scripted import Script, logprob_of
from tests.support.service import QUESTION, events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word for this route

CODE = "<think>\n</think>  return '🦩' <tool_call>\n"


def encode(text):
    return vocabulary("qwen3").encode(text)


@pytest.fixture
def service(gateway):
    """With every flag on that would bind or continue a chat's turn."""
    return gateway("qwen3", "--strict-tools", "--recover", "1", "--thinking-budget", "0")


def post(service, **body):
    return service.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 99, **body})


def complete(service, stream, **body):
    """Each choice's text, finish reason and logprobs, as the SDK reads them."""
    body = {"max_tokens": 99, **body}
    prompt = body.pop("prompt", "a")
    reply = service.client.completions.create(
        model="m", prompt=prompt, stream=stream, extra_body=body
    )
    choices = {}
    for chunk in reply if stream else [reply]:
        for choice in chunk.choices:
            text, _, logprobs = choices.get(choice.index, ("", None, {}))
            for name, values in choice.logprobs or ():
                logprobs.setdefault(name, []).extend(values)
            choices[choice.index] = (text + choice.text, choice.finish_reason, logprobs)
    return [choices[index] for index in sorted(choices)]


both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@both_ways
@pytest.mark.parametrize("burst", [1, 3, 99])
def test_text_is_continued_with_no_template_and_nothing_is_parsed(service, scripted, stream, burst):
    scripted.play(Script(encode(f"{CODE}<|im_end|>after"), burst))
    prompt = "<|fim_prefix|>def f():<|fim_suffix|><|fim_middle|>"
    assert complete(service, stream, prompt=prompt) == [(CODE, "stop", {})]
    [request] = scripted.requests
    assert request["prompt"] == encode(prompt) and "structured_outputs" not in request


@both_ways
def test_an_empty_or_cut_completion_is_no_error(service, scripted, stream):
    scripted.play(Script(encode("<|im_end|>")), Script(encode("<think> and on") * 9))
    assert complete(service, stream) == [("", "stop", {})]
    assert complete(service, stream, max_tokens=2) == [("<think> and", "length", {})]


def test_the_limit_is_sixteen_tokens_unless_it_is_null(service, scripted):
    scripted.play(Script(encode(" on") * 30, end="length"))
    for body, tokens in [({}, 16), ({"max_tokens": None}, 30)]:
        usage = service.http.post("/v1/completions", json={"prompt": "a", **body}).json()["usage"]
        assert usage["completion_tokens"] == tokens


@both_ways
def test_a_batch_has_n_choices_for_each_prompt_in_order(service, scripted, stream):
    scripted.act(lambda prompt: Script(prompt))
    for prompts in (["one", "two more"], [encode("one"), encode("two more")]):
        texts = [text for text, *_ in complete(service, stream, prompt=prompts, n=2, seed=5)]
        assert texts == ["one", "one", "two more", "two more"]
    assert sorted(request["seed"] for request in scripted.requests) == [5] * 4 + [6] * 4
    usage = events(
        post(service, prompt=prompts, stream=True, stream_options={"include_usage": True})
    )
    assert (usage[-2]["usage"]["prompt_tokens"], usage[-1]) == (3, "[DONE]")


@both_ways
def test_every_token_has_a_logprob_even_with_no_text_or_across_a_failover(
    service, scripted, stream
):
    tokens = encode("a𠮷<|im_start|>b<|im_end|>")
    scripted.play(Script(tokens[:2], end="drop"), Script(tokens[2:], 1))
    [(text, finish, logprobs)] = complete(service, stream, prompt=[7], logprobs=2)
    assert (text, finish, scripted.requests[1]["prompt"]) == ("a𠮷b", "stop", [7, *tokens[:2]])
    assert logprobs["token_logprobs"] == [logprob_of(token) for token in tokens]
    assert logprobs["tokens"][-3:] == ["<|im_start|>", "b", "<|im_end|>"]
    assert logprobs["top_logprobs"][0] == {"a": logprob_of(64), "b": logprob_of(64, 1)}
    assert logprobs["text_offset"][-1] == len("".join(logprobs["tokens"][:-1]))


@both_ways
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "ee f"}, "one two thr"),
        ({"stop": ["ee f"], "include_stop_str_in_output": True}, "one two three f"),
        ({"skip_special_tokens": False}, "one<|im_start|> two three four"),
        ({"echo": True, "prompt": "say ", "stop": "say"}, "say one two three four"),
        ({"echo": True, "prompt": encode("say ")}, "say one two three four"),
        ({"echo": True, "prompt": "say ", "max_tokens": 0}, "say "),
        ({"suffix": "", "best_of": 1, "user": "u", "echo": None}, "one two three four"),
    ],
)
def test_fields_shape_the_text(service, scripted, stream, fields, text):
    scripted.play(Script(encode("one<|im_start|> two three four<|im_end|>")))
    assert complete(service, stream, **fields)[0][0] == text


@both_ways
def test_ids_and_running_usage_come_as_vllm_sends_them(service, scripted, stream):
    tokens = encode("one<|im_start|> 𠮷 two")
    scripted.play(Script([*tokens, 0], 1))
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"stream_options": options, "stop_token_ids": tokens[-1:], "request_id": "7"}
    response = post(service, stream=stream, return_token_ids=True, echo=True, **fields)
    chunks = events(response)[:-2] if stream else [response.json()]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [token for choice in choices for token in choice["token_ids"]] == tokens
    assert [choice["prompt_token_ids"] for choice in choices if "prompt_token_ids" in choice] == [
        [64]
    ]
    assert (choices[-1]["stop_reason"], chunks[-1]["id"]) == (tokens[-1], "cmpl-7")
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks][-1] == len(tokens)


def test_the_engines_own_fields_reach_it(service, scripted):
    scripted.play(Script([0, 0]))
    fields = {"min_tokens": 2, "priority": -1, "bad_words": ["x"], "top_k": 5, "seed": 3}
    assert post(service, **fields).is_success
    assert fields.items() <= scripted.requests[0].items()


def test_prompts_are_scored_as_lm_eval_asks_and_reads_them():
    """It drops the last entry, so there has to be one for the new token, whatever that is."""
    prompts = [encode("The tide is high"), encode("Rain")]
    asked = {"prompt": prompts, "temperature": 0, "logprobs": 1, "seed": 1234, "echo": True}
    with (
        Sglang() as engine,
        Forked("serve", folder("qwen3"), "--engine", f"sglang={engine.url}") as service,
    ):
        engine.loras = ["tuned"]
        for new in (encode(" so"), encode("<|im_end|>"), encode("🦩")[:1], []):
            engine.play(Script(new or [0]))
            choices = complete(service, False, max_tokens=len(new), model="tuned", **asked)
            base = str(folder("qwen3"))
            assert choices == complete(service, True, max_tokens=len(new), model=base, **asked)
            for prompt, (text, _, logprobs) in zip(prompts, choices, strict=True):
                scores = [None, *map(logprob_of, prompt[1:] + new)]
                assert logprobs["token_logprobs"] == scores
                assert [top and max(top.values()) for top in logprobs["top_logprobs"]] == scores
                assert text.startswith(vocabulary("qwen3").decode(prompt))
            assert [each.get("lora_path") for each in engine.requests] == [
                *["tuned"] * 2,
                None,
                None,
            ]


def test_a_prompt_is_cut_only_where_that_is_asked_for(service, scripted):
    scripted.play(Script([0]))
    long = "x" + " y" * 40_000
    for prompt in (long, encode(long), long * 200):
        error = post(service, prompt=prompt).json()["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
    post(service, prompt=long, truncate_prompt_tokens=2)
    post(service, prompt=long, truncate_prompt_tokens=2, truncation_side="right")
    post(service, prompt=long, truncate_prompt_tokens=-1)
    sent = [request["prompt"] for request in scripted.requests]
    assert sent == [encode(" y y"), encode("x y"), encode(" y") * (32768 - 99)]


@pytest.mark.parametrize(
    "fields",
    [
        *({"prompt": bad} for bad in (None, "", [], [[]], [1, "a"], [-1], [True], [1 << 70], 5)),
        {"prompt": ["a"] * 257},
        {"max_tokens": 0},
        {"logprobs": 21},
        {"suffix": "}"},
        {"best_of": 3},
        {"use_beam_search": True},
        {"prompt_logprobs": 0},
        {"prompt_embeds": "AAAA"},
        {"guided_regex": "a+"},
        {"response_format": {"type": "json_object"}},
        {"thinking_token_budget": 0},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_what_cannot_be_done_is_refused_by_name(service, fields):
    response = post(service, **fields)
    assert (response.status_code, [response.json()["error"]["param"]]) == (400, [*fields])


def test_a_stream_that_loses_every_engine_ends_in_an_error(service, scripted):
    scripted.play(Script(encode("on"), end="error"))
    with pytest.raises(openai.APIError, match="The engine failed"):
        complete(service, stream=True)


def test_tokenize_and_detokenize_agree_with_the_tokenizer_and_with_chat(service, scripted):
    theirs = Tokenizer.from_file(f"{folder('qwen3')}/tokenizer.json")
    encoding = theirs.encode(CODE)
    answer = service.http.post("/tokenize", json={"prompt": CODE, "return_token_strs": True}).json()
    count = len(encoding.ids)
    expected = {"tokens": encoding.ids, "token_strs": encoding.tokens, "count": count}
    assert answer == {**expected, "max_model_len": 32768}
    assert service.http.post("/detokenize", json={"tokens": encoding.ids}).json() == {
        "prompt": CODE
    }
    scripted.play(Script([0]))
    service.post()
    answer = service.http.post("/tokenize", json={"messages": QUESTION}).json()
    assert scripted.requests[0]["prompt"][: answer["count"]] == answer["tokens"]
    for path, body in [("/tokenize", {}), ("/detokenize", {"tokens": [1 << 40]})]:
        assert service.http.post(path, json=body).status_code == 400


@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize", "/detokenize"])
def test_the_key_guards_it(gateway, scripted, path):
    scripted.play(Script([0]))
    http, body = gateway("qwen3", "--api-key", KEY).http, {"prompt": "a", "tokens": [1]}
    assert http.post(path, json=body).status_code == 401
    assert http.post(path, json=body, headers={"x-api-key": KEY}).status_code == 200


def test_a_batch_adds_up_the_cached_tokens_of_its_prompts(service, scripted):
    scripted.act(lambda prompt: Script(encode("ok"), cached=len(prompt) - 1))
    usage = post(service, prompt=[[1, 2, 3], [1, 2, 3, 4, 5]], n=2).json()["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]) == (8, {"cached_tokens": 6})
