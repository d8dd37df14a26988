"""One conformance suite for both transports."""

import gzip
import socket
import threading
from contextlib import contextmanager

import pytest

from bidsight_service.learning.notices import sign
from tests.service.harness import serve, wait_for
from tests.service.learning.parts import redis_of
from tests.service.sockets import Connection, body_for, head, post

TOKEN = "Authorization: Bearer sesame"
UPGRADE = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
MAX_BODY = 300_000


@pytest.fixture(scope="module", params=["direct", "asgi"])
def service(request, bundle_path):
    limits = ["--max-body", MAX_BODY, "--read-timeout", "2s", "--idle-timeout", "3s"]
    env = {"BIDSIGHT_TRANSPORT": request.param, "BIDSIGHT_TOKEN": "sesame"}
    with serve(bundle_path, *limits, "--no-learner", env=env) as running:
        running.client.headers["Connection"] = "close"
        yield running


@pytest.fixture
def connection(service):
    with Connection(service) as opened:
        yield opened


def score(*ids):
    return post(body_for(*ids), TOKEN)


def notice(signature=None):
    query = f"id=a%2F1&type=win&sig={signature or sign('sesame', 'win', 'a/1')}"
    return f"GET /v1/notice?{query} HTTP/1.1\r\nHost: test\r\n\r\n".encode()


def events(*lines, type="win"):
    return post(b'{"events": [{"id": 1, "type": "%b"}]}' % type.encode(), *lines, path="/v1/events")


@contextmanager
def stalled(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def chunked(*chunks):
    framed = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in (*chunks, b""))
    return head(TOKEN, "Transfer-Encoding: chunked") + framed


def test_a_connection_outlives_refusals_and_other_routes(connection):
    for request, status in [
        (score("a"), 200),
        (post(b"{", TOKEN), 400),
        (post(b"", TOKEN), 400),
        (b"GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n", 200),
        (post(body_for("a")), 401),
        (post(body_for("a"), TOKEN + "x"), 401),
        (post(body_for("a"), TOKEN, "Content-Encoding: br"), 415),
        (post(body_for("a"), TOKEN, "Bidsight-Timeout-Ms: 0"), 503),
        (post(body_for("a"), TOKEN, "Bidsight-Timeout-Ms: soon"), 400),
        (post(body_for("a"), TOKEN, "Bidsight-Timeout-Ms: 60000"), 200),
        (post(gzip.compress(body_for("a")), TOKEN, "Content-Encoding: gzip"), 200),
        (post(body_for("a"), TOKEN, "Padding: " + "x" * 8000), 200),
        (post(body_for("a"), TOKEN, path="/v1/scores"), 404),
        (b"GET /v1/score HTTP/1.1\r\nHost: test\r\n\r\n", 405),
        (events(), 401),
        (events(TOKEN, type="click"), 400),
        (notice("0" * 32), 403),
        (score("a"), 200),
    ]:
        connection.send(request)
        reply = connection.reply()
        assert (reply.status, "error" in reply.json) == (status, status != 200), request
        assert reply.headers["content-type"] == "application/json"


@pytest.mark.parametrize("piece", [1, 7, 90, 150, 10**6])
def test_pipelined_replies_keep_their_order_however_the_bytes_are_cut(connection, piece):
    stream = b"".join(
        [score(0), score(1), post(b"{", TOKEN), score(2), chunked(body_for(3)), score(4)] * 5
    )
    for start in range(0, len(stream), piece):
        connection.send(stream[start : start + piece])
    for _ in range(5):
        assert connection.ids() + connection.ids() == [0, 1]
        assert connection.reply().status == 400
        assert connection.ids() + connection.ids() + connection.ids() == [2, 3, 4]


def test_nothing_overtakes_an_event_that_waits_for_redis(service, connection):
    with stalled(redis_of(service)):
        for request in (notice(), score(0), events(TOKEN), score(1)):
            connection.send(request)
            service.client.get("/healthz")  # By now the server has read it.
    reply = connection.reply()
    assert (reply.status, reply.json, reply.headers["content-length"]) == (204, None, None)
    assert connection.ids() == [0]
    assert connection.reply().json == {"accepted": 1}
    assert connection.ids() == [1]


def test_an_event_is_refused_if_redis_stays_silent(service, connection):
    with stalled(redis_of(service)):
        connection.send(events(TOKEN))
        reply = connection.reply()
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    wait_for(lambda: connection.send(events(TOKEN)) or connection.reply().status == 202)


def test_a_body_that_looks_like_a_request_stays_a_body(service, connection):
    connection.send(head(TOKEN, f"Content-Length: {len(score('inner'))}", path="/v1/other"))
    assert connection.reply().status == 404
    connection.send(score("inner"))
    service.status()  # By now the server has read it.
    connection.send(score("outer"))
    assert connection.ids() == ["outer"]


def test_a_body_may_come_long_after_its_head(service, connection):
    request = score(*range(5000))
    for part in (request[:200], request[200:-1], request[-1:]):
        service.status()
        connection.send(part)
    assert connection.ids() == list(range(5000))


