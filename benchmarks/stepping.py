"""A scripted engine that steps all its requests together, for vllm-rs and for the gateway.

It speaks three protocols: that of vLLM's engine core, which is msgpack over ZeroMQ, the hosted
engine's batched connection, and vLLM's token route. The caller says when it steps.
"""

import asyncio
import contextlib
import time
from collections import defaultdict

import msgspec
import orjson
import zmq
import zmq.asyncio
from aiohttp import web

from engine_adapter import batched

CONTEXT_LENGTH = 32768
# What vllm-rs needs to be told of an engine core.
READY = {
    **{"max_model_len": CONTEXT_LENGTH, "num_gpu_blocks": 1 << 20, "block_size": 16},
    **{"dp_stats_address": None, "dtype": "bfloat16", "vllm_version": "0.36.0", "world_size": 1},
    **{"data_parallel_size": 1, "tensor_parallel_size": 1, "pipeline_parallel_size": 1},
    **{"decode_context_parallel_size": 1, "data_parallel_rank": 0, "max_num_seqs": 4096},
    **{"max_num_batched_tokens": 1 << 16, "instance_id": "scripted", "supports_lora": False},
    "max_loras": 0,
}


class SteppingEngine:
    def __init__(self):
        self.running = []  # for each request: the function that sends its step, and its id there

    async def step(self, tokens, is_last):
        """Give every running request these tokens, in one message for each connection."""
        by_sender = defaultdict(list)
        for send, request in self.running:
            by_sender[send].append(request)
        if is_last:
            self.running = []
        for send, requests in by_sender.items():
            await send(requests, tokens, is_last)

    @contextlib.asynccontextmanager
    async def serving(self):
        """Yields its URL."""

        async def about(_):
            card = {"id": "scripted", "max_model_len": CONTEXT_LENGTH, "owned_by": "burstgate"}
            return web.json_response({"data": [card]})

        app = web.Application(client_max_size=batched.MAX_BODY_BYTES)
        app.add_routes([web.get("/health", about), web.get("/v1/models", about)])
        app.add_routes([web.get(batched.PATH, self._legs)])
        app.add_routes([web.post("/inference/v1/generate", self._generate)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def join(self, port):
        """Be the engine core of the vllm-rs whose handshake is on this port."""
        context = zmq.asyncio.Context()

        def connected(kind, address):
            socket = context.socket(kind)
            socket.identity = b"\0\0"
            socket.connect(address)
            return socket

        def status(name):
            return msgspec.msgpack.encode({"status": name, "local": False, "headless": True})

        async def send(requests, tokens, is_last):
            results = [[each, tokens, None, None, 0 if is_last else None] for each in requests]
            message = [0, results, None, time.monotonic(), None, requests if is_last else None]
            await outputs.send(msgspec.msgpack.encode(message))

        try:
            handshake = connected(zmq.DEALER, f"tcp://127.0.0.1:{port}")
            await handshake.send(status("HELLO"))
            addresses = msgspec.msgpack.decode(await handshake.recv())["addresses"]
            inputs = connected(zmq.DEALER, addresses["inputs"][0])
            await inputs.send(msgspec.msgpack.encode(READY))
            outputs = connected(zmq.PUSH, addresses["outputs"][0])
            await handshake.send(status("READY"))
            while True:
                kind, request, *_ = await inputs.recv_multipart()
                if kind == b"\0":
                    self.running.append((send, msgspec.msgpack.decode(request)[0]))
        finally:
            context.destroy(linger=0)

    async def _legs(self, request):
        socket = web.WebSocketResponse(max_msg_size=0, compress=False)

        async def send(numbers, tokens, is_last):
            last = {"tokens": tokens, "finish": "stop", "logprobs": None, "cached_tokens": None}
            result = last if is_last else tokens
            await socket.send_bytes(orjson.dumps([(number, result) for number in numbers]))

        await socket.prepare(request)
        async for message in socket:
            number, body = batched.read_request(message.data)
            if body:
                self.running.append((send, number))
        return socket

    async def _generate(self, request):
        await request.read()
        response, ended = web.StreamResponse(), asyncio.Event()

        async def send(_, tokens, is_last):
            finish = "stop" if is_last else None
            choice = {"index": 0, "logprobs": None, "finish_reason": finish, "token_ids": tokens}
            event = {"request_id": "scripted", "choices": [choice], "usage": None}
            data = b"data: %b\n\n" % orjson.dumps(event)
            if is_last:
                await response.write_eof(data + b"data: [DONE]\n\n")
                ended.set()
            else:
                await response.write(data)

        response.content_type = "text/event-stream"
        await response.prepare(request)
        self.running.append((send, None))
        await ended.wait()
        return response
