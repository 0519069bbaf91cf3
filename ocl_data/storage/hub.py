"""Reads `hf://` files over HTTP, from the addresses that `HfFileSystem` gives.

Its own files read far ahead, trust a size from a listing that it never renews, and wait out a rate
limit one request at a time.

The Hub counts an account's requests in windows of five minutes, and each answer says how many are
left. That count covers all workers, ranks and machines, so they need not know of each other.
"""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

import aiohttp
import yarl

from ocl_data.storage import addresses, http, retry, urls

_IN_FLIGHT = 8  # Counted requests of one process whose answer has not come yet.


def pause_before_limit(headers: Mapping[str, str]) -> float:
    """The seconds until the next window, if this one has only a reserve left. Else 0.

    The reserve is for the requests that other processes have under way.
    """
    state = re.search(r"\br=(\d+)\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    quota = re.search(r"\bq=(\d+)", headers.get("RateLimit-Policy", ""))
    reserve = max(int(quota[1]) // 10 if quota else 0, _IN_FLIGHT)
    return float(state[2]) if state and int(state[1]) <= reserve else 0


class HubClient(http.HttpClient):
    def __init__(self, fs: Any) -> None:
        super().__init__({}, renews=True)
        self._fs = fs
        self._addresses: dict[str, str] = {}
        self._asking = asyncio.Lock()  # The first answer lists the folder for all that follow.
        self._slots = asyncio.Semaphore(_IN_FLIGHT)

    async def _locate(self, url: str) -> tuple[str, dict[str, str]]:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if url not in self._addresses:
            async with self._asking:
                self._addresses[url] = await asyncio.to_thread(self._fs.url, url)
        # The token is looked up each time, so that a new login takes effect.
        return self._addresses[url], await asyncio.to_thread(build_hf_headers, token=self._fs.token)

    async def _send(self, method: str, target: yarl.URL, **options: Any) -> aiohttp.ClientResponse:
        if "/resolve/" not in target.path:  # The file servers that the Hub redirects to.
            return await super()._send(method, target, **options)
        async with self._slots:
            response = await super()._send(method, target, **options)
            retry.begin_pause(str(target), pause_before_limit(response.headers), "its rate limit")
        return response

    async def signed_url(self, url: str) -> str | None:
        """Where the Hub sends us for a file, if to another host. Ranges there are not counted."""
        address, own = await self._locate(url)
        first = addresses.exact(address)
        async with await self._send("HEAD", first, headers=self._headers | own) as response:
            if response.status == 429:
                raise await http.failure(response, address, True)
            then = addresses.redirected(first, response.headers.get("Location", ""))
        is_elsewhere = urls.is_http(str(then)) and not addresses.is_same_site(first, then)
        return str(then) if is_elsewhere else None
