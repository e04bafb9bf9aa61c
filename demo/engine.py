"""The tutorial's stand-in for a model: `python -m demo.engine [PORT]`.

It has no weights, and recites the few lines below. It speaks vLLM's token protocol, so the gateway
in front of it does all that it does for a real engine. It ignores sampling and grammars.

Its vocabulary, in `model/`, is every byte, Qwen3's markers, and the words of these lines.
"""

import asyncio
import itertools
import json
import sys
from pathlib import Path

from aiohttp import web

from parsers import Vocabulary

MODEL = Path(__file__).with_name("model")
VOCABULARY = Vocabulary.from_file(MODEL / "tokenizer.json")
CITIES = ("Oslo", "Cairo", "Lima")
UNLUCKY_CITY = "Lima"  # asked about this one, it ends its turn without leaving its reasoning
BURST_SIZES = (1, 4, 2, 5, 3)  # as uneven as those of speculative decoding
BURST_SECONDS = 0.02
STOP = "<|im_end|>"


def continuation(prompt: str) -> str:
    """What comes next. The prompt may end inside the reply, as it does in a recovery."""
    history, _, written = prompt.rpartition("<|im_start|>assistant\n")
    asked = history.rpartition("<|im_start|>user\n")[2].partition(STOP)[0]
    city = next((city for city in CITIES if city.lower() in asked.lower()), None)
    if "<tool_response>" in asked:
        result = asked.partition("<tool_response>")[2].partition("</tool_response>")[0]
        thought, answer = "The tool has answered.", f"It is {result.strip()}."
    elif city:
        call = json.dumps({"name": "get_weather", "arguments": {"city": city}})
        thought = f"The user wants the weather in {city}. I should call get_weather."
        answer = f"<tool_call>\n{call}\n</tool_call>"
        if city == UNLUCKY_CITY and not written:
            return f"<think>\n{thought}{STOP}"
    else:
        thought, answer = "That is not in my script.", "Ask for the weather in Oslo, Cairo or Lima."
    if "</think>" in written:
        return f"{answer}{STOP}"
    return f"<think>\n{thought}\n</think>\n\n{answer}{STOP}".removeprefix(written)


async def generate(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    reply = VOCABULARY.encode(continuation(VOCABULARY.decode(body["token_ids"])))
    unsent = reply[: body["sampling_params"]["max_tokens"]]
    finish = "stop" if unsent == reply else "length"
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    sizes = itertools.cycle(BURST_SIZES)
    while unsent:
        await asyncio.sleep(BURST_SECONDS)
        size = next(sizes)
        burst, unsent = unsent[:size], unsent[size:]
        choice = {"token_ids": burst, "finish_reason": None if unsent else finish}
        await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


async def health(_: web.Request) -> web.Response:
    return web.Response()


async def models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "demo/model", "max_model_len": 32768}]})


def main(port: str = "8001") -> None:
    app = web.Application()
    app.router.add_get("/health", health)
    app.router.add_get("/v1/models", models)
    app.router.add_post("/inference/v1/generate", generate)
    web.run_app(app, host="127.0.0.1", port=int(port), print=None, handler_cancellation=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
