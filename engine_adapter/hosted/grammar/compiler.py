"""Compiles structural tags to grammars, with a cache, and without stalling the batch.

Each tag is compiled twice. First a process that can be killed proves that the tag compiles within
its time and memory. Then a thread here compiles it for use. Sending the first result over would
cost more: xgrammar's serialised form is quadratic in the rules, and takes gigabytes at 64 tools.

The compilers share a quarter of the host's memory. Tags wait for them in a bounded queue, and a tag
is dropped from the queue when the last request for it has gone.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path

import orjson
import psutil
from cachetools import LRUCache, TTLCache
from tokenizers import Tokenizer

from engine_adapter.hosted.grammar import compiler_process
from engine_adapter.hosted.grammar.constraint import CompiledTag, GrammarError

COMPILE_SECONDS = 20.0

_MOST_PENDING, _MOST_PENDING_BYTES = 1024, 128 << 20
_MOST_CACHE_BYTES = 512 << 20
_FAILURES = 4096
_FAILURE_SECONDS = 600.0  # a tag may have run out of time only because the machine was busy
_START_SECONDS = 120.0  # for the process to import its libraries, on a busy machine


class CompilersBusy(Exception):
    """The queue is full. The request can be sent again."""


@dataclass(frozen=True, slots=True)
class MemoryShares:
    compilers: int  # how many run at once
    each: int  # the bytes that one may take
    cache: int  # the bytes of compiled grammars that are kept


def share_memory(host: int) -> MemoryShares:
    """Even a small host gets two compilers of 1 GiB, so that one slow tag holds up no other."""
    each = min(max(host // 16, 1 << 30), 4 << 30)
    compilers = min(max(host // 4 // each, 2), 8)
    return MemoryShares(compilers, each, cache=min(host // 32, _MOST_CACHE_BYTES))


def host_memory(limit_file: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    """The machine's memory in bytes, or the container's limit if that is less."""
    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # there is no cgroup, or its limit is "max"
        total = min(total, int(limit_file.read_text()))
    return total


@dataclass(slots=True)
class _Pending:
    """A tag that is queued or being compiled, and a future for each request that waits for it."""

    tag: bytes
    waiters: set[Future[CompiledTag]] = field(default_factory=set)
    has_begun: bool = False


class Compiler:
    def __init__(self, tokenizer_file: Path, size: int, seconds: float = COMPILE_SECONDS) -> None:
        memory = share_memory(host_memory())
        self._arguments = [str(tokenizer_file), str(size), str(memory.each), str(seconds)]
        self._size, self._seconds = size, seconds
        self._lock = threading.Lock()
        # Cap each entry's size, since cachetools raises for one larger than the cache.
        self._cached = LRUCache[bytes, CompiledTag](
            memory.cache, lambda tag: min(tag.compiled.memory_size_bytes, memory.cache)
        )
        self._failed: TTLCache[bytes, str] = TTLCache(_FAILURES, _FAILURE_SECONDS)
        self._pending: dict[bytes, _Pending] = {}
        self._closed = False
        self._process, self._jobs = self._start()
        self._threads = ThreadPoolExecutor(memory.compilers, "grammar", _yield_to_the_batch)
        self._vocabulary = self._threads.submit(
            lambda: compiler_process.describe(Tokenizer.from_file(str(tokenizer_file)), size)
        )

    def compile(self, tag: str) -> Future[CompiledTag]:
        """A future of the grammar, which may fail with `GrammarError` or `CompilersBusy`.

        Requests for the same tag share the work. Each has its own future, to cancel if it ends.
        """
        text = tag.encode(errors="replace")
        key = blake2b(text, digest_size=16).digest()
        waiter: Future[CompiledTag] = Future()
        with self._lock:
            if key in self._cached:
                waiter.set_result(self._cached[key])
            elif reason := self._failed.get(key):
                waiter.set_exception(GrammarError(reason))
            elif key in self._pending:
                self._pending[key].waiters.add(waiter)
            elif self._has_room(text):
                self._threads.submit(self._serve, key)
                self._pending[key] = _Pending(text, {waiter})
            else:
                waiter.set_exception(CompilersBusy("too many grammars are waiting to be compiled"))
        waiter.add_done_callback(lambda _: self._leave(key, waiter))
        return waiter

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()
        self._threads.shutdown()  # whatever is still queued now fails at once

    def _has_room(self, tag: bytes) -> bool:
        held = sum(len(pending.tag) for pending in self._pending.values())
        return len(self._pending) < _MOST_PENDING and held + len(tag) <= _MOST_PENDING_BYTES

    def _leave(self, key: bytes, waiter: Future[CompiledTag]) -> None:
        """Remove a waiter. A compile that has begun goes on, since the client may retry."""
        with self._lock:
            if pending := self._pending.get(key):
                pending.waiters.discard(waiter)
                if not pending.waiters and not pending.has_begun:
                    del self._pending[key]

    def _serve(self, key: bytes) -> None:
        with self._lock:
            if (pending := self._pending.get(key)) is None or pending.has_begun:
                return  # its requests left, and perhaps a later one has queued it again
            pending.has_begun = True
        outcome: CompiledTag | Exception
        try:
            outcome = self._compile(pending.tag)
        except Exception as error:
            outcome = error
        with self._lock:
            del self._pending[key]
            if isinstance(outcome, CompiledTag):
                self._cached[key] = outcome
            elif isinstance(outcome, GrammarError):
                self._failed[key] = str(outcome)
        for waiter in filter(Future.set_running_or_notify_cancel, pending.waiters):
            if isinstance(outcome, CompiledTag):
                waiter.set_result(outcome)
            else:
                waiter.set_exception(outcome)

    def _compile(self, tag: bytes) -> CompiledTag:
        try:
            job = self._open_job()
        except OSError:  # the process has died since the last grammar, and is started again
            job = self._open_job()
        began, reply = time.monotonic(), b""
        with job, job.makefile("rb") as stream, suppress(OSError):
            job.sendall(tag)
            job.shutdown(socket.SHUT_WR)
            reply = stream.read()

        if reply.startswith(compiler_process.COMPILED):
            compiler = compiler_process.compiler_for(self._vocabulary.result())
            compiled = compiler.compile_structural_tag(tag.decode())  # it releases the GIL
            return CompiledTag(compiled, frozenset(orjson.loads(reply[1:])), self._size)
        if reply:
            raise GrammarError(f"invalid structural tag: {reply[1:].decode()}")
        if self._closed or self._process.poll() is not None:
            raise ConnectionError("the grammar compiler was stopped")
        if time.monotonic() - began > self._seconds / 2:
            problem = f"did not compile in {self._seconds:g} s"
        else:
            problem = "crashed the grammar compiler"
        raise GrammarError(f"the structural tag {problem}; simplify its schema")

    def _open_job(self) -> socket.socket:
        """A socket to a fork that is ready for one tag."""
        ours, theirs = socket.socketpair()
        process = self._process
        try:
            with theirs, self._lock:
                socket.send_fds(self._jobs, [b"."], [theirs.fileno()])
            ours.settimeout(_START_SECONDS + self._seconds)
            if ours.recv(1) != compiler_process.STARTED:
                raise ConnectionError("the grammar compiler did not start")
        except OSError:
            ours.close()
            with self._lock:
                if process is self._process and not self._closed:
                    self._stop()
                    self._process, self._jobs = self._start()
            raise
        return ours

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", compiler_process.__name__, *self._arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # xgrammar's warnings quote the client's schema
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,
            )
        return process, ours

    def _stop(self) -> None:
        self._jobs.close()
        if self._process.returncode is None:  # once it is reaped, its id may be someone else's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _yield_to_the_batch() -> None:
    if sys.platform == "linux":  # only on Linux does nice() apply to one thread
        os.nice(compiler_process.NICENESS)
