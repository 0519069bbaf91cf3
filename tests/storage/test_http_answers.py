"""Pauses, redirects and encodings, as web servers and buckets send them."""

import base64
import gzip
import random
import time
from email.utils import formatdate

import pytest

from ocl_data import open_shards, write_shards
from ocl_data.errors import StorageError
from ocl_data.storage import addresses, http, pauses
from ocl_data.storage.store import Store

DATA = random.Random(0).randbytes(3000) + bytes(3 << 20)
SIGNATURE = "Credential=key%2F2024%2fs3&At=10%3A00&Signature=a%7Eb%2Bc%3D+d"


@pytest.fixture
def server(tmp_path, serve):
    (tmp_path / "file").write_bytes(DATA)
    return serve(tmp_path)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"retry-after": formatdate(1030, usegmt=True), "date": formatdate(1000, usegmt=True)}, 30),
        ({"Retry-After": "Thu Jan  1 00:01:00 1970", "Date": formatdate(20, usegmt=True)}, 40),
        ({"Retry-After": formatdate(1000, usegmt=True)}, 0),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"RateLimit": '"resolvers";r=10;t=55'}, 0),
        *[({"Retry-After": text}, 0) for text in ("", "-1", "nan", "inf", "soon")],
    ],
)
def test_the_pause_that_headers_ask_for(headers, seconds):
    assert pauses.asked_for(headers) == seconds


@pytest.mark.parametrize("status", [429, 503])
def test_a_pause_holds_back_every_request_to_its_host(server, serve, tmp_path, status):
    arrivals, client, other = [], Store().client(server.url), serve(tmp_path)

    def limit(request):
        arrivals.append(time.monotonic())
        return len(arrivals) == 1 and (status, {"Retry-After": "0.4"}, b"")

    server.intercept = limit
    with pytest.raises(Exception, match=str(status)):
        client.read_and_wait(f"{server.url}/file", 0, 1)
    waiting = [http.submit(client.read(f"{server.url}/file", n, n + 1)) for n in range(8)]
    assert not pauses._left(other.url) > 0
    assert b"".join(request.result(30).data for request in waiting) == DATA[:8]
    assert min(arrivals[1:]) >= arrivals[0] + 0.4


def test_a_pause_that_is_too_long_is_an_error_and_blocks_nothing(server):
    server.intercept = lambda request: (429, {"Retry-After": 86400}, b"")
    with pytest.raises(StorageError, match="asks for a pause of 86400 s"):
        Store().read(f"{server.url}/file")
    server.intercept = lambda request: None
    assert Store().read(f"{server.url}/file") == DATA
    assert len(server.requests) == 2


@pytest.mark.parametrize("how", ["direct", "relative", "absolute"])
def test_a_signed_url_is_sent_as_given(server, how):
    signed, seen = f"/fil%65?{SIGNATURE}", []

    def redirect(request):
        seen.append(request.path)
        where = server.url * (how == "absolute") + signed
        return request.path == "/start" and (307, {"Location": where}, b"")

    server.intercept = redirect
    url = server.url + (signed if how == "direct" else "/start")
    assert Store().read_range(url, 5, 50) == DATA[5:50]
    assert seen[-1] == signed


def test_what_cannot_be_sent_is_escaped():
    assert addresses.exact("http://a/b c/ü/5%/x/../y").raw_path == "/b%20c/%C3%BC/5%25/y"


@pytest.mark.parametrize(
    ("user", "options"),
    [
        ("me:hunter2@", {}),
        ("", {"headers": {"Authorization": "Bearer hunter2"}}),
        ("", {"headers": {"X-Api-Key": "hunter2"}}),
        ("", {"cookies": {"session": "hunter2"}}),
        ("", {"client_kwargs": {"headers": {"X-Api-Key": "hunter2"}}}),
    ],
)
def test_credentials_follow_redirects_within_their_site_only(
    server, serve, tmp_path, user, options
):
    other, told = serve(tmp_path), []
    steps = {"/start": f"{server.url}/next", "/next": f"{other.url}/file"}

    def redirect(request):
        text = str(request.headers)
        told.append("hunter2" in text or base64.b64encode(b"me:hunter2").decode() in text)
        return request.path in steps and (302, {"Location": steps[request.path]}, b"")

    server.intercept = other.intercept = redirect
    url = server.url.replace("//", f"//{user}")
    assert Store(options).read_range(f"{url}/start", 5, 50) == DATA[5:50]
    assert told == [True, True, False]


def test_a_redirect_loop_is_an_error_at_once(server):
    server.intercept = lambda request: (302, {"Location": "/file"}, b"")
    with pytest.raises(StorageError, match="redirects more than 10 times"):
        Store().read(f"{server.url}/file")
    assert len(server.requests) == 11


def test_a_redirect_whose_signature_expired_is_asked_for_again(server):
    places = ["/file", "/old"]

    def answer(request):
        if request.path == "/start":
            return 302, {"Location": places.pop()}, b""
        return request.path == "/old" and (403, {}, b"<Message>Request has expired</Message>")

    server.intercept = answer
    assert Store().read(f"{server.url}/start") == DATA
    with pytest.raises(StorageError, match="refused"):
        Store().read(f"{server.url}/old")
    assert server.requests == ["start", "old", "start", "file", "old"]


def gzipping(root, ranges):
    """Answers as a bucket does for files that were uploaded with `Content-Encoding: gzip`."""

    def answer(request):
        if not (path := root / request.path[1:]).is_file():
            return None
        data, headers = path.read_bytes(), {"Content-Encoding": "gzip"}
        body = gzip.compress(data[:100], 1, mtime=0) + gzip.compress(data[100:], 1, mtime=0)
        if not (ranges and request.headers["Range"]):
            return 200, headers, body
        start, _, last = request.headers["Range"].removeprefix("bytes=").partition("-")
        if not (part := body[int(start) : int(last or len(body)) + 1]):
            return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
        span = f"bytes {start}-{int(start) + len(part) - 1}/{len(body)}"
        return 206, headers | {"Content-Range": span}, part

    return answer


@pytest.mark.parametrize("ranges", [False, True])
def test_a_gzip_encoding_is_undone(server, tmp_path, ranges):
    server.intercept, store, url = gzipping(tmp_path, ranges), Store(), f"{server.url}/file"
    assert store.read(url) == DATA
    assert b"".join(store.chunks(url, 77)) == DATA[77:]
    for start in (0, 90, 2900, 2 << 20, len(DATA) - 10, len(DATA) + 10):
        assert store.read_range(url, start, start + 200) == DATA[start : start + 200]
    write_shards(({"x": n} for n in range(5)), tmp_path / "split")
    assert [sample["x"] for sample in open_shards(f"{server.url}/split")] == list(range(5))


def test_a_gz_file_that_is_labelled_gzip_stays_compressed(server):
    body = gzip.compress(b"tar")
    server.intercept = lambda request: (200, {"Content-Encoding": "gzip"}, body)
    assert Store().read(f"{server.url}/a.tar.gz") == body


@pytest.mark.parametrize(
    ("name", "body"), [("gzip", gzip.compress(DATA[:99])[:-4]), ("gzip", b"plain"), ("br", b"?")]
)
def test_an_encoding_that_cannot_be_undone_is_named(server, monkeypatch, name, body):
    monkeypatch.setenv("OCL_DATA_RETRIES", "0")
    server.intercept = lambda request: (200, {"Content-Encoding": name}, body)
    with pytest.raises(StorageError, match=rf"\b{name}\b"):
        Store().read(f"{server.url}/file")
