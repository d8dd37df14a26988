"""Load on a loopback port: as fast as replies come (wrk), or at a fixed arrival rate."""

import gc
import os
import re
import selectors
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

STAMP = "@" * 16
"""Each request that is sent gets a number of its own in place of this, so that no id repeats."""

_SCRIPT = f"""
local requests, sent, run = {{}}, 0, os.time() % 1000000
function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in file:lines() do requests[#requests + 1] = file:read(tonumber(length)) end
end
function request()
  sent = sent + 1
  local stamp = string.format("%06d%010d", run, sent)
  return (requests[sent % #requests + 1]:gsub("{STAMP}", stamp))
end
"""


def http_request(path: str, body: bytes, json_length: int | None = None) -> bytes:
    """The bytes of a POST."""
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    if json_length is not None:
        head += f"Inference-Header-Content-Length: {json_length}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def closed_loop(port: int, requests: Sequence[bytes], connections: int, seconds: int) -> int:
    """Keep every connection busy, and return the number of replies. All must be 200."""
    with tempfile.TemporaryDirectory() as folder:
        script, data = Path(folder, "load.lua"), Path(folder, "requests")
        script.write_text(_SCRIPT)
        data.write_bytes(b"".join(b"%d\n%b" % (len(request), request) for request in requests))
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", script]
        command = ["wrk", *options, f"http://127.0.0.1:{port}", "--", data]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"Some requests failed:\n{report}")
    return int(re.search(r"(\d+) requests in", report)[1])


def open_loop(
    port: int, requests: Sequence[bytes], rate: float, seconds: float, connections: int = 64
) -> np.ndarray:
    """The latency of each request of a Poisson stream, sent on whichever connection is free.

    A latency counts from when its request was due, so a server that stalls can't hide it by
    holding up the sender. A request still unanswered a second after the end counts as infinite.
    """
    due = np.random.default_rng(0).exponential(1 / rate, int(rate * seconds)).cumsum().tolist()
    latencies = np.full(len(due), np.inf)
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            for _ in range(connections)
        ]
        for connection in idle:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ, bytearray())
        gc.disable()
        stack.callback(gc.enable)
        busy, sent, start = {}, 0, time.perf_counter() + 0.1
        while (sent < len(due) or busy) and (now := time.perf_counter() - start) < due[-1] + 1:
            if idle and sent < len(due) and due[sent] <= now:
                busy[connection := idle.pop()] = sent
                stamp = b"%016d" % (time.time_ns() // 1000)
                connection.sendall(requests[sent % len(requests)].replace(STAMP.encode(), stamp))
                sent += 1
            os.sched_yield()  # This loop spins, and the server may have woken on the same core.
            for key, _ in selector.select(0):
                if _reply_is_whole(key.fileobj, key.data):
                    index = busy.pop(key.fileobj)
                    latencies[index] = time.perf_counter() - start - due[index]
                    idle.append(key.fileobj)
    return latencies


def _reply_is_whole(connection: socket.socket, reply: bytearray) -> bool:
    received = connection.recv(1 << 16)
    if not received:
        raise RuntimeError("The server closed a connection.")
    reply += received
    head, gap, body = reply.partition(b"\r\n\r\n")
    if not gap or len(body) < int(re.search(rb"(?i)content-length: *(\d+)", head)[1]):
        return False
    if not head.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"A request failed: {bytes(reply)}")
    reply.clear()
    return True
