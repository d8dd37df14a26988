"""Everything that is said to Redis. Each step that must be atomic is one Lua script."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from uuid import uuid4

import msgspec
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from bidsight_service.learning.entries import Packed
from bidsight_service.learning.progress import Progress, Published, load
from bidsight_service.settings import Settings

FAILURES = (RedisError, RedisClusterException, OSError)
"""What Redis being down, slow or full looks like."""
TIMEOUT = 2.0
LEASE = 3.0
"""Seconds of silence after which a standby takes over from the active learner."""
MAX_DEAD_LETTERS = 1000

Entry = tuple[bytes, dict[bytes, bytes]]

_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": TIMEOUT,
    "socket_connect_timeout": TIMEOUT,
    "retry": Retry(NoBackoff(), 1),  # Once, for a connection that went stale.
    "max_connections": 2**16,
}

# The flag lets the learner work, and so free memory, when Redis is full.
_PRELUDE = """#!lua flags=allow-oom
local stream, state, dead = KEYS[1], KEYS[2], KEYS[3]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function number(field) return tonumber(redis.call('HGET', state, field)) or 0 end
"""
_APPEND = """#!lua
local stream, state = KEYS[1], KEYS[2]
local held, unread = unpack(redis.call('HMGET', state, 'held', 'unread_weight'))
local used, taken = (tonumber(held) or 0) + (tonumber(unread) or 0), {}
for i = 1, #ARGV, 5 do
  local field, payload, weight, surplus, limit = unpack(ARGV, i, i + 4)
  local fits = used + weight <= tonumber(limit)
  if fits then
    redis.call('XADD', stream, '*', field, payload)
    redis.call('HINCRBY', state, 'unread_weight', weight)
    redis.call('HINCRBY', state, 'unread_surplus', surplus)
    used = used + weight
  else
    redis.call('HSET', state, 'refused', redis.call('TIME')[1])
  end
  table.insert(taken, fits and 1 or 0)
end
return taken
"""
_LEASE = """
local owner, duration = unpack(ARGV)
if redis.call('HGET', state, 'owner') ~= owner and number('expires') > now then return nil end
redis.call('HSET', state, 'owner', owner, 'expires', now + duration)
return {now, redis.call('HGET', state, 'commit') or '', redis.call('XLEN', stream)}
"""
_COMMIT = """
local c = cjson.decode(ARGV[1])
local last = redis.call('HGET', state, 'commit') or ''
if last == c.name then return 1 end
if last ~= c.follows or redis.call('HGET', state, 'owner') ~= ARGV[2] then return 0 end
redis.call('XTRIM', stream, 'MINID', c.keep_from)
for _, letter in ipairs(c.dead_letters) do
  redis.call('XADD', dead, 'MAXLEN', ARGV[3], '*', unpack(letter))
end
for _, model in ipairs(c.dropped_models) do redis.call('HDEL', state, 'model:' .. model) end
redis.call('HSET', state, 'commit', c.name, 'held', c.held, unpack(ARGV, 4))
if redis.call('XLEN', stream) <= c.entries then
  redis.call('HDEL', state, 'unread_weight', 'unread_surplus')
else
  redis.call('HSET', state, 'unread_weight', number('unread_weight') - c.read_weight,
                            'unread_surplus', number('unread_surplus') - c.read_surplus)
end
return 1
"""
_REPORT = """
return {now, number('expires'), redis.call('HGET', state, 'progress') or '{}',
        redis.call('XLEN', stream) + number('unread_surplus'),
        number('held') + number('unread_weight'), number('refused')}
