"""Reads one byte range of a remote file, with retries."""

import asyncio
import logging
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

import aiohttp

from ocl_data.storage import clients, credentials, http, pauses, retry, urls
from ocl_data.storage.cache import File
from ocl_data.storage.store import Store

log = logging.getLogger(__name__)
_IN_FLIGHT = 64
_THREADS = 16
_SIGNATURE_SECONDS = 3600


class Remote:
    """Makes range requests on fsspec's I/O thread. Only the process that made it may use it.

    S3 is read through signed URLs, at a fraction of the CPU time that s3fs spends on a request.
    If those are refused, fsspec takes over, as it does for every other protocol.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._slots = asyncio.Semaphore(_IN_FLIGHT)
        self._threads = ThreadPoolExecutor(_THREADS)  # For filesystems that block.
        self._free_threads = asyncio.Semaphore(_THREADS)
        self._signing = True
        self._signed: dict[str, tuple[str, float]] = {}
        self._size_checked: set[str] = set()
        self._redirects: dict[File, str | None] = {}  # Where the Hub has sent us for each file.
        self._asking_hub = defaultdict[File, asyncio.Lock](asyncio.Lock)

    def submit(self, file: File, start: int, stop: int) -> "Future[bytes]":
        signed = self._sign(file.url)
        if not (signed or clients.is_web(file.url) or file.url in self._size_checked):
            file.check_size(self._store.stat(file.url)[0])
            self._size_checked.add(file.url)
        if clients.is_web(file.url):
            self._store.client(file.url)  # Connecting may block, so it must not happen on the loop.
        return http.submit(self._read(file, start, stop, signed))

    def _sign(self, url: str) -> str | None:
        if not (self._signing and url.startswith(("s3://", "s3a://"))):
            return None
        signed, until = self._signed.get(url, ("", 0.0))
        if time.time() > until:
            signed = retry.retrying(
                url,
                lambda: self._store.client(url).sign(url, expiration=_SIGNATURE_SECONDS),
                is_request=False,
            )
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
        if urls.is_hub(file.url):
            chunk = await self._read_past_hub(file, start, stop)
        if chunk is None and clients.is_web(file.url):
            chunk = await self._store.client(file.url).read(file.url, start, stop)
        elif signed and self._signing:
            chunk = await self._read_signed(file.url, signed, start, stop)
        if chunk is None:
            return await self._read_through_fsspec(file.url, start, stop)
        file.check_size(chunk.total)
        return bytes(chunk.data)

    async def _read_past_hub(self, file: File, start: int, stop: int) -> http.Chunk | None:
        """Ask the Hub once per file, since it limits requests. None if it has to be asked again."""
        async with self._asking_hub[file]:
            if file not in self._redirects:
                self._redirects[file] = await self._store.client(file.url).signed_url(file.url)
            signed = self._redirects[file]
        if signed is None:
            return None
        try:
            chunk: http.Chunk = await clients.for_signed_urls().read(signed, start, stop)
        except retry.StatusError as error:
            if error.status not in (400, 401, 403, 404, 410):
                raise
            if self._redirects.get(file) == signed:  # It has expired.
                del self._redirects[file]
            return None
        return chunk

    async def _read_signed(self, url: str, signed: str, start: int, stop: int) -> http.Chunk | None:
        """None if the signature is refused."""
        try:
            chunk: http.Chunk = await clients.for_signed_urls().read(signed, start, stop)
        except (retry.StatusError, aiohttp.ClientSSLError) as error:
            if getattr(error, "status", 400) not in (301, 400, 401, 403):
                raise
            if getattr(error, "expired", False):  # A signature ends with the token that made it.
                self._signed.pop(url, None)
            else:
                log.debug("Signed URLs are refused; reading through fsspec instead.")
                self._signing = False
            return None
        credentials.note_accepted(url)
        return chunk

    async def _read_through_fsspec(self, url: str, start: int, stop: int) -> bytes:
        fs = await asyncio.to_thread(self._store.client, url)  # It may have to connect again.
        # This limits the whole request, not a stall, so add the time that 100 kB/s would take.
        limit = retry.timeout() + (stop - start) / 1e5
        if fs.async_impl:
            await pauses.wait_async(url)
            return bytes(await asyncio.wait_for(fs._cat_file(url, start=start, end=stop), limit))
        async with self._free_threads:  # Waiting for a thread does not count towards the limit.
            await pauses.wait_async(url)
            request = self._threads.submit(clients.read_range, fs, url, start, stop)
            return await asyncio.wait_for(asyncio.wrap_future(request), limit)
