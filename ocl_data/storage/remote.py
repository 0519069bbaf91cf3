"""Reads one byte range of a remote file, with retries."""

import asyncio
import logging
import time
from concurrent.futures import Future

import aiohttp

from ocl_data.storage import http, retry, urls
from ocl_data.storage.cache import File
from ocl_data.storage.store import Store

log = logging.getLogger(__name__)
_IN_FLIGHT = 64
_SIGNATURE_SECONDS = 3600


class Remote:
    """Makes range requests on fsspec's I/O thread. Only the process that made it may use it.

    S3 is read through signed URLs, at a fraction of the CPU time that s3fs spends on a request.
    If those are refused, fsspec takes over, as it does for every other protocol.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._http_store = Store()  # S3 options mean nothing to the HTTP client.
        self._slots = asyncio.Semaphore(_IN_FLIGHT)
        self._signing = True
        self._signed: dict[str, tuple[str, float]] = {}
        self._size_checked: set[str] = set()

    def submit(self, file: File, start: int, stop: int) -> "Future[bytes]":
        signed = self._sign(file.url)
        if not (signed or urls.is_http(file.url) or file.url in self._size_checked):
            file.check_size(self._store.stat(file.url)[0])
            self._size_checked.add(file.url)
        self._store.client(file.url)  # Connecting may block, so it must not happen on the loop.
        return http.submit(self._read(file, start, stop, signed))

    def _sign(self, url: str) -> str | None:
        if not (self._signing and url.startswith(("s3://", "s3a://"))):
            return None
        signed, until = self._signed.get(url, ("", 0.0))
        if time.time() > until:
            fs = self._store.client(url)
            signed = retry.retrying(url, lambda: fs.sign(url, expiration=_SIGNATURE_SECONDS))
            self._signed[url] = signed, time.time() + _SIGNATURE_SECONDS / 6
        return signed

    async def _read(self, file: File, start: int, stop: int, signed: str | None) -> bytes:
        attempts = retry.Attempts(file.url)
        while True:
            try:
                async with self._slots:
                    data = await self._request(file, start, stop, signed)
                if len(data) != stop - start:
                    raise ConnectionError(f"got {len(data)} of {stop - start} bytes")
                return data
            except Exception as error:
                pause = attempts.pause_after(error)
            await asyncio.sleep(pause)

    async def _request(self, file: File, start: int, stop: int, signed: str | None) -> bytes:
        chunk = None
        if urls.is_http(file.url):
            chunk = await self._store.client(file.url).read(file.url, start, stop)
        elif signed and self._signing:
            try:
                chunk = await self._http_store.client(signed).read(signed, start, stop, signed=True)
            except (retry.StatusError, aiohttp.ClientSSLError) as error:
                if getattr(error, "status", 400) not in (301, 400, 401, 403):
                    raise
                log.debug("Signed URLs are refused; reading through fsspec instead.")
                self._signing = False
        if chunk is not None:
            file.check_size(chunk.total)
            return bytes(chunk.data)
        fs = self._store.client(file.url)
        if fs.async_impl:
            request = fs._cat_file(file.url, start=start, end=stop)
        else:
            request = asyncio.to_thread(fs.cat_file, file.url, start=start, end=stop)
        # This limits the whole request, not a stall, so add the time that 100 kB/s would take.
        return bytes(await asyncio.wait_for(request, retry.timeout() + (stop - start) / 1e5))