"""


class Commit(msgspec.Struct, kw_only=True):
    """One step of the learner. It applies only on top of the step that it follows, and once."""

    name: str
    follows: str
    entries: int = 0
    held: int = 0
    """The bytes that the entries read and not yet trimmed take, in Redis and in the learner."""
    keep_from: str = "0-0"
    read_weight: int = 0
    read_surplus: int = 0
    dead_letters: list[list[str]] = []
    dropped_models: list[str] = []


class Lease(NamedTuple):
    """What the active learner is told when it renews its claim."""

    now: float
    commit: str
    """The name of the last commit."""
    length: int


class Report(NamedTuple):
    """How one shard stands."""

    now: float
    has_learner: bool
    progress: Progress
    unread_events: int
    memory: int
    refused: float
    """When an entry last did not fit within the memory limit."""


class Store:
    """One namespace on a Redis server or cluster. It connects when it is first used."""

    def __init__(self, settings: Settings) -> None:
        self.shards = settings.shards
        self.memory = settings.learning_memory
        self._namespace = settings.namespace
        self._url = settings.redis.get_secret_value() if settings.redis else ""
        self._single: Redis | None = None
        self._client: Any = None
        self._owner = uuid4().hex

    def shard_of(self, id: str | int) -> int:
        return zlib.crc32(str(id).encode()) % self.shards

    def key(self, name: str, shard: int | None = None) -> str:
        """The braces keep a shard's keys on one node of a cluster."""
        part = "" if shard is None or self.shards == 1 else f":{shard}/{self.shards}"
        return f"bidsight:{{{self._namespace}{part}}}:{name}"

    async def close(self) -> None:
        for client in filter(None, {self._single, self._client}):
            await client.aclose()

    async def append(self, shard: int, entries: Sequence[tuple[Packed, float]]) -> list[bool]:
        """Add each entry if it fits within its share of the memory limit, and say which did."""
        arguments: list[bytes | int] = []
        for entry, share in entries:
            limit = int(self.memory * share)
            arguments += entry.field, entry.payload, entry.weight, entry.surplus, limit
        return list(map(bool, await self._run(_APPEND, shard, *arguments)))

    async def report(self, shard: int) -> Report:
        now, expires, data, events, memory, refused = await self._run(_PRELUDE + _REPORT, shard)
        progress = load(data, Progress)
        unread = max(events - progress.entries, 0)
        return Report(now / 1e3, expires > now, progress, unread, memory, refused)

    async def published(self) -> Published | None:
        data = await (await self._connect()).get(self.key("published"))
        return load(data, Published) if data else None

    async def publish(self, published: Published) -> None:
        script = "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], ARGV[1])"
        client = await self._connect()
        await client.eval(script, 1, self.key("published"), msgspec.json.encode(published))

    async def lease(self, shard: int, duration: float = LEASE) -> Lease | None:
        """Become or stay the shard's active learner, unless another one is."""
        reply = await self._run(_PRELUDE + _LEASE, shard, self._owner, int(duration * 1e3))
        return reply and Lease(reply[0] / 1e3, reply[1].decode(), reply[2])

    async def read(self, shard: int, after: str, until: str, count: int) -> list[Entry]:
        client = await self._connect()
        return list(await client.xrange(self.key("events", shard), f"({after}", until, count))

    async def model(self, shard: int, name: str) -> bytes | None:
        client = await self._connect()
        state: bytes | None = await client.hget(self.key("state", shard), f"model:{name}")
        return state

    async def commit(
        self, shard: int, progress: Progress, commit: Commit, models: dict[str, bytes]
    ) -> bool:
        """Store a step whole, or return False if another learner has taken over."""
        fields: list[str | bytes] = ["progress", msgspec.json.encode(progress)]
        for name, state in models.items():
            fields += f"model:{name}", state
        arguments = (msgspec.json.encode(commit), self._owner, MAX_DEAD_LETTERS, *fields)
        return bool(await self._run(_PRELUDE + _COMMIT, shard, *arguments))

    async def _run(self, script: str, shard: int, *arguments: str | bytes | int) -> Any:
        keys = [self.key(name, shard) for name in ("events", "state", "dead")]
        return await (await self._connect()).eval(script, len(keys), *keys, *arguments)

    async def _connect(self) -> Any:
        """The client for the kind of server that the URL turns out to name."""
        if self._client is None:
            # Kept between attempts, since setting up TLS again would hold up scoring.
            self._single = self._single or Redis.from_url(self._url, **_OPTIONS)
            info = await self._single.info()
            if int(str(info["redis_version"]).partition(".")[0]) < 7:
                raise RedisError(f"Redis is {info['redis_version']}, and 7.0 or later is needed")
            if not info.get("cluster_enabled"):
                self._client = self._single
            self._client = self._client or RedisCluster.from_url(self._url, **_OPTIONS)
        return self._client
