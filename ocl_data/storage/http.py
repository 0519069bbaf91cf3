"""Ranged and streamed GET requests, checked for status, position and length.

fsspec's HTTP filesystem checks none of these, and reports every failure as a missing file.
"""

import asyncio
import atexit
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Generator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar
from urllib.request import getproxies

import aiohttp
import fsspec.asyn
import yarl

from ocl_data.errors import StorageError
from ocl_data.storage import addresses, credentials, encoding, pauses, retry, urls

T = TypeVar("T")
_CONNECTIONS = 64
_CHUNKS_AHEAD = 32
_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_PUBLIC_HEADERS = ("accept", "accept-encoding", "range", "user-agent")


class Chunk(NamedTuple):
    data: bytes
    total: int | None  # The size of the whole file, if the server tells.
    stamp: str  # Changes when the file does; empty if the server gives none.


def submit(work: Coroutine[Any, Any, T]) -> "Future[T]":
    """Run a coroutine on fsspec's I/O thread, which is made anew after a fork."""
    return asyncio.run_coroutine_threadsafe(work, fsspec.asyn.get_loop())


class HttpClient:
    """One connection pool. Takes the options of fsspec's HTTP filesystem."""

    def __init__(self, options: Mapping[str, Any], *, renews: bool = False) -> None:
        self._renews = renews  # Whether its user can replace a token or signature that expired.
        self._session_options = dict(options.get("client_kwargs", {}))
        self._request = {name: options[name] for name in ("ssl", "proxy") if name in options}
        # The session would send these to every host, so they are given with each request.
        self._secrets = {
            name: options.get(name, self._session_options.pop(name, None))
            for name in ("auth", "cookies")
        }
        self._headers = {
            "Accept-Encoding": "identity",
            **dict(self._session_options.pop("headers", None) or {}),
            **dict(options.get("headers") or {}),
        }
        self._query = yarl.URL().with_query(options.get("params")).raw_query_string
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

    async def _locate(self, url: str) -> tuple[str, dict[str, str]]:
        """The HTTP address of a file, and the headers that it takes."""
        if self._query:
            url += ("&" if "?" in url else "?") + self._query
        return url, {}

    async def _send(self, method: str, target: yarl.URL, **options: Any) -> aiohttp.ClientResponse:
        """One request, after any pause that its host has asked for."""
        await pauses.wait_async(str(target))
        timeout = aiohttp.ClientTimeout(sock_connect=retry.timeout(), sock_read=retry.timeout())
        return await self._open().request(
            method, target, allow_redirects=False, timeout=timeout, **self._request | options
        )

    async def _get(self, url: str, span: str | None) -> aiohttp.ClientResponse:
        """Follow redirects to an answer with a file's bytes, or 416. The caller releases it.

        aiohttp would alter a signed address, and send headers such as API keys to other hosts.
        """
        address, own = await self._locate(url)
        headers = self._headers | own | ({"Range": span} if span else {})
        first = target = addresses.exact(address)
        secrets = self._secrets
        for _ in range(_MOST_REDIRECTS + 1):
            response = await self._send("GET", target, headers=headers, **secrets)
            if response.status in (200, 206, 416):
                return response
            async with response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    renewable = target is not first or self._renews
                    raise await failure(response, str(target), renewable)
                target = addresses.redirected(target, response.headers["Location"])
            if not urls.is_http(str(target)):
                raise StorageError(f"{urls.redact(url)} redirects to {target.scheme}:, not HTTP.")
            if not addresses.is_same_site(first, target):
                headers = {k: v for k, v in headers.items() if k.lower() in _PUBLIC_HEADERS}
                secrets = {}
        raise StorageError(
            f"{urls.redact(url)} redirects more than {_MOST_REDIRECTS} times. Check the URL, and "
            "whether it needs a login."
        )

    async def _answer(self, url: str, start: int, stop: int | None) -> aiohttp.ClientResponse:
        """The answer for a range. Ranges of a gzipped file count other bytes, so it comes whole."""
        span = f"bytes={start}-{'' if stop is None else stop - 1}"
        response = await self._get(url, span if start or stop is not None else None)
        if response.status == 206 and "Content-Encoding" in response.headers:
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(response.release)
                if _is_gzipped(url, response):
                    return await self._get(url, None)
                cleanup.pop_all()
        if response.status == 416 and start:  # The range may lie past the compressed end only.
            response.release()
            async with await self._get(url, "bytes=0-0") as beginning:
                if _is_gzipped(url, beginning):
                    return await self._get(url, None)
        return response

    async def chunks(
        self, url: str, start: int, stop: int | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """The bytes from `start` to `stop` or the end. An empty first chunk tells the size."""
        async with await self._answer(url, start, stop) as response:
            position, total = _extent(response, start)
            body: AsyncIterator[bytes] = response.content.iter_any()
            if response.status == 200 and _is_gzipped(url, response):
                body, total = encoding.gunzip(body), None
            stamp = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            yield Chunk(b"", total, stamp)
            if response.status == 416:
                return
            async for data in body:
                first, position = position, position + len(data)
                if position > start:
                    end = None if stop is None else stop - first
                    yield Chunk(data[max(start - first, 0) : end], total, stamp)
                if stop is not None and position >= stop:
                    return
            if total is not None and position < total:
                raise ConnectionError(f"the answer ended at byte {position} of {total}")

    async def read(self, url: str, start: int, stop: int) -> Chunk:
        """One range. It is short only if the file ends before `stop`."""
        found = [chunk async for chunk in self.chunks(url, start, stop)]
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


def _is_gzipped(url: str, response: aiohttp.ClientResponse) -> bool:
    named = response.headers.get("Content-Encoding")
    # The name that counts may be the one asked for, or the one that it redirects to.
    return encoding.is_gzipped(url, named) and encoding.is_gzipped(str(response.url), named)


async def failure(
    response: aiohttp.ClientResponse, address: str, renewable: bool
) -> retry.StatusError:
    pause, expired = retry.hold_back(address, response.status, response.headers), False
    if renewable and response.status in (400, 401, 403):
        said = [response.headers.get(name, "") for name in ("WWW-Authenticate", "X-Error-Message")]
        said.append((await response.content.read(4096)).decode(errors="replace"))
        expired = any(map(credentials.EXPIRED.search, said))
    return retry.StatusError(response.status, response.reason, pause=pause, expired=expired)


def _extent(response: aiohttp.ClientResponse, start: int) -> tuple[int, int | None]:
    """Where in the file the body begins, and the file's size."""
    if response.status == 200:  # The whole file, whatever range was asked for.
        return 0, response.content_length
    header = response.headers.get("Content-Range", "")
    match = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)", header)
    total = int(match[2]) if match and match[2] else None
    if response.status == 416:
        return start, total
    if not match or not match[1] or int(match[1]) > start:
        raise ConnectionError(f"asked for bytes from {start} but got the range {header!r}")
    return int(match[1]), total