def test_expect_continue_is_answered_before_the_body(connection):
    body = body_for("a")
    connection.send(head(TOKEN, f"Content-Length: {len(body)}", "Expect: 100-continue"))
    assert connection.reply().status == 100
    connection.send(body)
    assert connection.ids() == ["a"]


@pytest.mark.parametrize("piece", [1, 10**6])
def test_an_offer_of_http_2_is_declined_and_the_body_still_read(connection, piece):
    stream = post(body_for(0), TOKEN, *UPGRADE) + post(body_for(1), TOKEN, *UPGRADE) + score(2)
    for start in range(0, len(stream), piece):
        connection.send(stream[start : start + piece])
    assert connection.ids() + connection.ids() + connection.ids() == [0, 1, 2]


def test_a_refusal_reaches_a_client_that_sends_all_before_it_reads(connection):
    connection.send(post(bytes(30 * 2**20), TOKEN, "Connection: close"))
    assert connection.reply().status == 413
    assert connection.is_closed()


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (post(body_for("a"), TOKEN, "Connection: close"), 200),
        (post(body_for("a"), TOKEN, version="1.0"), 200),
        (head(TOKEN, f"Content-Length: {MAX_BODY + 1}", "Expect: 100-continue"), 413),
        (post(body_for("a"), TOKEN, "Content-Length: 3"), 400),
        (post(body_for("a"), TOKEN, "Transfer-Encoding: chunked"), 400),
        (post(body_for("a"), TOKEN, "Host: another"), 400),
        (b"POST /v1/score\x00\r\n\r\n", 400),
        (b"CONNECT test:80 HTTP/1.1\r\n\r\n", 400),
        (head(TOKEN)[:-2] + b"Padding: ".ljust(65_500, b"x"), 431),
    ],
    ids=[
        "close",
        "1.0",
        "expect",
        "two lengths",
        "both",
        "hosts",
        "garbage",
        "tunnel",
        "long head",
    ],
)
def test_requests_that_end_the_connection(connection, request_, status):
    connection.send(request_)
    reply = connection.reply()
    assert (reply.status, reply.headers["connection"]) == (status, "close")
    assert connection.is_closed()


def test_the_size_limit_is_exact_for_plain_chunked_and_compressed_bodies(connection):
    for size, status in ((MAX_BODY, 200), (MAX_BODY + 1, 413), (MAX_BODY, 200)):
        body = body_for("a").ljust(size)
        compressed = post(gzip.compress(body), TOKEN, "Content-Encoding: gzip")
        for request in (post(body, TOKEN), chunked(body[:9], body[9:]), compressed):
            connection.send(request)
            assert connection.reply().status == status


def test_slow_and_idle_clients_are_dropped_and_busy_ones_kept(service):
    with (
        Connection(service) as busy,
        Connection(service) as silent,
        Connection(service) as idle,
        Connection(service) as slow_head,
        Connection(service) as slow_body,
        Connection(service) as refused,
    ):
        busy.send(score("a"))
        assert busy.ids() == ["a"]
        idle.send(score("a"))
        assert idle.ids() == ["a"]
        slow_head.send(score("a")[:20])
        slow_body.send(score("a")[:-5])
        refused.send(post(body_for("a"))[:-5])
        assert refused.reply().status == 401
        assert slow_head.reply().status == slow_body.reply().status == 408
        busy.send(score("b"))
        assert busy.ids() == ["b"]
        assert all(client.is_closed() for client in (slow_head, slow_body, refused, silent, idle))
        busy.send(score("c"))
        assert busy.ids() == ["c"]


def test_a_client_that_stops_reading_is_not_served_until_it_reads(service, connection):
    count, rows = 100, 400  # Some 15 MB of replies, more than the kernel's buffers hold.
    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    before = service.metric("bidsight_scored_rows_total")
    requests = [score(*[index] * rows) for index in range(count)]
    scored = sent = 0
    while scored == sent * rows and sent < count:  # One at a time, as the direct path likes them.
        connection.send(requests[sent])
        sent += 1
        scored = service.metric("bidsight_scored_rows_total") - before
    sender = threading.Thread(target=connection.send, args=[b"".join(requests[sent:])])
    sender.start()
    assert service.metric("bidsight_scored_rows_total") - before < count * rows / 2
    assert [connection.ids()[0] for _ in range(count)] == list(range(count))
    sender.join()


@pytest.mark.parametrize(("count", "rest"), [(1, b""), (3, b""), (1, b"POST /v1/sc")])
def test_a_client_that_stops_sending_gets_its_replies(service, connection, count, rest):
    with stalled(redis_of(service)):
        connection.send(events(TOKEN) * count + rest)
        connection.socket.shutdown(socket.SHUT_WR)
        service.client.get("/healthz")  # By now the server has read it.
    assert [connection.reply().status for _ in range(count)] == [202] * count
    assert connection.is_closed()


def test_a_client_that_leaves_early_disturbs_nothing(service):
    for request in (score("a"), score("a")[:-3], chunked(body_for("a"))[:-9]):
        with Connection(service) as leaving:
            leaving.send(request)
    wait_for(lambda: service.score([{"features": {}}]))
    assert "Traceback" not in service.log()
