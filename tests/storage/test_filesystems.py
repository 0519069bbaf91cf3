"""Buffered files, chained URLs, and the real `HfFileSystem` against a mock hub."""

import itertools
import json
import math
import threading
import time
from collections import Counter
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ocl_data import open_shards, write_shards
from ocl_data.errors import ConfigError, NotFoundError, StorageError
from ocl_data.storage.store import Store
from tests.storage.test_remote import epoch
from tests.support.data import assert_same

REPO = "hf://datasets/lab/shapes"


@pytest.fixture
def root(tmp_path):
    rng = np.random.default_rng(0)
    samples = ({"x.npy": rng.random(2000)} for _ in range(24))
    write_shards(samples, tmp_path / "split", samples_per_shard=8)
    return tmp_path


def size_of(root):
    return sum(path.stat().st_size for path in root.glob("split/*.tar"))


def test_buffered_files_do_not_read_ahead(root):
    fetched = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            data = (root / self.path).read_bytes()[start:end]
            fetched.append(len(data) * self.path.endswith(".tar"))
            return data

    class Buffered(AbstractFileSystem):
        protocol = "buffered"

        def info(self, path):
            name = self._strip_protocol(path)
            return {"name": name, "size": (root / name).stat().st_size, "type": "file"}

        def _open(self, path, mode, **options):
            return File(self, path, mode)

    fsspec.register_implementation("buffered", Buffered, clobber=True)
    assert_same(epoch("buffered://split"), epoch(root / "split"))
    assert 0 < sum(fetched) <= size_of(root)


@pytest.mark.parametrize("links", ["simplecache::", "blockcache::filecache::"])
def test_the_caches_of_a_chained_url_are_left_out(root, serve, links):
    server, keys = serve(root), []
    server.intercept = lambda request: keys.append(request.headers["X-Key"])
    options = {"http": {"headers": {"X-Key": "k"}}, "simplecache": {"cache_storage": "TMP"}}
    assert_same(epoch(f"{links}{server.url}/split", storage_options=options), epoch(root / "split"))
    assert server.bytes_sent() <= size_of(root) and set(keys) == {"k"}


@pytest.mark.parametrize(
    "url", ["zip://a::file:///all.zip", "tar://*.tar::all.tar", "simplecache::zip://a::memory://b"]
)
def test_other_chains_are_refused(url):
    for read in (open_shards, Store().read):
        with pytest.raises(ConfigError, match="chained URL"):
            read(url)


def test_a_cache_size_of_zero_keeps_no_shards(root, serve, monkeypatch):
    monkeypatch.setenv("OCL_DATA_CACHE_SIZE", "1GB")
    epoch(f"{serve(root).url}/split", cache_dir=root / "cache", cache_size=0)
    assert sum(path.stat().st_size for path in root.glob("cache/**/*") if path.is_file()) < 16000
    with pytest.raises(ConfigError, match="set it to 0"):
        Store(cache_size=-1)


