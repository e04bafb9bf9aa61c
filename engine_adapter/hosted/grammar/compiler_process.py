"""The process that test-compiles grammars for `compiler.py`.

xgrammar cannot be interrupted, and never finishes some schemas. So this process loads the
vocabulary once and forks for each grammar, and an alarm kills a fork that takes too long. Each job
is a socket, passed over standard input. That input closes when the engine dies, and this process
then kills its forks and itself.
"""

import os
import re
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import orjson
import psutil
import xgrammar
from tokenizers import Tokenizer

STARTED, COMPILED, REFUSED = b"S", b"C", b"R"
NICENESS = 5  # the batch comes first

_SOURCE_LOCATION = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


def describe(tokenizer: Tokenizer, size: int) -> xgrammar.TokenizerInfo:
    """The vocabulary as xgrammar should see it, with one more id to be its stop token."""
    names = [tokenizer.id_to_token(token) or "" for token in range(size)]
    byte_level = "ByteLevel" in repr(tokenizer.decoder)
    kind = xgrammar.VocabType.BYTE_LEVEL if byte_level else xgrammar.VocabType.BYTE_FALLBACK
    pieces = xgrammar.TokenizerInfo(names, kind, stop_token_ids=[0]).decoded_vocab
    for token, added in tokenizer.get_added_tokens_decoder().items():
        if token < size:
            # xgrammar would accept a special token inside a JSON string, as the text of its name. A
            # leading 0xFF, which no UTF-8 has, makes it match only where a grammar names its id.
            pieces[token] = b"\xff" * added.special + added.content.encode()
    return xgrammar.TokenizerInfo([*pieces, b"\xff"], stop_token_ids=[size])


def compiler_for(vocabulary: xgrammar.TokenizerInfo) -> xgrammar.GrammarCompiler:
    threads = max(1, min(8, (os.cpu_count() or 1) // 2))
    return xgrammar.GrammarCompiler(vocabulary, max_threads=threads, cache_enabled=False)


def named_tokens(tag: object) -> list[int]:
    named, unread = [], [tag]
    while unread:
        match node := unread.pop():
            case {"type": "token", "token": int(token)}:
                named.append(token)
            case dict():
                unread += node.values()
            case list():
                unread += node
    return named


def _compile(
    compiler: xgrammar.GrammarCompiler, job: socket.socket, memory: int, seconds: float
) -> None:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    os.nice(NICENESS)
    with suppress(ValueError, OSError):  # macOS has no such limit
        limit = psutil.Process().memory_info().vms + memory
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    job.sendall(STARTED)
    tag = job.makefile("rb").read()
    try:
        named = named_tokens(orjson.loads(tag))
        compiler.compile_structural_tag(tag.decode())
        reply = COMPILED + orjson.dumps(named)
    except Exception as error:
        reason = _SOURCE_LOCATION.sub("", str(error)).strip()[:500]
        if isinstance(error, MemoryError) or "bad_alloc" in reason:
            reason = f"it needs over {memory >> 20:,} MiB to compile; simplify its schema"
        reply = REFUSED + reason.encode()
    signal.setitimer(signal.ITIMER_REAL, 0)  # do not be killed halfway through the reply
    job.sendall(reply)


def main(tokenizer_file: Path, size: int, memory: int, seconds: float) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks need no reaping
    jobs = socket.socket(fileno=sys.stdin.fileno())
    compiler = compiler_for(describe(Tokenizer.from_file(str(tokenizer_file)), size))
    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(jobs, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as job:
                if os.fork() == 0:
                    try:
                        jobs.close()
                        _compile(compiler, job, memory, seconds)
                    finally:
                        os._exit(0)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
