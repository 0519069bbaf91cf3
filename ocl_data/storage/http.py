"""Ranged and streamed GET requests, checked for status, position and length.

fsspec's HTTP filesystem checks none of these, and reports every failure as a missing file.
"""

import asyncio
import atexit
import contextlib
import re
from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar
from urllib.request import getproxies

import aiohttp
import fsspec.asyn
import yarl

from ocl_data.storage import retry

T = TypeVar("T")
_CONNECTIONS = 64
_CHUNKS_AHEAD = 32
_REQUEST_OPTIONS = ("headers", "auth", "params", "ssl", "proxy", "cookies")


class Chunk(NamedTuple):
    data: bytes
    total: int | None  # The size of the whole file, if the server tells.
    stamp: str  # Changes when the file does; empty if the server gives none.


def submit(work: Coroutine[Any, Any, T]) -> "Future[T]":
    """Run a coroutine on fsspec's I/O thread, which is made anew after a fork."""
    return asyncio.run_coroutine_threadsafe(work, fsspec.asyn.get_loop())


class Client:
    """One connection pool. Takes the options of fsspec's HTTP filesystem."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._session_options = dict(options.get("client_kwargs", {}))
        self._request = {name: options[name] for name in _REQUEST_OPTIONS if name in options}
        self._headers = {"Accept-Encoding": "identity", **self._request.pop("headers", {})}
        self._session: aiohttp.ClientSession | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            options: dict[str, Any] = {
                "connector": aiohttp.TCPConnector(limit=_CONNECTIONS),
                "auto_decompress": False,
                "read_bufsize": 1 << 20,
                "trust_env": bool({"http", "https"} & set(getproxies())),
                "cookie_jar": aiohttp.DummyCookieJar(),
            }
            self._session = aiohttp.ClientSession(**options | self._session_options)
            self._loop = asyncio.get_running_loop()
            atexit.register(self._close)
        return self._session

    def _close(self) -> None:
        if self._session is not None and self._loop is fsspec.asyn.get_loop():
            with contextlib.suppress(Exception):
                submit(self._session.close()).result(1)

    async def chunks(
        self, url: str, start: int, stop: int | None = None, *, signed: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """The bytes from `start` to `stop` or the end. An empty first chunk tells the size."""
        headers, timeout = dict(self._headers), retry.timeout()
        if start or stop is not None:
            headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        async with self._open().get(
            yarl.URL(url, encoded=signed),
            headers=headers,
            timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
            **self._request,
        ) as response:
            position, total = _extent(response, start)
            stamp = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            yield Chunk(b"", total, stamp)
            if response.status == 416:
                return
            async for data in response.content.iter_any():
                first, position = position, position + len(data)
                if position > start:
                    end = None if stop is None else stop - first
                    yield Chunk(data[max(start - first, 0) : end], total, stamp)
                if stop is not None and position >= stop:
                    return
            if total is not None and position < total:
                raise ConnectionError(f"the answer ended at byte {position} of {total}")

    async def read(self, url: str, start: int, stop: int, *, signed: bool = False) -> Chunk:
        """One range. It is short only if the file ends before `stop`."""
        found = [chunk async for chunk in self.chunks(url, start, stop, signed=signed)]
        return found[0]._replace(data=b"".join(chunk.data for chunk in found))

    def read_and_wait(self, url: str, start: int, stop: int) -> Chunk:
        return submit(self.read(url, start, stop)).result()

    def stream(self, url: str, start: int) -> Generator[Chunk, None, None]:
        """`chunks` as a blocking iterator. It reads ahead: aiohttp drops its buffer on a reset."""
        arrived: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue(_CHUNKS_AHEAD)

        async def pump() -> None:
            try:
                async with contextlib.aclosing(self.chunks(url, start)) as chunks:
                    async for chunk in chunks:
                        await arrived.put(chunk)
                await arrived.put(None)
            except Exception as error:
                await arrived.put(error)

        pumping = submit(pump())
        try:
            while (item := submit(arrived.get()).result()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            pumping.cancel()


def _extent(response: aiohttp.ClientResponse, start: int) -> tuple[int, int | None]:
    """Where in the file the body begins, and the file's size."""
    if response.status == 200:  # The whole file, whatever range was asked for.
        return 0, response.content_length
    if response.status not in (206, 416):
        raise retry.StatusError(response.status, response.reason)
    header = response.headers.get("Content-Range", "")
    match = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)", header)
    total = int(match[2]) if match and match[2] else None
    if response.status == 416:
        return start, total
    if not match or not match[1] or int(match[1]) > start:
        raise ConnectionError(f"asked for bytes from {start} but got the range {header!r}")
    return int(match[1]), total
