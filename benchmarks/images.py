"""What costly images take of a gateway's memory, and of other requests' time.

python -m benchmarks.images
"""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from tests.support.images import data_url, drawn, seeing, user, vast_webp
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import Service
from tests.support.turns import turn

AT_ONCE = 8
LARGE = {
    "WebP, 8192 x 8192": vast_webp(8192, 8192),
    "WebP, 4300 x 4300": vast_webp(4300, 4300),
    "PNG, 8192 x 8192": data_url(drawn(size=(8192, 8192))),
    "Progressive JPEG, 8192 x 8192": data_url(
        drawn(size=(8192, 8192), format="JPEG", progressive=True)
    ),
}
SCREENSHOT = data_url(drawn(size=(1920, 1080)))


def ask(service, *content, timeout=300.0):
    """The status and the seconds. A salt of its own makes each image new to the gateway."""
    began = time.monotonic()
    body = {"messages": [user("chat/completions", *content)], "cache_salt": str(began)}
    response = service.http.post("/v1/chat/completions", json=body, timeout=timeout)
    return response.status_code, time.monotonic() - began


def usage(service):
    """The resident MiB and the CPU seconds of the gateway and its decoders."""
    memory = seconds = 0.0
    for process in (psutil.Process(service.process.pid), *service.descendants()):
        with contextlib.suppress(psutil.Error):
            memory += process.memory_info().rss / 2**20
            seconds += sum(process.cpu_times()[:4])
    return memory, seconds


def measure(service, threads, url, idle):
    large = [threads.submit(ask, service, url) for _ in range(AT_ONCE)]

    def others():
        waits = []
        while not waits or not all(each.done() for each in large):
            waits.append((ask(service, "Hi")[1], ask(service, SCREENSHOT)[1]))
        return waits

    asking, peak = threads.submit(others), 0.0
    while not asking.done():
        peak = max(peak, usage(service)[0] - idle)
        time.sleep(0.01)
    text, screenshot = (f"{1000 * max(each):.0f}" for each in zip(*asking.result(), strict=True))
    return f"{large[0].result()[0]} | {peak:.0f} | {text} | {screenshot}"


def main():
    with ScriptedEngine() as engine, ThreadPoolExecutor(AT_ONCE + 1) as threads:
        engine.play(Script(turn("qwen3_xml", "Hm.", "Fine.")))
        with Service("serve", seeing("qwen3_xml"), "--engine", f"vllm={engine.url}") as service:
            ask(service, "Hi")
            idle, _ = usage(service)
            alone = statistics.median(ask(service, SCREENSHOT)[1] for _ in range(9))
            print(f"A new screenshot alone: {1000 * alone:.0f} ms")
            print("| Eight at once | Status | Peak MiB added | Worst ms: text | screenshot |")
            for name, url in LARGE.items():
                print(f"| {name} | {measure(service, threads, url, idle)} |")
            url = LARGE["PNG, 8192 x 8192"]
            for each in [threads.submit(ask, service, url, timeout=0.3) for _ in range(AT_ONCE)]:
                assert isinstance(each.exception(), httpx.TimeoutException | None)
            time.sleep(0.2)
            _, before = usage(service)
            time.sleep(3)
            print(f"CPU in the 3 s after the clients left: {usage(service)[1] - before:.2f} s")


if __name__ == "__main__":
    main()
