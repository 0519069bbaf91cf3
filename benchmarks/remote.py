"""COCO training from a loopback server that delays every request."""

import asyncio
import contextlib
import multiprocessing
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import web

from benchmarks.data import Dataset
from benchmarks.loading import ours
from benchmarks.measure import apart, race, table
from ocl_data.shards.limits import Limits
from ocl_data.shards.view import open_catalog
from ocl_data.storage.store import Store

_DELAY = 0.03


def _serve(listener: socket.socket, root: Path, sent: Any) -> None:
    async def answer(request: web.Request) -> web.StreamResponse:
        await asyncio.sleep(_DELAY)
        if not (path := root / request.match_info["path"]).is_file():
            raise web.HTTPNotFound
        size = path.stat().st_size
        start, stop, _ = request.http_range.indices(size)
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        sent.value += len(body)
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}
        return web.Response(body=body, status=206, headers=headers)

    application = web.Application()
    application.router.add_get("/{path:.*}", answer)
    web.run_app(application, sock=listener, print=None, access_log=None)


@contextlib.contextmanager
def served(split: Path) -> Iterator[tuple[str, Any]]:
    """The split's URL, and a count of the bytes sent."""
    context = multiprocessing.get_context("fork")
    sent = context.Value("q", 0, lock=False)
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{split.name}"
        server = context.Process(target=_serve, args=(listener, split.parent, sent), daemon=True)
        server.start()
    try:
        yield url, sent
    finally:
        server.kill()


def run(dataset: Dataset, root: Path, rounds: int) -> dict[str, Any]:
    local = ("dataset=coco", "recipe=dinosaur_coco")
    with served(dataset.ours) as (url, sent), tempfile.TemporaryDirectory(dir=root) as cache:
        remote = (*local, f"dataset.train_shards={url}")
        cached = (*remote, f"dataset.cache_dir={cache}")
        ours(dataset, *local)
        apart(lambda: sum(1 for _ in ours(dataset, *remote)))
        fetched = sent.value
        apart(lambda: sum(1 for _ in ours(dataset, *cached)))
        results: dict[str, Any] = race(
            {
                "local": lambda: ours(dataset, *local),
                "30 ms, no cache": lambda: ours(dataset, *remote),
                "30 ms, warm cache": lambda: ours(dataset, *cached),
            },
            rounds + 2,  # These rates differ by little more than a single epoch varies.
        )
    index = open_catalog(dataset.ours, Store(), Limits()).tables[0].indexes[""]
    members = index.arrays["members"]
    needed = int(np.sum(members["size"][members["name"] == index.names.index("image.jpg")]))
    local_rate = results["local"]["per_second"]
    rows = [
        [name, f"{r['per_second'] / local_rate:.0%}", f"{r['first_batch_s']:.2f}"]
        for name, r in results.items()
    ]
    title = f"Remote (without a cache, bytes fetched over bytes needed: {fetched / needed:.3f})"
    table(title, ["", "Share of local speed", "First batch, s"], rows)
    return results | {"fetched_over_needed": fetched / needed}
