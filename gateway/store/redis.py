"""Responses in a Redis, which several gateways share.

Each operation is one Lua script, so it is atomic and takes one round trip. Beside a hash for each
response, three keys keep the accounts: the times of last use, the sizes, and their sum.
"""

from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from gateway.store.protocol import Column, StoredRow

_TIMEOUT = 3  # seconds

# The 1 in the prefix is the version of the format.
_PRELUDE = """
local prefix, key, ttl = 'burstgate:1:', ARGV[1], tonumber(ARGV[2])
local used, sizes, total = prefix .. 'used', prefix .. 'sizes', prefix .. 'total'
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local function renew(key)
    redis.call('ZADD', used, now, key)
    redis.call('PEXPIRE', prefix .. key, ARGV[2])
end
local function drop(key)
    local found = redis.call('DEL', prefix .. key)
    redis.call('DECRBY', total, redis.call('HGET', sizes, key) or 0)
    redis.call('HDEL', sizes, key)
    redis.call('ZREM', used, key)
    return found
end
"""
_PUT = """
local size, most = tonumber(ARGV[3]), tonumber(ARGV[4])
redis.call('INCRBY', total, 0)  -- a Redis that is out of memory refuses only a script's first write
drop(key)  -- in case this is a retry
while true do
    local oldest = redis.call('ZRANGE', used, 0, 0, 'WITHSCORES')
    local fits = tonumber(redis.call('GET', total)) + size <= most
    if #oldest == 0 or (fits and tonumber(oldest[2]) > now - ttl) then break end
    drop(oldest[1])
end
redis.call('HSET', prefix .. key,
    'previous', ARGV[5], 'input', ARGV[6], 'output', ARGV[7], 'envelope', ARGV[8])
redis.call('HSET', sizes, key, ARGV[3])
redis.call('INCRBY', total, ARGV[3])
renew(key)
"""
_GET = """
local value = redis.call('HGET', prefix .. key, ARGV[3])
if value then renew(key) end
return value
"""
_CHAIN = """
local rows, left = {}, tonumber(ARGV[3])
while key ~= '' and left >= 0 do
    local row = redis.call('HMGET', prefix .. key, 'previous', 'input', 'output')
    if not row[1] then break end
    renew(key)
    rows[#rows + 1], key, left = row, row[1], left - #row[2] - #row[3]
end
return rows
"""
_DELETE = "return drop(key)"


class RedisDatabase:
    errors: tuple[type[Exception], ...] = (redis.RedisError, OSError)
    threads = 8

    def __init__(self, url: str, seconds: float, most_bytes: int) -> None:
        """Raises `ValueError` or `TypeError` for a bad URL."""
        self._milliseconds = max(round(seconds * 1000), 1)
        self._most_bytes = most_bytes
        self._client = redis.Redis.from_url(
            url,
            socket_timeout=_TIMEOUT,
            socket_connect_timeout=_TIMEOUT,
            retry=Retry(NoBackoff(), 1),  # for a connection that a restart has closed
        )
        self._client.connection_pool.make_connection()  # checks the URL's options, with no socket
        self._scripts = {
            body: self._client.register_script(_PRELUDE + body)
            for body in (_PUT, _GET, _CHAIN, _DELETE)
        }

    def check(self) -> None:
        self.get("", "envelope")

    def put(self, key: str, row: StoredRow) -> None:
        self._run(_PUT, key, row.size(), self._most_bytes, *row)

    def get(self, key: str, column: Column) -> bytes | None:
        return self._run(_GET, key, column) or None

    def chain(self, key: str, most_bytes: int) -> list[tuple[str, bytes, bytes]]:
        return [(row[0].decode(), row[1], row[2]) for row in self._run(_CHAIN, key, most_bytes)]

    def delete(self, key: str) -> bool:
        return bool(self._run(_DELETE, key))

    def close(self) -> None:
        self._client.close()

    def _run(self, script: str, key: str, *arguments: str | bytes | int) -> Any:
        return self._scripts[script](args=[key, self._milliseconds, *arguments])
