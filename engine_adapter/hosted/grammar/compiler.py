"""Structural tags to grammars: cached, and compiled where they cannot stall the batch."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import orjson
import xgrammar
from cachetools import LRUCache, TTLCache
from tokenizers import Tokenizer

from engine_adapter.hosted.grammar import compiler_process
from engine_adapter.hosted.grammar.constraint import CompiledTag, GrammarError

COMPILE_SECONDS = 20.0

_PARALLEL = 8
_CACHE_BYTES = 512 << 20
_FAILURES = 4096
_FAILURE_SECONDS = 600.0  # a tag may have run out of time only because the machine was busy
_START_SECONDS = 120.0  # for the process to import its libraries, on a busy machine


class Compiler:
    def __init__(self, tokenizer_file: Path, size: int, seconds: float = COMPILE_SECONDS) -> None:
        self._arguments = [str(tokenizer_file), str(size), str(seconds)]
        self._size, self._seconds = size, seconds
        self._lock = threading.Lock()
        self._cached = LRUCache[bytes, CompiledTag](_CACHE_BYTES, _size_of)
        self._failed: TTLCache[bytes, str] = TTLCache(_FAILURES, _FAILURE_SECONDS)
        self._pending: dict[bytes, Future[CompiledTag]] = {}
        self._closed = False
        self._process, self._jobs = self._start()
        self._threads = ThreadPoolExecutor(_PARALLEL, "grammar")
        self._vocabulary = self._threads.submit(
            lambda: compiler_process.describe(Tokenizer.from_file(str(tokenizer_file)), size)
        )

    def compile(self, tag: str) -> Future[CompiledTag]:
        """The grammar, or a `GrammarError`. Requests for one tag share the future."""
        text = tag.encode(errors="replace")
        key = blake2b(text, digest_size=16).digest()
        with self._lock:
            known: Future[CompiledTag] = Future()
            if key in self._cached:
                known.set_result(self._cached[key])
            elif reason := self._failed.get(key):
                known.set_exception(GrammarError(reason))
            elif key in self._pending:
                known = self._pending[key]
            else:
                known = self._pending[key] = self._threads.submit(self._compile_and_keep, key, text)
            return known

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()
        self._threads.shutdown(cancel_futures=True)

    def _compile_and_keep(self, key: bytes, tag: bytes) -> CompiledTag:
        try:
            grammar = self._compile(tag)
            with self._lock:
                self._cached[key] = grammar
            return grammar
        except GrammarError as error:
            with self._lock:
                self._failed[key] = str(error)
            raise
        finally:
            with self._lock:
                del self._pending[key]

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
            named, _, text = reply[1:].partition(b"\n")
            vocabulary = self._vocabulary.result()
            compiled = xgrammar.CompiledGrammar.deserialize_json(text.decode(), vocabulary)
            return CompiledTag(compiled, frozenset(orjson.loads(named)), self._size)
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


def _size_of(tag: CompiledTag) -> int:
    return min(tag.compiled.memory_size_bytes, _CACHE_BYTES)  # a cache refuses what is larger