@pytest.fixture
def hub(root, serve, monkeypatch):
    """A private dataset whose files are redirects to signed URLs on another host."""
    hub, hub_files = serve(root), serve(root)
    nowhere = "http://127.0.0.1:9"  # Where a request goes that ignores `endpoint`.
    defaults = {
        "ENDPOINT": nowhere,
        "HUGGINGFACE_CO_URL_TEMPLATE": nowhere + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    monkeypatch.setenv("OCL_DATA_RETRIES", "2")
    for name, value in defaults.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    hub.files, hub.limits = hub_files, []
    hub.options = {"endpoint": hub.url, "token": "hf_dummy"}

    def entry(path):
        kind, name = "file" if path.is_file() else "directory", str(path.relative_to(root))
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": "0"}

    def answer(request):
        path = unquote(urlsplit(request.path).path)
        name = path.partition("/main")[2].strip("/")
        if request.headers["Authorization"] != "Bearer hf_dummy":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not (root / name).exists():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if "/resolve/" in path:
            redirect = 302, {"Location": f"{hub_files.url}/{name}?Signature=a%7E%2F"}, b""
            return hub.limits.pop() if hub.limits else redirect
        pattern = "**/*" if "recursive=true" in request.path.lower() else "*"
        found = list(map(entry, (root / name).glob(pattern))) if "/tree/" in path else {"id": "x"}
        return 200, {}, json.dumps(found).encode()

    def check(request):
        wrong = request.headers["Authorization"] or not request.path.endswith("=a%7E%2F")
        return wrong and (403, {}, b"")

    hub.intercept, hub_files.intercept = answer, check
    return hub


@pytest.mark.timeout(120)
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_from_the_hub_equal_local_ones(root, hub, workers):
    hub.limits.append((429, {"Retry-After": "0.1"}, b""))
    options = {"multiprocessing_context": "fork"} if workers else {}
    remote = epoch(f"{REPO}/split", workers, storage_options=hub.options, cache_size=0, **options)
    assert_same(remote, epoch(root / "split"))
    assert 0 < hub.files.bytes_sent() <= size_of(root)
    assert sum(name.startswith("api/") for name in hub.requests) < 8


def test_the_hub_is_listed_and_read_as_it_is_now(root, hub):
    store = Store(hub.options)
    assert len(open_shards(f"{REPO}/spl*", storage_options=hub.options)) == 24
    for data in (b"short", b"longer than before"):
        (root / "split" / "note").write_bytes(data)
        assert store.read(f"{REPO}/split/note") == data
        assert store.sizes(f"{REPO}/split")["note"] == len(data)
    assert store.read_optional(f"{REPO}/absent/note") is None


def test_a_wrong_token_for_the_hub_fails_at_once(hub):
    with pytest.raises((NotFoundError, StorageError), match="token"):
        Store(hub.options | {"token": "hf_wrong"}).read(f"{REPO}/split/ocl-manifest.json")
    assert len(hub.requests) == 1


def resolved(hub):
    return sum("/resolve/" in name and name.endswith(".tar") for name in hub.requests)


@pytest.fixture
def many(root):
    write_shards(
        ({"x.npy": np.full(3000, n)} for n in range(120)), root / "many", samples_per_shard=40
    )
    return f"{REPO}/many"


def test_a_default_epoch_keeps_the_shards_of_the_hub(root, hub, many, monkeypatch):
    monkeypatch.delenv("OCL_DATA_CACHE", raising=False)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: root / "default")
    open_shards(many, storage_options=hub.options)[0]
    assert hub.files.bytes_sent() < 30_000  # One look fetches no whole shard.
    hub.requests.clear()
    assert_same(epoch(many, storage_options=hub.options), epoch(root / "many"))
    assert resolved(hub) <= 6 and len(list(root.glob("default/shards/" + "?" * 32))) == 3


def test_ranges_ask_the_hub_once_per_shard_and_again_when_that_expires(root, hub, many):
    options = {"storage_options": hub.options, "cache_size": 0}
    assert_same(epoch(many, **options), epoch(root / "many"))
    assert resolved(hub) == 3 and len(hub.files.requests) > 60
    check, count = hub.files.intercept, itertools.count()
    hub.files.intercept = lambda request: (403, {}, b"") if next(count) == 30 else check(request)
    assert_same(epoch(many, **options), epoch(root / "many"))
    assert 6 < resolved(hub) <= 8


@pytest.mark.timeout(120)
def test_workers_together_stay_within_the_rate_limit(root, hub, many):
    """This hub serves the files itself, so that every range counts."""
    answer, lock, counts, quota = hub.intercept, threading.Lock(), Counter(), 100
    began = time.monotonic()

    def limited(request):
        if "/resolve/" not in request.path or not request.path.endswith(".tar"):
            return answer(request)
        with lock:
            window, passed = divmod(time.monotonic() - began, 3)
            counts[window] += 1
            left = max(quota - counts[window], 0)
        headers = {
            "RateLimit": f'"resolvers";r={left};t={math.ceil(3 - passed)}',
            "RateLimit-Policy": f'"fixed window";"resolvers";q={quota * 3};w=3',
        }
        data = (root / request.path.partition("/main/")[2]).read_bytes()
        if not request.headers["Range"]:
            return 200, headers, data
        start, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
        return 206, headers, data[start : last + 1]

    hub.intercept = limited
    options = {"storage_options": hub.options, "cache_size": 0, "multiprocessing_context": "fork"}
    assert_same(epoch(many, 2, **options), epoch(root / "many"))
    assert sum(counts.values()) > quota >= max(counts.values())
