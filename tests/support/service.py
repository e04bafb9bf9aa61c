"""The real `burstgate` command as a process, read through the OpenAI SDK."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

BURSTGATE = str(Path(sys.executable).with_name("burstgate"))
QUESTION = [{"role": "user", "content": "What is the weather like?"}]


@dataclass
class Reply:
    """One Chat Completions turn. `verdict` is the finish reason or the error's code."""

    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # (name, parsed arguments)
    verdict: str | None = None
    error: dict | None = field(default=None, compare=False)
    usage: object = field(default=None, compare=False)


def unused_port():
    """A free port below the ephemeral range, so that no outgoing connection takes it meanwhile."""
    while True:
        port = 15_000 + secrets.randbelow(17_000)
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port


def wait_until(condition, seconds=30):
    """Poll `condition`. Use this only where another process offers no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def burstgate(*arguments, **options):
    """Run a command that ends by itself."""
    command = [BURSTGATE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180, **options)


class Service:
    """`with Service("serve", folder, ...) as service:` runs it on a free port until the end."""

    def __init__(self, *arguments, ready="/ready", key="unused", program=(BURSTGATE,), **options):
        self.port = unused_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [*program, *map(str, arguments)]
        at = command.index("--") if "--" in command else len(command)
        command[at:at] = ["--port", str(self.port)]
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115 (closed in `close`)
        self.process = self._launch(command, **options)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        try:
            wait_until(lambda: self.process.poll() is not None or self.answers(ready), 600)
            assert self.process.poll() is None, f"it did not start:\n{self.log()[-3000:]}"
        except BaseException:
            self.close()
            raise

    def _launch(self, command, **options):
        return subprocess.Popen(command, stdout=self._log, stderr=self._log, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def answers(self, path):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path, timeout=5).is_success
        return False

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def close(self):
        if self.process.poll() is None:
            family = [psutil.Process(self.process.pid), *self.descendants()]
            self.process.terminate()
            for process in psutil.wait_procs(family, timeout=15)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
        self.client.close()
        self.http.close()
        self._log.close()

    def post(self, **body):
        """A raw Chat Completions request."""
        return self.http.post("/v1/chat/completions", json={"messages": QUESTION, **body})

    def chat(self, messages=QUESTION, *, stream=True, thinking=None, **body):
        """One turn through the SDK. Any other keyword is a field of the request."""
        if thinking is not None:
            body["chat_template_kwargs"] = {"enable_thinking": thinking}
        if stream:
            body["stream_options"] = {"include_usage": True}
        reply, calls = Reply(), []
        try:
            response = self.client.chat.completions.create(
                model="any", messages=messages, stream=stream, extra_body=body, timeout=300
            )
            for chunk in response if stream else [response]:
                reply.usage = chunk.usage or reply.usage
                for choice in chunk.choices:
                    _absorb(reply, calls, choice.delta if stream else choice.message)
                    reply.verdict = choice.finish_reason or reply.verdict
        except openai.APIError as error:
            assert isinstance(error.body, dict), f"an error with no type: {error!r}"
            assert reply.verdict is None, "an error came after a finish reason"
            reply.verdict, reply.error = error.body["code"], error.body
        reply.calls = [(name, _parsed(arguments)) for name, arguments in calls]
        return reply


def _absorb(reply, calls, message):
    reply.reasoning += getattr(message, "reasoning", None) or ""
    reply.content += message.content or ""
    for call in message.tool_calls or ():
        if call.id:
            calls.append([call.function.name, ""])
        calls[-1][1] += call.function.arguments


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def events(response):
    """The data of each event in a finished SSE response: JSON, or the text `[DONE]`."""
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [_parsed(line) for line in lines]
