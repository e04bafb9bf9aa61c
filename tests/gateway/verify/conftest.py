import json
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from gateway.commands.cli import app


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # a run that stops drops its other requests
            super().handle()

    def do_GET(self):
        if self.is_let_in():
            self.send(200, json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not self.is_let_in():
            return
        self.server.bodies.append(body)
        match self.server.reply(body):
            case (status, text):
                self.send(status, text)
            case str(events):
                self.send(200, events, "text/event-stream")
            case message if body.get("stream"):
                self.send(200, stream_of(message), "text/event-stream")
            case message:
                choice = {"message": message, "finish_reason": finish_of(message)}
                self.send(200, json.dumps({"choices": [choice]}))

    def is_let_in(self):
        if not self.path.startswith("/v1/"):
            return self.send(404, '{"detail": "Not Found"}')
        if self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            return self.send(401, '{"error": "Unauthorized"}')
        return True

    def send(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def finish_of(message):
    return "tool_calls" if "tool_calls" in message else "stop"


def stream_of(message):
    """Each text comes in two pieces."""
    deltas = [{"role": "assistant"}]
    for key in message.keys() - {"tool_calls"}:
        deltas += [{key: message[key][:3]}, {key: message[key][3:]}]
    for index, call in enumerate(message.get("tool_calls", ())):
        name, text = call["function"]["name"], call["function"]["arguments"]
        first = {"id": f"c{index}", "function": {"name": name, "arguments": text[:3]}}
        for piece in (first, {"function": {"arguments": text[3:]}}):
            deltas.append({"tool_calls": [{"index": index, **piece}]})
    choices = [{"delta": each} for each in deltas]
    choices.append({"delta": {}, "finish_reason": finish_of(message)})
    events = [json.dumps({"choices": [each]}, ensure_ascii=False) for each in choices]
    return "".join(f"data: {each}\n\n" for each in [*events, "[DONE]"])


@pytest.fixture
def serve():
    """`serve(reply)`. `reply(body)` gives a message, a stream's text, or a status and a body."""

    def start(reply, models=("m",), key=None):
        server = running.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.socket.listen(64)
        server.reply, server.models, server.key, server.bodies = reply, models, key, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        running.callback(server.shutdown)
        return server

    with ExitStack() as running:
        yield start


@pytest.fixture
def verify():
    def run(*arguments, **options):
        return CliRunner().invoke(
            app, ["verify", *map(str, arguments)], catch_exceptions=False, **options
        )

    return run
