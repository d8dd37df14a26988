"""HTTP by hand, for what a well-behaved client never sends."""

import http.client
import json
import socket
from types import SimpleNamespace


def body_for(*ids):
    return json.dumps({"requests": [{"id": id_, "features": {}} for id_ in ids]}).encode()


def head(*lines, path="/v1/score", version="1.1"):
    return "\r\n".join([f"POST {path} HTTP/{version}", "Host: test", *lines, "", ""]).encode()


def post(body, *lines, **options):
    return head(f"Content-Length: {len(body)}", *lines, **options) + body


class Connection:
    def __init__(self, service):
        self.socket = socket.create_connection(("127.0.0.1", service.port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self):
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        body = self.file.read(int(headers.get("content-length", 0)))
        return SimpleNamespace(status=status, headers=headers, json=json.loads(body or "null"))

    def ids(self):
        """The ids in the next reply, which must be a success."""
        reply = self.reply()
        assert reply.status == 200, reply
        return [result["id"] for result in reply.json["results"]]

    def is_closed(self):
        """Wait for the next byte, and say whether the end came instead."""
        try:
            return self.file.read(1) == b""
        except ConnectionResetError:
            return True
